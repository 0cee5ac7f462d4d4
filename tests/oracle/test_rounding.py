"""What earns an allowance in a rounded run, and what does not."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from gradlint.oracle.judge import judge
from gradlint.oracle.reference.runs import reference_for
from tests.oracle.planting import custom, leaf, observed, result, spoiled


def movements(fn, x):
    reference = reference_for(*observed(fn, x=x))
    exact = reference.exact.outputs["output"]
    return [float((run.outputs["output"] - exact).norm() / exact.norm()) for run in reference.rounded_runs()]


def test_the_first_run_is_what_correctly_rounded_kernels_give():
    call, run = observed(lambda x: (x * 3 + 1) * x, x=leaf(200, dtype=torch.bfloat16))
    assert torch.equal(next(reference_for(call, run).rounded_runs()).outputs["output"], run.outputs["output"].double())


def test_movement_follows_the_dtype_and_the_conditioning():
    assert all(1e-3 < moved < 4e-3 for moved in movements(torch.exp, leaf(500, dtype=torch.bfloat16)))
    assert all(moved < 5e-6 for moved in movements(torch.exp, leaf(500)))
    assert all(moved > 1e-5 for moved in movements(lambda x: x + 1000 - 1000, leaf(500)))


def coarsely(t):
    return t.bfloat16().to(t.dtype)


def under_autocast(t):
    with torch.autocast("cpu", torch.bfloat16):
        return (t @ torch.eye(t.shape[-1], dtype=t.dtype)).to(t.dtype)


def hooked(x):
    y = x * 1
    y.register_hook(coarsely)
    return y


LOSSY = {
    "backward": custom(torch.clone, lambda g, x: coarsely(g)),
    "backward, uncast": custom(torch.clone, lambda g, x: g.bfloat16()),
    "backward, under autocast": custom(torch.clone, lambda g, x: under_autocast(g)),
    "forward": custom(coarsely, lambda g, x: g),
    "saved tensor": custom(torch.square, lambda g, x: 2 * g * coarsely(x)),
    "hook": hooked,
}


@pytest.mark.parametrize("name", LOSSY)
def test_code_under_test_cannot_set_its_own_tolerance(name):
    assert result(lambda x: LOSSY[name](x).sin(), leaf(64, 64)).is_finding
    formula = torch.square if name == "saved tensor" else torch.clone
    assert result(LOSSY[name], leaf(64, 64), reference=formula).is_finding


def test_a_function_may_work_from_its_rounded_output():
    class Sigmoid(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := x.sigmoid())
            return y

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0] * (1 - ctx.saved_tensors[0])

    assert result(Sigmoid.apply, (leaf(500).detach() / 4 + 3).bfloat16().requires_grad_()).status == "pass"


def test_a_reentrant_checkpoint_is_as_many_kernels_as_its_block():
    def block(x):
        return ((x.bfloat16() + 4).square() - 16).float()

    assert result(lambda x: checkpoint(block, x, use_reentrant=True), leaf(300)).status == "pass"


@pytest.mark.parametrize("fn", [torch.sin, lambda x: x.softmax(1), lambda x: x @ torch.eye(8, dtype=x.dtype)])
def test_a_long_dimension_that_is_not_summed_earns_nothing(fn):
    wrong = spoiled(lambda g: g * 1.0002, in_float64=False)
    assert result(lambda x: fn(wrong(x)), leaf(20_000, 8)).is_finding


def test_a_long_float32_sum_of_equal_terms_may_drift():
    indices, given = torch.zeros(20_000, dtype=torch.int64), torch.full((20_000, 4), 0.1)
    found = result(lambda x: x.index_select(0, indices), leaf(2, 4), grad_output=given)
    assert found.status == "pass" and found.gradients[0].error > 2**-15


@pytest.mark.parametrize(
    "distance", [lambda x: torch.cdist(x, x.flip(0) + 1, torch.inf), lambda x: F.pdist(x, torch.inf)]
)
def test_a_backward_that_looks_for_its_saved_maximum_hides_no_fault(distance):
    too_large = spoiled(lambda g: g * 1.001, in_float64=False)
    assert result(distance, leaf(20, 5)).status == "pass"
    assert result(lambda x: distance(too_large(x)), leaf(20, 5)).status == "fail"


def test_the_rounding_of_a_long_batch_mean_is_no_finding_and_hides_no_fault():
    def normalized(x, bias):
        return F.batch_norm(x + bias, None, None, training=True)

    x, bias = leaf(200_000, 4), leaf(4)
    far_from_zero = torch.rand(200_000, 4, generator=torch.Generator().manual_seed(1)) + 3
    too_large = spoiled(lambda g: g * 1.001, in_float64=False)

    assert result(normalized, x, bias, grad_output=far_from_zero).status in ("pass", "skip")
    assert result(lambda x, bias: normalized(too_large(x), bias), x, bias, grad_output=far_from_zero).status == "fail"


def test_a_float32_coordinate_may_be_off_by_a_rounding_of_the_largest():
    assert result(lambda x: F.interpolate(x, size=7001, mode="linear"), leaf(1, 2, 4099)).status == "pass"


def test_a_python_number_is_a_float32_to_the_kernel():
    near = (leaf(500).detach() * 1e-3 + 0.1).half().requires_grad_()
    assert result(lambda x: (x.float() - 0.1) * 1000, near).status == "pass"


def test_a_convolution_may_round_before_it_adds_a_bias_that_cancels_it():
    input, weight = (leaf(*shape, dtype=torch.float16) for shape in [(2, 1, 50), (3, 1, 1)])
    input.detach().mul_(0.01).add_(1)
    call, run = observed(F.conv1d, input=input, weight=weight, bias=(-weight.detach().flatten()).requires_grad_())
    rounded_twice = (F.conv1d(input, weight) - weight.view(3, 1)).detach()
    assert judge(call, replace(run, outputs={"output": rounded_twice}), explain=False).status == "pass"


def test_each_norm_of_a_list_drifts_as_it_would_alone():
    values = torch.full([1 << 20], 0.1, requires_grad=True)
    assert movements(lambda x: torch._foreach_norm([x])[0], values) == movements(torch.linalg.vector_norm, values)


@pytest.mark.parametrize("head", [16, 64])
def test_fused_attention_may_read_its_own_rounded_output_where_one_key_has_all_the_weight(head):
    inputs = [(2 * leaf(2, 4, 128, head, seed=seed).detach()).bfloat16().requires_grad_() for seed in range(3)]
    attention = partial(F.scaled_dot_product_attention, is_causal=True)
    assert result(attention, *inputs).status == "pass"
    assert result(lambda q, k, v: attention(spoiled(lambda g: g * 1.05)(q), k, v), *inputs).status == "fail"
