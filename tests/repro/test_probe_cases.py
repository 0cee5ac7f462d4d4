import ast
import runpy
import subprocess
import sys

import pytest
import torch

from gradlint.probes.catalogue import PROBES
from gradlint.probes.registry import installed
from gradlint.repro.script import code, header
from gradlint.results import Environment
from gradlint.scan.cases import configured, make_case
from gradlint.scan.runner import Runner

HERE = Environment(torch=torch.__version__, device="cpu")


def script_of(result, environment):
    return header(result, environment) + code(result, environment)


def imported(script):
    nodes = list(ast.walk(ast.parse(script)))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


@pytest.mark.parametrize("probe", [p for p in PROBES if configured(p, {}).ranks == 1], ids=lambda probe: probe.name)
def test_the_script_of_a_pass_needs_only_torch_and_exits_with_zero(probe, examined, exit_status, capsys):
    result = examined(probe.name)
    if result.status == "skip":
        pytest.skip(result.message)
    script = script_of(result, HERE)
    assert imported(script) <= {"torch", "torchvision"}
    assert (result.status, exit_status(script)) == ("pass", 0)
    assert capsys.readouterr().out.count(": ok,") == len(result.gradients) + len(result.outputs)


@pytest.mark.parametrize(
    "axes",
    [
        {"input.layout": "sliced", "grad_output.layout": "expanded"},
        {"weight.layout": "constant", "values": "loss-scaled"},
        {"autocast": "on", "requires_grad": "only-weight"},
        {"history": "dirty", "repeat": "2"},
    ],
    ids=str,
)
def test_a_script_follows_the_axes(axes, examined, exit_status):
    result = examined("linear", axes, dtype="bfloat16")
    assert (result.status, exit_status(script_of(result, HERE))) == ("pass", 0)


@pytest.mark.parametrize("axis", ["forward_mode", "second_order"])
@pytest.mark.parametrize(
    ("probe", "params"), [("softmax", {}), ("dropout", {}), ("layer_norm", {}), ("scatter_reduce", {"reduce": "prod"})]
)
def test_the_script_of_a_higher_derivative_ends_as_its_case_did(probe, params, axis, examined, exit_status, capsys):
    """Released versions of torch fail some of these, and pass the others."""
    result = examined(probe, {axis: "on"}, **params)
    script = script_of(result, HERE)
    assert imported(script) == {"torch"}
    assert exit_status(script) == {"pass": 0, "fail": 1}[result.status]
    assert "tangent of" in capsys.readouterr().out


def only_in_half(change):
    return lambda grad: grad if grad.dtype == torch.float64 else change(grad)


def test_a_script_sums_the_output_where_the_case_does(examined, exit_status, capsys, tmp_path):
    result = examined("linear", {"then": "sum"}, dtype="bfloat16")
    assert (result.status, exit_status(script_of(result, HERE))) == ("pass", 0)
    script = runpy.run_path(str(tmp_path / "script.py"))
    values = script["draw"]()
    assert (
        script["got"](values)["output"].shape
        == script["expected"](values)["output"].shape
        == values["input"].shape[:-1]
    )


def test_a_script_runs_under_autocast_where_the_case_does(examined):
    script = {}
    exec(code(examined("linear", {"autocast": "on"}, dtype="bfloat16"), HERE), script)
    actual = script["got"](script["draw"]())
    assert [actual[name].dtype for name in ("output", "weight.grad")] == [torch.bfloat16, torch.float32]


@pytest.mark.parametrize("name", ["dropout", "checkpoint"])
@pytest.mark.parametrize("axes", [{"input.layout": "transposed"}, {"history": "dirty", "repeat": "2"}], ids=str)
def test_the_reference_gets_the_masks_of_sound_dropout(name, axes, examined, exit_status):
    result = examined(name, axes, dtype="bfloat16")
    assert (result.status, exit_status(script_of(result, HERE))) == ("pass", 0)


@pytest.mark.parametrize(
    ("name", "function", "change", "dtype", "route"),
    [
        ("layer_norm", "layer_norm", lambda grad: grad * 2, "float32", "reference"),
        ("layer_norm", "layer_norm", lambda grad: grad * torch.nan, "float16", "reference"),
        ("linear", "linear", only_in_half(lambda grad: grad * 1.02), "bfloat16", "float64"),
        ("linear", "linear", only_in_half(lambda grad: grad.index_fill(0, torch.tensor(0), 0)), "float16", "float64"),
        ("linear", "linear", lambda grad: grad * 1.01, "float32", "differences"),
        ("linear", "linear", lambda grad: grad.flip(-1), "bfloat16", "differences"),
    ],
)
def test_a_script_fails_while_the_fault_is_there(name, function, change, dtype, route, examined, exit_status, spoil):
    mend = spoil(function, change)
    result = examined(name, dtype=dtype)
    script = script_of(result, HERE)
    assert (result.status, result.route, exit_status(script)) == ("fail", route, 1)
    mend()
    assert exit_status(script) == 0


def test_the_script_of_an_error_raises_it(examined, exit_status, spoil):
    mend = spoil("linear", lambda grad: 1 / 0)
    script = script_of(examined("linear"), HERE)
    with pytest.raises(ZeroDivisionError):
        exit_status(script)
    mend()
    assert exit_status(script) == 0


def test_text_from_a_report_stays_text(examined, exit_status, tmp_path):
    text = f"coding: utf-7 '''\"\"\"\r\nopen({str(tmp_path / 'made')!r}, 'w')\0\x0c\u2028"
    result = examined("relu")
    plain = script_of(result, HERE)
    odd = HERE.model_copy(update={"torch": text, "device_name": text, "libraries": {text: text}, "flags": {text: text}})
    script = script_of(result.model_copy(update={"id": text, "message": text, "cause": text}), odd)
    assert ast.dump(ast.parse(script.encode())) == ast.dump(ast.parse(plain))
    assert exit_status(script) == 0


def test_a_script_starts_its_own_ranks(tmp_path):
    with Runner("cpu") as runner:
        (result,) = runner.run([make_case(configured(installed().find("sync_batch_norm"), {"dtype": "bfloat16"}))])
    script = script_of(result, HERE)
    assert imported(script) == {"torch"}
    (tmp_path / "ranks.py").write_text(script)
    ran = subprocess.run([sys.executable, tmp_path / "ranks.py"], capture_output=True, text=True)
    assert (ran.returncode, ran.stdout.count(": ok,")) == (0, 6), ran.stderr
