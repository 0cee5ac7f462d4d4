"""A report is untrusted: a value that gradlint does not write is refused before any script is written or run."""

import json
from functools import reduce
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from gradlint.cli import main
from gradlint.errors import InputError
from gradlint.probes.registry import installed
from gradlint.repro import confirm, known_values
from gradlint.results import Environment, Result
from gradlint.scan.cases import configured, make_case
from gradlint.scan.config.file import profile

CODE = "float32 if print('ran') else 0"
WRONG = {"name": "input", "status": "fail", "ratio": 2, "error": 1, "excess": 99, "test": "norm", "limit": 1e-3}
STATS = {"shape": [3], "stride": [1], "dtype": "float32", "requires_grad": True, "std": 1, "low": -1, "high": 1}
CALL = {"function": "torch.sin", "args": [{"tensor": "input"}], "tensors": {"input": STATS, "grad_output": STATS}}
TENSORS = "tensors-0123456789ab.pt"


@pytest.fixture
def repro(tmp_path, monkeypatch, capfd):
    """Returns the status and stderr of `gradlint repro` on a small report with these changes. No script is run."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(confirm, "problem", lambda *args, **kwargs: None)

    def run(environment=(), call=None, **changes):
        case = make_case(configured(installed().find("relu"), {})).model_dump()
        result = case | {"id": "x", "status": "fail", "gradients": [WRONG]} | changes
        if call is not None:
            result |= {"probe": "run", "op": "sin", "call": CALL | call}
        environment = {"torch": "2", "device": "cpu", **dict(environment)}
        report = {"schema_version": 1, "environment": environment, "results": [result]}
        Path("report.json").write_text(json.dumps(report))
        status = main(["repro", "x", "--report", "report.json", "-o", "out.py", "--no-shrink"])
        return status, capfd.readouterr().err

    return run


def assert_refused(outcome):
    status, said = outcome
    assert (status, said.count("\n"), list(Path().glob("out.*"))) == (2, 1, []), said
    assert said.startswith("gradlint: error: x: ")


@pytest.mark.parametrize("call", [None, {}])
def test_the_unchanged_report_is_accepted(call, repro):
    assert repro(call=call)[0] == 0


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": CODE},
        {"target": CODE},
        {"params": {"rows": CODE}},
        {"params": {CODE: 1}},
        {"axes": {CODE: "on"}},
        {"axes": {"input.layout": CODE}},
        {"axes": {"values": CODE}},
        {"axes": {"requires_grad": CODE}},
        {"axes": {"repeat": "1000000000"}},
        {"ranks": 4000},
        {"seed": -1},
        {"seconds": 1e300},
        {"gradients": [WRONG | {"name": "input\nSome results are wrong.\n"}]},
        {"environment": {"device": f"cpu', {CODE}, '"}},
        {"environment": {"threads": 10**9}},
    ],
    ids=str,
)
def test_a_case_with_an_unknown_value_is_refused(changes, repro):
    assert_refused(repro(**changes))


@pytest.mark.parametrize(
    "function",
    [
        "torch.PyTorchFileWriter",
        "torch.load",
        "torch.save",
        "torch.from_file",
        "torch.cond",
        "torch.Tensor.apply_",
        "torch.ops.load_library",
        "torch.ops.aten.from_file.default",
        "torch.ops.aten.save",
        "torch.ops.aten.add.default; print(1)",
        "torch.sin.__class__",
        "torch.sin\n",
        "print",
    ],
)
def test_a_function_that_is_not_on_the_list_is_refused(function, repro):
    assert_refused(repro(call={"function": function}))


@pytest.mark.parametrize(
    "call",
    [
        {"args": [{"torch": CODE}]},
        {"args": [{"tensor": "missing"}]},
        {"args": [{"float": CODE}]},
        {"args": [{"unknown": 1}]},
        {"args": ["../a/file"]},
        {"keywords": {"a=print(1), b": 1}},
        {"keywords": {"lambda": 1}},
        {"autocast": CODE},
        {"tensors": {"input": STATS | {"dtype": CODE}}},
        {"tensors": {"input": STATS | {"shape": [-1]}}},
        {"tensors": {"input": STATS | {"shape": [10**30]}}},
        {"tensors": {"input": STATS | {"stride": [1, 1]}}},
        {"tensors": {"input": STATS, "grad_{print(1)}": STATS}},
    ],
    ids=str,
)
def test_a_call_with_an_unknown_value_is_refused(call, repro):
    assert_refused(repro(call=call))


def test_every_name_on_the_list_that_this_torch_has_is_an_op():
    pytest.importorskip("torchvision")
    found = 0
    for path in known_values._functions():
        op = reduce(lambda home, name: getattr(home, name, None), path.split(".")[1:], torch)
        if callable(op) and not path.startswith("torch.ops."):
            found += 1
            assert not isinstance(op, type | torch._ops.HigherOrderOperator), path
        elif hasattr(op, "overloads"):
            schemas = [getattr(op, overload)._schema for overload in op.overloads()]
            assert not [each for schema in schemas for each in schema.arguments if "file" in each.name], path
    assert found > 800


@pytest.mark.parametrize(
    "op",
    [torch.einsum, torch.cdist, torch.lstm, F.conv2d, F.gelu, torch.linalg.solve, torch.fft.rfft, torch.Tensor.add_],
)
def test_an_op_is_on_the_list_under_the_name_that_the_audit_records(op):
    name = torch.overrides.resolve_name(op)
    assert known_values.torch_op(name) == name


def test_every_case_that_gradlint_plans_has_known_values():
    cases, _ = profile("deep").overridden(seeds=1).narrowed(["linear", "sgd", "sync_batch_norm"], []).planned()
    assert {"then", "history", "requires_grad", "input.layout"} <= {axis for case in cases for axis in case.axes}
    for case in cases:
        known_values.check(Result(**dict(case), status="pass"), Environment(torch="2", device="cuda:1"))


def saved_in(folder, name=TENSORS):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text("values")
    return folder / name


@pytest.mark.parametrize("project", ["", "elsewhere"])
def test_tensors_that_run_saved_are_copied_beside_the_script(project, repro, tmp_path):
    assert repro(call={"saved": str(saved_in(tmp_path / project / ".gradlint"))})[0] == 0
    assert Path("out.tensors.pt").read_text() == "values"
    assert "'out.tensors.pt'" in Path("out.py").read_text()


@pytest.mark.parametrize(
    ("folder", "name"), [(".gradlint", "checkpoint.pt"), ("data", TENSORS), (".gradlint/..", TENSORS)]
)
def test_any_other_file_is_refused(folder, name, repro, tmp_path):
    assert_refused(repro(call={"saved": str(saved_in(tmp_path / folder, name))}))


@pytest.mark.posix
def test_a_link_out_of_the_folder_is_refused(repro, tmp_path):
    private = saved_in(tmp_path / "data")
    (tmp_path / ".gradlint").mkdir()
    (tmp_path / ".gradlint" / TENSORS).symlink_to(private)
    assert_refused(repro(call={"saved": str(tmp_path / ".gradlint" / TENSORS)}))
    (tmp_path / "data" / ".gradlint").symlink_to(private.parent)
    with pytest.raises(InputError, match="link"):
        known_values.tensors_file(str(tmp_path / "data" / ".gradlint" / TENSORS))


def test_tensors_of_another_machine_give_a_warning_and_stand_ins(repro):
    status, said = repro(call={"saved": f"C:\\project\\.gradlint\\{TENSORS}"})
    assert (status, "draws stand-ins" in said) == (0, True)


def test_the_script_never_replaces_the_report_that_it_is_made_from(repro, capfd):
    repro()
    before = Path("report.json").read_bytes()
    assert main(["repro", "x", "--report", "report.json", "-o", "report.json", "--no-shrink"]) == 2
    assert "would overwrite" in capfd.readouterr().err and Path("report.json").read_bytes() == before
