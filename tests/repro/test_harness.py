"""The references that a script makes: differences, and a float64 run on the real run's random numbers."""

import pytest
import torch
import torch.nn.functional as F

from gradlint.call.replay import replay
from gradlint.repro import harness

LIMIT = 1e-3


class WrongAtOne(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * 2 * x * (x != 1)


def slope_error(fn):
    values = {"x": torch.tensor([1.0, 0.0, -2.0, 0.5]), "grad_output": torch.tensor([1.0, 2.0, 3.0, 4.0])}
    claimed, central = harness.slopes(
        lambda values: harness.in_float64(lambda x: fn(x), values, {"x": True}), values, "x", LIMIT
    )
    return harness.relative(claimed - central, central)


def test_differences_show_a_gradient_that_is_wrong_only_at_the_given_point():
    assert slope_error(WrongAtOne.apply) > 0.05


@pytest.mark.parametrize("fn", [torch.relu, torch.abs, torch.sign, torch.exp, lambda x: x.clamp(max=1)])
def test_differences_do_not_blame_a_kink(fn):
    assert slope_error(fn) < LIMIT


def test_differences_show_a_wrong_gradient_beside_a_kink():
    assert slope_error(lambda x: x.relu() + 0.1 * x.detach()) > 0.01


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.dropout(F.dropout(x, 0.3), 0.2),
        lambda x: F.dropout1d(x, 0.5),
        lambda x: F.alpha_dropout(x, 0.3, training=True),
        lambda x: torch.native_dropout(x, 0.3, True)[0],
        lambda x: F.rrelu(x, training=True),
        lambda x: F.rrelu(x * 1, training=True, inplace=True),
        lambda x: F.gumbel_softmax(x),
        lambda x: x * torch.rand_like(x),
    ],
)
def test_the_reference_gets_the_random_numbers_of_the_real_run(fn):
    torch.manual_seed(0)
    values = {"x": torch.randn(6, 5), "grad_output": torch.randn(6, 5)}

    def real():
        torch.manual_seed(1)
        inputs = {"x": values["x"].clone().requires_grad_()}
        return harness.by_name(*replay(fn, inputs, lambda name, output: values["grad_output"]))

    actual = real()
    exact = harness.with_same_draws(real, lambda: harness.in_float64(fn, values, {"x": True}))
    torch.testing.assert_close(actual, {name: tensor.float() for name, tensor in exact.items()})
