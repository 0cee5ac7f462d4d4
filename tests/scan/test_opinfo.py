"""`gradlint scan --profile ops`."""

import json
import os
import re
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest
import torch

from gradlint.call.replay import named_tensors
from gradlint.cli import main
from gradlint.errors import InputError
from gradlint.probes.opinfo import choice
from gradlint.probes.opinfo.printing import statements
from gradlint.probes.opinfo.samples import differentiable_ops
from gradlint.probes.opinfo.workload import workload_of_sample
from gradlint.report.stock.kinds import kinds
from gradlint.repro import known_values
from gradlint.results import OPINFO, Environment, Result
from gradlint.scan.config import file
from gradlint.scan.opinfo.answers import AXES, answer
from gradlint.scan.opinfo.messages import ListCases, Ops, PrintSample
from gradlint.scan.run_case import examine
from tests.oracle.planting import spoiled
from tests.probes.test_opinfo_stock import CONFIRMED_ON, KINDS, LOSSES

pytest.importorskip("expecttest")
pytestmark = [pytest.mark.usefixtures("one_thread"), pytest.mark.filterwarnings("ignore")]
CPU = torch.device("cpu")


def listed(*names, dtypes=("float32",), axes=AXES, device=CPU, ignore=()):
    return answer(ListCases(ops=Ops(select=names, ignore=ignore), dtypes=dtypes, axes=axes, seed=0), device)


def gradlint(args, folder, **variables):
    command = [sys.executable, "-m", "gradlint", *args.split()]
    return subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)


@pytest.fixture
def replace_op(monkeypatch):
    def replace(name, fn):
        monkeypatch.setattr(differentiable_ops()[name], "op", fn)
        choice.chosen_samples.cache_clear()

    yield replace
    choice.chosen_samples.cache_clear()


@pytest.mark.skipif(not torch.__version__.startswith(CONFIRMED_ON), reason="other releases may lack these faults")
def test_a_scan_finds_two_known_faults_and_reproduces_them(tmp_path, monkeypatch, capsys):
    scan = gradlint("scan --profile ops --device cpu --select atan2,cholesky_solve --fail-on new --json", tmp_path)
    found = {r["probe"]: r for r in reversed(json.loads(scan.stdout)["results"]) if r["status"] == "fail"}
    assert scan.returncode == 0
    assert found["atan2"]["id"] == "atan2/opinfo/float16/sample=5,values=small"
    assert (found["atan2"]["cause"], found["atan2"]["stock"]) == ("overflow", "atan2-overflow")
    assert found["cholesky_solve"]["axes"] == {"forward_mode": "on"}

    monkeypatch.chdir(tmp_path)
    assert main(["report", "--select", "cholesky_solve", "--fail-on", "fail"]) == 1
    assert "atan2" not in capsys.readouterr().out
    assert main(["repro", "cholesky_solve"]) == 0
    script = capsys.readouterr().out
    assert "torch.cholesky_solve(" in script and not re.search("import gradlint|from gradlint|torch.testing", script)


