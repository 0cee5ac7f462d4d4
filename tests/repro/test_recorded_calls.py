"""Scripts for calls that the audit recorded."""

import pytest
import torch
import torch.nn.functional as F

import gradlint
from gradlint.audit.capture.description import describe, tensor_stats
from gradlint.errors import InputError
from gradlint.repro.script import code
from gradlint.results import Comparison, Environment, Result

HERE = Environment(torch=torch.__version__, device="cpu")
SECRET = 0.123046875


def finding(save_to=None):
    """An embedding of a user's step, in which nearly every token is the same."""
    weight = torch.randn(50, 8).bfloat16().index_fill(0, torch.tensor(3), SECRET).requires_grad_()
    tokens = torch.full((3000,), 7).index_copy(0, torch.arange(50), torch.arange(50))
    ones = torch.ones(8, dtype=torch.bfloat16).expand(3000, 8)
    (result,) = gradlint.check(lambda weight: F.embedding(tokens, weight), weight, grad_output=ones).results
    arguments = ("torch.nn.functional.embedding", (tokens, weight), {"norm_type": float("inf")})
    call = describe(*arguments, {"weight": weight, "input": tokens}, {"output": ones}, save_to)
    return Result.model_validate_json(result.model_copy(update={"op": "embedding", "call": call}).model_dump_json())


def script_of(function, inputs, args, output_shape, limit=1e-4, autocast=None, test="norm", **keywords):
    """Returns the script of a finding in the gradient of the first input, which was held to this limit."""
    call = describe(function, args, keywords, inputs, {"output": torch.randn(output_shape)}, autocast=autocast)
    wrong = Comparison(name=next(iter(inputs)), status="fail", ratio=1, error=1, excess=99, test=test, limit=limit)
    result = Result(id="run/x", probe="run", op="x", dtype="float32", status="fail", gradients=(wrong,), call=call)
    return code(Result.model_validate_json(result.model_dump_json()), HERE)


def loaded(script):
    names = {}
    exec(script, names)
    return names


def test_a_finding_without_figures_gets_no_script_that_could_only_succeed():
    bare = finding().model_copy(update={"status": "fail", "gradients": (), "outputs": ()})
    with pytest.raises(InputError, match="nothing to check"):
        code(bare, HERE)


def test_stand_in_values_show_the_fault_and_keep_the_real_ones_out(exit_status, spoil):
    mend = spoil("embedding", lambda grad: grad if grad.dtype == torch.float64 else grad * 2)
    result = finding()
    script = code(result, HERE)
    assert (result.status, exit_status(script)) == ("fail", 1)
    assert str(SECRET)[:6] not in script + result.model_dump_json()
    mend()
    with gradlint.patch("embedding"):
        assert exit_status(script) == 0


def test_saved_tensors_are_loaded_as_weights_only(exit_status, spoil, tmp_path):
    spoil("embedding", lambda grad: grad if grad.dtype == torch.float64 else grad * 2)
    script = code(finding(tmp_path / "data.pt"), HERE, "data.pt")
    assert "weights_only=True" in script
    assert torch.load(tmp_path / "data.pt", weights_only=True)["weight"][3, 0] == SECRET
    assert exit_status(script) == 1


def test_a_call_that_cannot_be_written_down_has_no_record():
    assert describe("torch.ops.aten.normal_.default", (torch.ones(2), torch.Generator()), {}, {}, {}) is None


@pytest.mark.parametrize(
    ("function", "rest", "keywords", "shape"),
    [
        ("torch.nn.functional.dropout", (), {"p": 0.5}, (6, 4)),
        ("torch.nn.functional.dropout", (), {"p": 0.5, "inplace": True}, (6, 4)),
        ("torch.nn.functional.rrelu", (), {"training": True}, (6, 4)),
        ("torch.Tensor.__getitem__", ((..., slice(None, None, 2)),), {}, (6, 2)),
        ("torch.Tensor.__setitem__", (0, 1.5), {}, (6, 4)),
        ("torch.Tensor.mul_", (2,), {}, (6, 4)),
        ("torch.Tensor.T.__get__", (), {}, (4, 6)),
        ("torch.ops.aten.sum.dim_IntList", ([0],), {"dtype": torch.float32}, (4,)),
        ("torch.linalg.vector_norm", (), {"dim": 1}, (6,)),
    ],
)
def test_a_sound_call_is_not_called_wrong(function, rest, keywords, shape, exit_status):
    x = torch.randn(4, 6).t().requires_grad_()
    assert exit_status(script_of(function, {"input": x}, (x, *rest), shape, **keywords)) == 0


