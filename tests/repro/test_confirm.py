"""A script is run before it is handed over, and counts only if it ends as its result says."""

import json
from pathlib import Path

import psutil
import pytest
import torch

from gradlint.cli import main
from gradlint.repro import confirm
from gradlint.repro.script import ALL_RIGHT, SOME_WRONG
from gradlint.results import Environment, Result

HERE = Environment(torch=torch.__version__, device="cpu")
WRONG, RIGHT = f"print({SOME_WRONG!r}); raise SystemExit(1)", f"print({ALL_RIGHT!r})"
RAISED = {"status": "error", "cause": "raised", "message": "RuntimeError: no such kernel"}
CRASHED, HUNG = ({"status": "error", "cause": cause} for cause in ("crashed", "hung"))


def problem(code, environment=HERE, seconds=60, **fields):
    return confirm.problem(code, Result(id="x", probe="relu", dtype="float32", **fields), environment, seconds)


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"status": "fail"}, WRONG),
        ({"status": "warn"}, WRONG),
        ({"status": "pass"}, RIGHT),
        (RAISED, "raise RuntimeError('no such kernel')"),
        (CRASHED, "import os; os._exit(139)"),
        (HUNG, "import faulthandler, time; faulthandler.dump_traceback_later(0.01, exit=True); time.sleep(30)"),
    ],
)
def test_a_script_that_ends_as_its_result_says_has_no_problem(fields, code):
    assert problem(code, **fields) is None


@pytest.mark.parametrize(
    ("fields", "code", "said"),
    [
        ({"status": "fail"}, RIGHT, "found nothing wrong"),
        ({"status": "fail"}, "print('input.grad: WRONG'); {}['weight.grad']", "KeyError"),
        ({"status": "pass"}, WRONG, "found a result wrong"),
        (RAISED, "raise RuntimeError('another error')", "another error"),
        (RAISED, RIGHT, "found nothing wrong"),
        (CRASHED, "1 / 0", "ZeroDivisionError"),
        (HUNG, "1 / 0", "ZeroDivisionError"),
    ],
)
def test_any_other_ending_is_a_problem(fields, code, said):
    assert said in problem(code, **fields)


def test_a_script_that_passes_the_time_limit_is_ended():
    before = psutil.Process().children()
    assert "did not end within 0.2 s" in problem("import time; time.sleep(60)", seconds=0.2, status="fail")
    assert psutil.Process().children() == before


def test_a_script_for_a_missing_device_is_not_run():
    elsewhere = HERE.model_copy(update={"device": "cuda:99"})
    assert "could not be run here: this machine has no cuda:99" in problem(WRONG, elsewhere, status="fail")


def test_repro_says_so_when_its_script_does_not_show_the_finding(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    stats = {"shape": [3], "stride": [1], "dtype": "float32", "requires_grad": True, "std": 1, "low": -1, "high": 1}
    call = {"function": "torch.sin", "args": [{"tensor": "input"}], "tensors": {"input": stats, "grad_output": stats}}
    wrong = {"name": "input", "status": "fail", "ratio": 2, "error": 1, "excess": 99, "test": "norm", "limit": 1e-3}
    result = {"id": "x", "probe": "run", "dtype": "float32", "status": "fail", "gradients": [wrong], "call": call}
    report = {"schema_version": 1, "environment": HERE.model_dump(), "results": [result]}
    Path("report.json").write_text(json.dumps(report))
    assert main(["repro", "x", "--report", "report.json", "-o", "out.py"]) == 3
    for text in (capfd.readouterr().err, Path("out.py").read_text().replace("\n# ", " ")):
        assert "did not show the finding" in text and "--save-tensors" in text