def test_a_missing_package_is_named_with_its_install_command(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/expecttest.py").write_text("raise ModuleNotFoundError('no expecttest', name='expecttest')")
    scan = gradlint("scan --profile ops --device cpu", tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert scan.returncode == 2 and "pip install expecttest" in scan.stderr


def test_only_asking_for_opinfo_imports_it_and_that_changes_no_setting():
    source = """
import sys, torch
from gradlint.device.description import describe
from gradlint.scan.runner import worker
from gradlint.torch_private import import_from_torch_tests
worker.preload()
assert not any("common_methods_invocations" in name or ".probes.opinfo" in name for name in sys.modules)
def state():
    flags = describe(torch.device("cpu")), torch.backends.flags_frozen(), torch.get_default_dtype()
    return *flags, torch.get_rng_state().tolist()
before = state()
assert len(import_from_torch_tests("common_methods_invocations").op_db) > 500 and state() == before
"""
    subprocess.run([sys.executable, "-c", source, "--help"], check=True)


def test_names_are_checked_and_an_op_without_cases_is_a_skip():
    assert {case.probe for case in listed("conv1d", "SIN", "cos", ignore=("cos",)).cases} == {
        "nn.functional.conv1d",
        "sin",
    }
    assert "did you mean 'atan2'" in listed("atan22").refusal
    assert "leaves no op" in listed("sin", ignore=("sin",)).refusal
    (skip,) = listed("linalg.inv", dtypes=("float16",)).unplanned
    assert (skip.probe, skip.status) == ("linalg.inv", "skip")
    assert "compile" in listed("sin", axes=("compile",)).unplanned[0].message


def test_a_config_names_ops_or_probes(tmp_path):
    (tmp_path / "a.yaml").write_text("ops: [sin, cos]\n")
    assert file.load(tmp_path / "a.yaml").ops == Ops(select=("sin", "cos"))
    (tmp_path / "a.yaml").write_text("ops: all\nprobes: all\n")
    with pytest.raises(InputError, match="not both"):
        file.load(tmp_path / "a.yaml")


def test_a_case_has_the_same_values_whenever_it_runs_and_others_on_another_seed():
    def values(seed):
        choice.chosen_samples.cache_clear()
        torch.rand(3)
        return choice.chosen_samples("sin", "float32", seed)[0].tensors["input"]

    assert torch.equal(values(0), values(0)) and not torch.equal(values(0), values(1))


def test_scaled_values_stay_in_the_domain():
    levels = {name: {case.axes.get("values") for case in listed(name).cases} for name in ("acos", "acosh")}
    assert levels == {"acos": {None, "small", "loss-scaled"}, "acosh": {None, "large", "loss-scaled"}}
    (case,) = (case for case in listed("binary_cross_entropy").cases if case.axes.get("values") == "large")
    assert examine(case, CPU).message == "large values are outside its domain"


def test_sound_ops_pass_and_a_planted_fault_fails(replace_op):
    names = ("sin", "native_layer_norm", "linalg.eigvalsh", "chalf", "sparse.sampled_addmm")
    results = [examine(case, CPU) for case in listed(*names, axes=()).cases]
    assert {result.probe for result in results if result.status == "pass"} == set(names)
    assert [result.id for result in results if result.is_finding] == []
    too_large = spoiled(lambda gradient: gradient * 1.01)
    replace_op("sin", lambda x: too_large(x).sin())
    assert {examine(case, CPU).status for case in listed("sin", axes=()).cases} <= {"fail", "warn"}


def test_on_an_unlisted_device_every_dtype_is_tried_and_only_a_refusal_is_a_skip(replace_op):
    other = torch.device("xpu")
    cases = {case.dtype: case for case in listed("linalg.det", dtypes=("float32", "float16"), device=other).cases}
    assert examine(cases["float16"], CPU).status == "skip"
    with pytest.raises(RuntimeError, match="broken"), workload_of_sample(cases["float32"]).prepare(other):
        raise RuntimeError("broken")


@pytest.mark.parametrize(
    "name", ["__getitem__", "einsum", "linalg.svd", "masked.amax", "softmax.with_dtype", "sparse.sampled_addmm", "T"]
)
def test_a_printed_sample_computes_what_the_sample_does(name):
    for sample in choice.chosen_samples(name, "float32", 0).values():
        scope = {"torch": torch}
        exec(
            "\n    ".join(["def call(**inputs):", *statements(sample, differentiable_ops()[name].name, wide=False)]),
            scope,
        )
        printed, own = (named_tensors(fn(**sample.tensors)) for fn in (scope["call"], sample.run))
        torch.testing.assert_close(printed, own, rtol=0, atol=0, equal_nan=True)


def test_a_report_can_only_pick_one_of_the_installed_samples():
    case = listed("sin").cases[0]
    assert answer(PrintSample(case=case), CPU).printed.call[0] == "result1 = torch.sin(inputs['input'])"
    for change in ({"probe": "load"}, {"params": {"sample": "0"}}, {"params": {"sample": 0, "variant": "x"}}):
        assert "examines no sample" in answer(PrintSample(case=case.model_copy(update=change)), CPU).refusal
    with pytest.raises(InputError, match="not a value that gradlint writes"):
        known_values.check(
            Result(**dict(case) | {"axes": {"values": "x"}}, status="fail"), Environment(torch="", device="cpu")
        )


def test_a_probes_known_kind_does_not_cover_the_op_of_the_same_name():
    kind = next(kind for kind in kinds().values() if "scatter_reduce" in kind.probes and not kind.is_of_opinfo)
    facts = {name: allowed[0] for name, allowed in kind.when.items()}
    finding = Result(**{"dtype": "float32", **facts}, id="x", probe="scatter_reduce", params=facts, status="fail")
    assert kind.matches(finding) and not kind.matches(finding.model_copy(update={"target": OPINFO}))


def test_no_two_kinds_share_a_name():
    assert (files("gradlint.report.stock") / "kinds.yaml").read_text(encoding="utf-8").count("\n- name:") == len(
        kinds()
    )


def test_each_known_kind_is_confirmed_and_documented():
    page = (Path(__file__).parents[2] / "docs" / "ops.md").read_text(encoding="utf-8")
    own = [kind for kind in kinds().values() if kind.is_of_opinfo]
    assert {kind.name for kind in own} == KINDS.keys() | LOSSES.keys()
    assert [kind.name for kind in own if f"`{kind.name}`" not in page] == []
