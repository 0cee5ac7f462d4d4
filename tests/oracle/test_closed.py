"""Calls that run native code, held against their own forward."""

import ctypes

import pytest
import torch
import torch.nn.functional as F

from gradlint.call.call import Call
from gradlint.call.tensors import drawn_grad_output
from gradlint.oracle.closed.agreement import agreeing
from gradlint.oracle.tracing import trace
from gradlint.torch_private import unobserved
from tests.oracle.planting import closed, custom, leaf, result
from tests.stand_in.launch import needs_stand_in, script

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
LABELS = torch.arange(48) % 7


def attention(x):
    return F.scaled_dot_product_attention(x[None], x.roll(1, 1)[None], x.flip(1)[None], is_causal=True)[0]


SOUND = {
    "norm": lambda x: x * x.square().mean(-1, keepdim=True).rsqrt(),
    "gate": lambda x: F.silu(x[:, :32]) * x[:, 32:],
    "attention": attention,
    "losses": lambda x: F.cross_entropy(x, LABELS, reduction="none"),
}


def why_closed(fn):
    return trace(Call(lambda x: fn(x), {"x": leaf(5, 8)}, drawn_grad_output)).closed


def doubled_natively(x, make):
    """Writes as a C++ extension does, with no op and no call that Python can see."""
    result = make(x)
    with unobserved():
        result.data.copy_(2 * x)
    return result


@pytest.mark.parametrize(
    ("kernel", "why"),
    [
        (lambda x: x * 2 if x.data_ptr() else x, "data_ptr"),
        (lambda x: torch.from_numpy(x.detach().numpy() * 2), "numpy"),
        (lambda x: doubled_natively(x, torch.empty_like), "no torch op wrote"),
        (lambda x: doubled_natively(x, torch.zeros_like) + 0, "no torch op wrote"),
    ],
)
def test_native_code_is_noticed_in_the_forward_and_in_the_backward(kernel, why):
    assert why in why_closed(custom(kernel, lambda g, x: 2 * g))
    assert why in why_closed(custom(lambda x: 2 * x, lambda g, x: kernel(g)))


def test_plain_torch_code_is_open():
    assert not why_closed(custom(lambda x: torch.empty_like(x).copy_(x).mul_(2), lambda g, x: g.mul_(2)))
    assert not why_closed(torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.LSTM(8, 4)))
    # torch writes these lengths into a tensor natively.
    assert not why_closed(lambda x: F.ctc_loss(x.log_softmax(-1), torch.tensor([1, 2]), [5], [2]))


def test_a_kernel_gets_only_the_dtype_that_it_was_given():
    seen = set()

    def copied(x):
        seen.add(x.dtype)
        x, copy = x.contiguous(), torch.empty(x.shape)
        ctypes.memmove(copy.data_ptr(), x.data_ptr(), 4 * x.numel())
        return copy

    found = result(custom(copied, lambda g, x: copied(g)), leaf(8, 16))
    assert (found.status, found.route, seen) == ("pass", "own forward", {torch.float32})
    assert found.gradients[0].resolution < 0.01 and "own forward" in found.note


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", SOUND)
def test_sound_kernels_pass_and_a_wrong_scale_fails(name, dtype):
    x = leaf(48, 64, dtype=dtype)
    found = result(closed(SOUND[name]), x)
    assert (found.status, found.route) == ("pass", "own forward"), found.message
    found = result(closed(SOUND[name], lambda g: g * 1.05), x)
    assert found.status == "fail" and found.gradients[0].ratio == pytest.approx(1.05, abs=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "fault", [lambda g: g[40:44, 8:12].zero_(), lambda g: g[-1].mul_(0.5), lambda g: g[77].neg_()], ids=range(3)
)
def test_a_fault_in_a_small_part_is_found(fault, dtype):
    def spoil(gradient):
        fault(gradient)
        return gradient

    assert result(closed(SOUND["norm"], spoil), leaf(256, 128, dtype=dtype)).status == "fail"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "fn", [torch.relu, torch.abs, lambda x: F.max_pool1d(x, 4), lambda x: (x @ x.T).relu(), lambda x: x.clamp(0, 1)]
)
def test_kinks_are_no_finding_and_hide_no_wrong_formula(fn, dtype):
    for x in (leaf(32, 48, dtype=dtype), leaf(32, 48, dtype=dtype).detach().relu().requires_grad_()):
        assert result(closed(fn), x).status in (("pass",) if dtype == torch.float32 else ("pass", "skip"))
        assert result(closed(fn, lambda g: g * 1.5), x).status == "fail"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "fn", [lambda x: (1000 * x).sin(), lambda x: (300 * x).softmax(-1), lambda x: x.sort().values.relu()]
)
def test_a_forward_that_is_too_rough_for_the_step_is_no_finding(fn, dtype):
    assert result(closed(fn), leaf(32, 48, dtype=dtype)).status in ("pass", "skip")


