import pytest
import torch

import gradlint
from gradlint.audit.capture.description import describe
from gradlint.errors import InputError
from gradlint.repro.call_script import call_script
from gradlint.results import Environment, Result

HERE = Environment(torch=torch.__version__, device="cpu")
SECRET = 0.123046875


def finding(save_to=None):
    """An embedding of a user's step, in which nearly every token is the same."""
    weight = torch.randn(50, 8).bfloat16().index_fill(0, torch.tensor(3), SECRET).requires_grad_()
    tokens = torch.full((3000,), 7).index_copy(0, torch.arange(50), torch.arange(50))
    seed = torch.ones(8, dtype=torch.bfloat16).expand(3000, 8)
    (result,) = gradlint.check(
        lambda weight: torch.nn.functional.embedding(tokens, weight), weight, grad_output=seed
    ).results
    arguments = ("torch.nn.functional.embedding", (tokens, weight), {"norm_type": float("inf")})
    call = describe(*arguments, {"weight": weight, "input": tokens}, {"output": seed}, save_to)
    return Result.model_validate_json(result.model_copy(update={"op": "embedding", "call": call}).model_dump_json())


def test_a_finding_without_figures_gets_no_script_that_could_only_succeed():
    bare = finding().model_copy(update={"status": "fail", "gradients": (), "outputs": ()})
    with pytest.raises(InputError, match="nothing to check"):
        call_script(bare, HERE, None)


def test_stand_in_values_show_the_fault_and_keep_the_real_ones_out(exit_status, spoil, monkeypatch):
    mend = spoil("embedding", lambda grad: grad if grad.dtype == torch.float64 else grad * 2)
    result = finding()
    script = call_script(result, HERE, None)
    assert (result.status, exit_status(script)) == ("fail", 1)
    assert str(SECRET)[:6] not in script + result.model_dump_json()
    mend()
    with gradlint.patch("embedding"):
        assert exit_status(script) == 0


def test_saved_tensors_are_loaded_as_weights_only(exit_status, spoil, tmp_path):
    spoil("embedding", lambda grad: grad if grad.dtype == torch.float64 else grad * 2)
    script = call_script(finding(tmp_path / "data.pt"), HERE, "data.pt")
    assert "weights_only=True" in script
    assert torch.load(tmp_path / "data.pt", weights_only=True)["weight"][3, 0] == SECRET
    assert exit_status(script) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"function": "torch.load"},
        {"function": "torch.ops.aten.add.default; print(1)"},
        {"args": ({"torch": "hub.load('x')"},)},
        {"keywords": {"a=print(1), b": 1}},
    ],
)
def test_a_report_cannot_put_code_into_a_script(change):
    result = finding()
    with pytest.raises(InputError):
        call_script(result.model_copy(update={"call": result.call.model_copy(update=change)}), HERE, None)


def test_a_call_that_cannot_be_written_down_has_no_record():
    assert describe("torch.ops.aten.normal_.default", (torch.ones(2), torch.Generator()), {}, {}, {}) is None
