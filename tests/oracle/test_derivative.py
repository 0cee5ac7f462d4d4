"""Gradients that float64 shares, held against differences of the forward."""

import numpy
import pytest
import torch
import torch.nn.functional as F

from gradlint.oracle.derivative import Cleared, against_differences
from gradlint.oracle.reference.runs import reference_for
from tests.oracle.planting import custom, leaf, line_in, observed, result, spoiled


def outcome(fn, x):
    return against_differences(reference_for(*observed(lambda x: fn(x), x=x))).get("x", Cleared())


def half_zeros(count=64):
    return leaf(count).detach().relu().requires_grad_()


def test_a_constant_factor_is_measured_exactly():
    found = outcome(custom(torch.sin, lambda g, x: 3 * g * x.cos()), leaf(50))
    assert (found.ratio, found.error) == pytest.approx((3, 2), rel=1e-5)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.where(x == 0, 0, x.sin()),
        lambda x: x.relu() - (-x).relu(),
        lambda x: x.clamp(min=0) + torch.log1p(torch.exp(-x.abs())),
    ],
)
def test_a_gradient_that_is_wrong_only_at_a_smooth_point_fails(fn):
    assert outcome(fn, leaf(64)) == Cleared()
    found = result(fn, half_zeros())
    assert (found.status, found.cause) == ("fail", "disagrees with its forward")


@pytest.mark.parametrize(
    "fn",
    [torch.relu, torch.abs, torch.sign, lambda x: x.view(-1, 2).amin(1), lambda x: x[:63].view(-1, 3).median(1).values],
)
def test_either_side_of_a_kink_is_sound_and_hides_no_wrong_formula(fn):
    assert outcome(fn, half_zeros()) == Cleared()
    assert result(lambda x: (fn(x), spoiled(lambda g: g * 1.01)(x)), half_zeros()).status == "fail"


def float32_loss(factor):
    """Sums in float32 where no mode can see it, as a Triton kernel does."""

    def forward(x):
        return x.new_tensor(float(numpy.sum(numpy.exp(numpy.array(x.tolist(), "float32")))))

    return custom(forward, lambda g, x: factor * g * x.exp())


@pytest.mark.parametrize("scale", [1.0, 0.02, 1e-5])
def test_differences_that_the_forward_cannot_resolve_convict_nothing(scale):
    x = (leaf(64).detach() * scale).requires_grad_()
    assert result(float32_loss(1), x).status == ("skip" if scale < 1e-3 else "pass")
    assert result(float32_loss(1.5), x).status == ("skip" if scale < 1e-3 else "fail")


def detached(x):
    shift = x.max().detach()
    scale = x.detach()
    return (x - shift).softmax(0) * scale


def under_no_grad(x):
    with torch.no_grad():
        scale = x.norm()
    return x / scale


def through_item(x):
    scale = x.square().sum().item()
    return x * scale


def through_data(x):
    scale = x.data
    return x * scale


@pytest.mark.parametrize("fn", [detached, under_no_grad, through_item, through_data])
def test_a_cut_graph_names_its_line_and_how_to_declare_it(fn):
    found = result(fn, leaf(12))
    assert (found.status, found.cause) == ("fail", "cut graph")
    assert "scale = " in line_in(found.message) and "derivative=False" in found.message
    assert result(fn, leaf(12), derivative=False).status == "pass"


def test_a_wrong_formula_beside_a_harmless_detach_is_no_cut():
    wrong = spoiled(lambda g: 2 * g)
    assert result(lambda x: (wrong(x) - x.max().detach()).softmax(0), leaf(12)).cause == "disagrees with its forward"


def absmax_rounded(x):
    scale = x.abs().max() / 127
    return (x / scale).round() * scale


@pytest.mark.parametrize("count", [30, 300_000])
@pytest.mark.parametrize(
    ("fn", "word"),
    [
        (lambda x: x + (x.round() - x).detach(), "detach"),
        (custom(lambda x: x.round(), lambda g, x: g), "round"),
        (custom(lambda x: (x > 0).to(x.dtype), lambda g, x: g / (1 + x.abs()) ** 2), "x > 0"),
        (custom(absmax_rounded, lambda g, x: g), "round"),
    ],
)
def test_a_surrogate_for_a_step_function_has_its_own_cause(fn, word, count):
    found = result(fn, leaf(count))
    assert (found.status, found.cause) == ("fail", "straight-through")
    assert word in line_in(found.message) and "derivative=False" in found.message


@pytest.mark.parametrize("backward", [lambda g, x: 100 * g, lambda g, x: g.flip(0)])
def test_a_wrong_backward_of_a_function_that_also_rounds_is_no_surrogate(backward):
    assert result(custom(lambda x: x - x.floor(), backward), leaf(64)).cause == "disagrees with its forward"


def test_a_forward_that_has_overflowed_convicts_nothing():
    x = leaf(8, 4).detach().index_fill(0, torch.tensor(0), torch.inf).requires_grad_()
    assert result(F.mse_loss, x, torch.zeros(8, 4)).status == "skip"


def test_the_zero_gradient_of_a_fine_staircase_is_no_finding():
    x = (40 * leaf(20).detach()).requires_grad_()
    assert result(lambda x: x.round(decimals=3), x).status in ("pass", "skip")
    assert result(custom(lambda x: x.sin() * (x > -1000), lambda g, x: 0 * g), leaf(20)).status == "fail"


@pytest.mark.parametrize("wrong_from", [0, 100, 199])
def test_the_passes_that_find_wrong_inputs_do_not_grow_with_their_number(wrong_from):
    wrong, passes = spoiled(lambda g: 1.5 * g), []

    def fn(inputs):
        passes.append(1)
        rows = torch.stack(inputs)
        return torch.cat([rows[:wrong_from], wrong(rows[wrong_from:])]).sin()

    found = result(fn, [leaf(8, seed=seed) for seed in range(200)])
    statuses = [gradient.status for gradient in found.gradients]
    assert found.status == "fail" and len(passes) < 250
    assert set(statuses[:wrong_from]) <= {"pass"} and "pass" not in statuses[wrong_from:]