def test_the_reference_repeats_the_elements_that_share_memory(exit_status):
    x = torch.randn(9).unfold(0, 4, 1).requires_grad_()
    assert exit_status(script_of("torch.sin", {"input": x}, (x,), (6, 4))) == 0


def test_a_call_is_made_under_its_autocast_on_inputs_of_their_own_dtypes():
    x, weight = torch.randn(3, 4).bfloat16().requires_grad_(), torch.randn(5, 4, requires_grad=True)
    inputs = {"input": x, "weight": weight}
    script = loaded(script_of("torch.nn.functional.linear", inputs, (x, weight), (3, 5), autocast=torch.bfloat16))
    dtypes = {name: tensor.dtype for name, tensor in script["got"](script["draw"]()).items()}
    assert dtypes == {"output": torch.bfloat16, "input.grad": torch.bfloat16, "weight.grad": torch.float32}


def left_padded(value):
    keep = torch.ones(2, 1, 8, 8, dtype=torch.bool).tril()
    keep[0, :, :, :3] = False
    return keep if value is False else torch.zeros(keep.shape).masked_fill(~keep, value)


def attention(mask):
    query, key, value = (torch.randn(2, 2, 8, 16, requires_grad=True) for _ in range(3))
    inputs = {"query": query, "key": key, "value": value, "attn_mask": mask}
    return script_of("torch.nn.functional.scaled_dot_product_attention", inputs, (*inputs.values(),), query.shape)


@pytest.mark.parametrize("value", [False, -torch.inf, torch.finfo(torch.float32).min, -1e4])
def test_a_stand_in_for_a_mask_has_its_values_and_as_many_wholly_masked_rows(value):
    mask = left_padded(value)
    drawn = loaded(attention(mask))["draw"]()["attn_mask"]
    assert torch.equal(drawn.unique(), mask.unique())
    assert (drawn == value).all(-1).sum() == 3


def test_the_reference_for_attention_is_the_formula_even_where_a_row_is_masked():
    script = loaded(attention(left_padded(torch.finfo(torch.float32).min)))
    values = script["draw"]() | {"grad_output": torch.randn(2, 2, 8, 16)}
    query, key, value, mask, grad_output = (tensor.double().requires_grad_() for tensor in values.values())
    (plain,) = torch.autograd.grad((query @ key.mT / 4 + mask).softmax(-1) @ value, query, grad_output)
    torch.testing.assert_close(script["expected"](values)["query.grad"], plain)


def test_stand_in_labels_are_in_range_or_ignored(exit_status):
    logits, labels = (
        torch.randn(40, 7, requires_grad=True),
        torch.arange(40).remainder(7).index_fill(0, torch.arange(9), -100),
    )
    inputs = {"input": logits, "target": labels}
    assert exit_status(script_of("torch.nn.functional.cross_entropy", inputs, (logits, labels), ())) == 0


@pytest.mark.parametrize(
    "tensor", [torch.linspace(-1, 1, 50), torch.linspace(-1, 1, 50).relu(), torch.arange(5), torch.ones(3)]
)
def test_ordinary_values_are_not_a_mask(tensor):
    assert tensor_stats(tensor).mask is None


@pytest.mark.parametrize("test", ["row", "zero"])
def test_a_fault_that_is_milder_on_stand_ins_still_shows(test, exit_status, spoil):
    x = torch.randn(6, 8, requires_grad=True)
    script = script_of("torch.nn.functional.silu", {"input": x}, (x,), x.shape, test=test)
    assert exit_status(script) == 0
    spoil("silu", lambda grad: grad if grad.dtype == torch.float64 else grad * 0.7)
    assert exit_status(script) == 1
