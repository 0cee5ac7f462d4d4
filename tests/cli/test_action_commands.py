"""selftest, repro and explain."""

import json
import subprocess
import sys

import pytest

from gradlint.cli import main
from gradlint.cli.selftest import judged
from gradlint.faults import FAULTS
from gradlint.probes.registry import installed
from gradlint.report import store
from gradlint.report.display import Report
from gradlint.results import Environment, Result


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_selftest_catches_every_fault_and_saves_nothing(capfd):
    assert main(["selftest", "--device", "cpu"]) == 0
    assert f"{len(FAULTS)} of {len(FAULTS)} faults caught" in capfd.readouterr().out
    assert not store.saved()


@pytest.mark.parametrize(
    ("faulty", "cause", "correct", "status"),
    [
        ("fail", "over-accumulated", "pass", "pass"),
        ("warn", "over-accumulated", "pass", "fail"),
        ("fail", "scaled", "pass", "fail"),
        ("fail", "over-accumulated", "warn", "fail"),
        ("fail", "over-accumulated", "skip", "skip"),
    ],
)
def test_selftest_needs_the_fault_its_cause_and_a_clean_control(faulty, cause, correct, status):
    results = [Result(id="", probe="", dtype="", status=each, cause=cause) for each in (faulty, correct)]
    assert judged(FAULTS[0], *results)[0] == status


def test_from_a_real_finding_to_a_smaller_script_that_fails_without_gradlint(capfd):
    flags = ["--indices", "4096", "--tokens", "hot", "--gradient", "ones", "--dtype", "bf16", "--device", "cpu"]
    main(["probe", "embedding", *flags, "--json"])
    (result,) = json.loads(capfd.readouterr().out)["results"]
    if result["status"] == "pass":
        pytest.skip("this torch sums bfloat16 embedding gradients in float32")
    assert main(["repro", result["id"], "-o", "repro.py"]) == 0
    blocked = "import runpy, sys; sys.modules['gradlint'] = None; runpy.run_path('repro.py', run_name='__main__')"
    ran = subprocess.run([sys.executable, "-c", blocked], capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (1, "")
    assert "weight.grad: WRONG" in ran.stdout
    with open("repro.py") as script:
        assert "(4096,)" not in script.read()


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ("relu/torch/float23", "did you mean 'relu/torch/float32'"),
        ("relu/torch/float32", "was not judged"),
        ("custom", "torch's own ops"),
    ],
)
def test_repro_says_why_there_is_no_script(asked, cause, capfd):
    skipped = Result(id="relu/torch/float32", probe="relu", dtype="float32", status="skip")
    custom = Result(id="custom", probe="run", op="MyFunction", dtype="float32", status="pass")
    store.save(Report(environment=Environment(torch="", device="cpu"), results=(skipped, custom)))
    assert main(["repro", asked]) == 2
    assert cause in capfd.readouterr().err


def test_repro_with_no_saved_run(capfd):
    assert main(["repro", "x"]) == 2
    assert "run `gradlint scan` first" in capfd.readouterr().err


def test_every_probe_is_explained(capfd):
    for name, probe in installed().probes.items():
        assert main(["explain", name]) == 0
        text = capfd.readouterr().out
        assert all(f"--{param.replace('_', '-')}" in text for param in probe.param_names())


@pytest.mark.parametrize(
    ("name", "status", "text"),
    [
        (["token-weights"], 0, "--ignore token-weights"),
        (["step/saved-state/overwritten/fc.weight"], 0, "What it cannot see"),
        (["ROI-align"], 0, "pytorch/vision/pull/9510"),
        (["embedding/torch/float16/indices=96"], 0, 'gradlint.patch("embedding")'),
        (["low-precision", "sum"], 0, "float32"),
        (["roi_aling"], 2, "did you mean 'roi_align'"),
    ],
)
def test_explain_takes_a_probe_an_id_or_a_cause(name, status, text, capfd):
    assert main(["explain", *name]) == status
    assert text in "".join(capfd.readouterr())
