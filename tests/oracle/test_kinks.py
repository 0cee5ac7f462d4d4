from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.oracle.planting import custom, leaf, result, spoiled


@pytest.mark.parametrize("kink", [F.relu, torch.abs, lambda y: F.max_pool1d(F.pad(y[..., None], (1, 0)), 2)[..., 0]])
def test_a_kink_that_roundoff_crosses_is_no_finding_and_hides_no_fault(kink):
    def fn(x, before=torch.clone):
        # In float32 the sum is rounded to 1, and the first column lands on the other side of zero.
        return kink(before(x) + 1 - 1 - 2.0**-30) * 3

    x = leaf(40, 50).detach().index_fill(1, torch.tensor(0), 2.0**-28).requires_grad_()
    sound = result(fn, x)
    assert sound.status == "pass" and sound.gradients[0].error < 1e-6
    assert result(partial(fn, before=spoiled(lambda g: g * 1.001, in_float64=False)), x).status != "pass"


def test_a_wrong_value_beside_a_mask_does_not_reach_the_reference():
    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx, scores):
            ctx.save_for_backward(scores)
            return scores.softmax(1)

        @staticmethod
        def backward(ctx, g):
            (scores,) = ctx.saved_tensors
            scores = scores if g.dtype == torch.float64 else scores.bfloat16().float()
            p = (scores - scores.max(1, keepdim=True).values).softmax(1)
            return p * (g - (g * p).sum(1, keepdim=True))

    future = torch.ones(32, 32, dtype=torch.bool).triu(1)
    assert result(lambda x: Softmax.apply(x.masked_fill(future, -1e9)), leaf(32, 32)).status == "fail"


def test_a_gradient_that_is_zero_through_a_kink_still_vanishes():
    assert result(lambda x: x.softmax(1).clamp(min=1e-9).sum(1), leaf(64, 20)).status == "pass"


def test_a_captured_float64_tensor_is_left_as_it_was():
    floor = torch.linspace(0.1, 0.7, 50, dtype=torch.float64)
    before, wrong = floor.clone(), spoiled(lambda g: g * 1.1, in_float64=False)
    assert result(lambda x: torch.maximum(wrong(x), floor.to(x.dtype)), leaf(8, 50)).status == "fail"
    assert torch.equal(floor, before)


def with_zeros():
    return leaf(8, 16).detach().index_fill(1, torch.arange(3), 0.0).requires_grad_()


@pytest.mark.parametrize(("slope", "status"), [(0, "pass"), (0.5, "pass"), (1, "pass"), (2, "fail"), (-1, "fail")])
def test_the_slope_on_a_kink_lies_between_those_of_its_sides(slope, status):
    relu = custom(torch.relu, lambda g, x: g * torch.where(x == 0, slope, (x > 0).to(x.dtype)))
    assert result(relu, with_zeros()).status == status


MIXING = leaf(16, 16, seed=1).detach()
ON_KINKS = {
    "sum of one-sided pieces": lambda x: x.clamp(min=0) + 0.5 * x.clamp(max=0),
    "neither piece": lambda x: x.relu() - 0.5 * (-x).relu(),
    "many kinks for each element": lambda x: x + (x[:, :3] @ MIXING[:3]).clamp(min=0) @ MIXING,
    "ties": lambda x: x[:, :3].amax(1) - x[:, :3].amin(1) + x.sum(1),
    "norm": lambda x: x[:, :3].norm(dim=1) + x.sum(1),
}


@pytest.mark.parametrize("name", ON_KINKS)
def test_what_autograd_makes_of_a_kink_is_sound(name):
    assert result(ON_KINKS[name], with_zeros()).status == "pass"


@pytest.mark.parametrize("shape", [(1, 2, 6, 6), (2, 16, 32, 32), (4, 64, 32, 32)])
def test_a_max_pool_over_the_zeros_of_a_relu_is_sound(shape):
    after_relu = (leaf(*shape).detach() - 1).relu().requires_grad_()
    assert result(lambda x: F.max_pool2d(x, 3, 2, 1), after_relu).status == "pass"
    assert result(lambda x: F.max_pool2d(spoiled(lambda g: g * 1.01)(x), 3, 2, 1), after_relu).status == "fail"


def test_a_function_may_share_the_gradient_of_a_maximum_among_ties():
    def shared(g, x):
        is_top = x == x.amax(1, keepdim=True)
        return g[:, None] * is_top / is_top.sum(1, keepdim=True)

    assert result(custom(lambda x: x.max(1).values, shared), torch.ones(4, 5, requires_grad=True)).status == "pass"


@pytest.mark.parametrize("reference", [None, lambda x: x.amax(1)])
def test_ties_may_not_each_have_the_whole_gradient_of_their_maximum(reference):
    whole = custom(lambda x: x.amax(1), lambda g, x: g[:, None] * (x == x.amax(1, keepdim=True)))
    assert result(whole, leaf(20, 30), reference=reference).status == "pass"
    found = result(whole, leaf(20, 30).detach().round().requires_grad_(), reference=reference)
    assert (found.status, found.cause) == ("fail", "disagrees with its forward")


def test_a_kink_hides_no_gradient_that_is_wrong_at_the_exact_point_of_other_elements():
    def softplus(x):
        return x.clamp(min=0) + torch.log1p(torch.exp(-x.abs()))

    assert result(lambda x: (softplus(x), x[0, 0].relu()), with_zeros()).status == "fail"


@pytest.mark.parametrize("shape", [(1, 3), (1, 5), (4, 3), (4, 5), (30, 40)])
@pytest.mark.parametrize("middle", [torch.median, lambda x: x.median(1).values, lambda x: x.sort(1).values[:, 1]])
def test_any_one_of_equal_values_may_have_the_gradient_of_their_median(middle, shape):
    assert result(middle, torch.ones(shape, requires_grad=True)).status == "pass"


def test_a_quantile_among_ties_passes_and_hides_no_fault():
    x = leaf(6, 19).detach().round().requires_grad_()
    assert result(lambda x: x.quantile(0.3, 1), x).status == "pass"
    assert result(lambda x: spoiled(lambda g: g * 1.1)(x).quantile(0.3, 1), x).status == "fail"


NEAR_KINKS = {
    "relu": (F.relu, 0),
    "relu in place": (lambda y: y.clone().relu_(), 0),
    "leaky_relu": (F.leaky_relu, 0),
    "abs": (torch.abs, 0),
    "selu": (F.selu, 0),
    "relu6": (F.relu6, 6),
    "hardtanh": (F.hardtanh, -1),
    "hardswish": (F.hardswish, 3),
    "clamp": (lambda y: y.clamp(-2, 2), 2),
}


@pytest.mark.parametrize("name", NEAR_KINKS)
def test_activations_that_any_step_takes_across_a_kink_cost_few_passes_and_hide_no_fault(name):
    activation, kink = NEAR_KINKS[name]
    x, passes = leaf(40, 50, dtype=torch.float64), []
    # Every element lies just beside the kink, on one side or the other, as a few among millions always do.
    shift = kink - x.detach() + 1e-11 * leaf(40, 50, seed=1).detach().sign().double()

    def fn(x, before=torch.clone):
        passes.append(x.dtype)
        return activation(before(x) + shift)

    assert result(fn, x).status == "pass" and len(passes) <= 8
    assert result(partial(fn, before=spoiled(lambda g: g * 1.001)), x).status == "fail"