def test_a_gradient_of_zero_passes_only_where_the_forward_is_seen_to_be_flat():
    assert result(closed(lambda x: x.softmax(-1).sum(-1)), leaf(48, 64)).status == "pass"
    zeroed = closed(lambda x: F.cross_entropy(x, LABELS), torch.zeros_like)
    assert result(zeroed, leaf(48, 64)).status == "fail"
    assert result(zeroed, leaf(48, 64, dtype=torch.bfloat16)).status != "pass"


def test_a_loss_that_is_too_coarse_for_differences_is_a_skip_until_it_has_a_reference():
    def loss(x):
        return F.cross_entropy(x, LABELS)

    x = leaf(48, 64, dtype=torch.bfloat16)
    found = result(closed(loss), x)
    assert found.status == "skip" and "too coarse" in found.message and "reference=" in found.message
    assert (result(closed(loss), x, reference=loss).status, result(closed(loss), leaf(48, 64)).status) == ("pass",) * 2


def test_a_kernel_that_overwrites_its_arguments_still_has_its_gradient_judged():
    def squared(x):
        return x.data.square_().clone() if x.data_ptr() else x

    x = leaf(40).detach().abs().requires_grad_()
    found = result(custom(squared, lambda g, squares: g.mul_(2 * squares.sqrt())), x)
    assert (found.cause, found.gradients[0].status) == ("overwrite", "pass")
    assert result(custom(squared, lambda g, squares: g.mul_(2 * squares)), x).status == "fail"


def test_a_nan_fails_only_where_the_forward_has_a_slope():
    found = result(closed(torch.sin, lambda g: g.index_fill(0, torch.tensor(3), torch.nan)), leaf(9))
    assert (found.status, found.gradients[0].nan) == ("fail", 1)
    assert result(closed(torch.sqrt), torch.arange(9.0, requires_grad=True)).status == "skip"


def test_a_kernel_with_its_own_generator_is_a_skip():
    generator = torch.Generator().manual_seed(0)
    found = result(closed(lambda x: x * torch.rand(x.shape, generator=generator)), leaf(30))
    assert found.status == "skip" and "second run" in found.message


@pytest.mark.parametrize("factor", [1.0, 1.05])
def test_one_wrong_gradient_among_many_is_named(factor):
    def network(x, *weights):
        for index, weight in enumerate(weights):
            x = x + (x @ (closed(torch.clone, lambda g: g * factor)(weight) if index == 5 else weight) / 8).tanh()
        return x

    found = result(network, leaf(8, 16), *(leaf(16, 16, seed=seed) for seed in range(1, 10)))
    assert [g.name for g in found.gradients if g.status != "pass"] == ["input6"] * (factor != 1)


def test_a_padding_row_beside_a_kernel_is_no_finding_and_hides_no_fault_in_other_inputs():
    def network(table, x, change):
        return F.embedding(torch.tensor([0, 1, 2, 0]), table, padding_idx=0) * closed(torch.sin, change)(x)

    statuses = [result(network, leaf(3, 16), leaf(4, 16), change).status for change in (torch.clone, torch.neg)]
    assert statuses == ["skip", "fail"]


def test_another_run_clears_only_what_agrees_with_it_everywhere():
    exact = leaf(512, 512).detach()
    tile, row, near = exact.clone(), exact.clone(), exact.bfloat16().float()
    tile[8:16, 8:16], row[-1] = 0, row[-1] / 2
    observed = {"near": near, "tile": tile, "row": row, "scaled": 1.02 * exact, "zeros": 0 * exact}
    assert list(agreeing(observed, dict.fromkeys(observed, exact), 2.0**-8)) == ["near"]


@needs_stand_in
def test_a_kernel_on_a_device_gets_only_that_device_and_its_dtype():
    source = """
import io, torch, gradlint
from tests.oracle.planting import custom, result
from tests.stand_in.launch import needs_stand_in, script

seen = io.StringIO()

def kernel(x, factor):
    x.data_ptr()
    print(x.device.type, x.dtype, file=seen)
    return x * factor

x = torch.randn(64, 64).to("standin", torch.bfloat16).requires_grad_()
for factor, status in ((2, "pass"), (2.1, "fail")):
    doubled = custom(lambda x: kernel(x, 2), lambda g, x: kernel(g, factor))
    assert result(doubled, x).status == result(doubled, x, reference=lambda x: 2 * x).status == status
    with gradlint.watch(save=False) as audit:
        doubled(x).square().sum().backward()
    assert [r.status for r in audit.report.results if r.op == "Custom"] == [status], audit.report
assert set(seen.getvalue().splitlines()) == {"standin torch.bfloat16"}
"""
    script("h100", source)
