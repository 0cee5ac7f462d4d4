from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.oracle.planting import leaf, result, spoiled


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize(("loss", "fault"), [(torch.clone, 10), (lambda y: 100 * y.square().sum(), 100)])
def test_a_bias_before_batch_norm_passes_at_a_large_batch_unless_its_gradient_is_not_zero(loss, fault):
    def fn(x, bias, change=torch.clone):
        return loss(F.batch_norm(x + change(bias), None, None, training=True).tanh())

    x, bias = leaf(30_000, 8), leaf(8, seed=1)
    assert result(fn, x, bias).status == "pass"
    wrong = result(partial(fn, change=spoiled(lambda g: g + fault, in_float64=False)), x, bias)
    assert wrong.status == "fail" and wrong.cause != "garbage values"


@pytest.mark.parametrize("seed", range(6))
def test_one_rounding_in_many_copies_is_no_scale_fault(seed):
    def fn(x, weight, bias):
        return F.batch_norm(x, None, None, weight, bias, training=True)

    x = (leaf(1, 1, seed=seed).detach() + 16).expand(128, 1)
    assert result(fn, x, leaf(1, seed=seed + 10), leaf(1, seed=seed + 20)).status != "fail"
    assert (
        result(spoiled(lambda g: g * 1.01, in_float64=False), leaf(128), grad_output=torch.ones(128)).status == "fail"
    )


def added_in_turn(x, bias):
    """Adds a bias, whose gradient is one running float32 sum."""

    class Add(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, bias):
            return x + bias

        @staticmethod
        def backward(ctx, gradient):
            rows = torch.zeros(len(gradient), dtype=torch.int64)
            return gradient, gradient.new_zeros(1, gradient.shape[1]).index_add_(0, rows, gradient)[0]

    return Add.apply(x, bias)


def test_a_sum_that_is_only_the_rounding_of_its_terms_passes():
    given = leaf(300_000, 4, seed=2).detach()
    assert result(added_in_turn, leaf(300_000, 4), leaf(4), grad_output=given - given.mean(0)).status == "pass"


def test_the_drift_of_like_terms_that_cancel_is_a_low_precision_sum():
    given = torch.cat([torch.full((15_000, 4), 0.1), torch.full((5_000, 4), -0.3)])
    found = result(added_in_turn, leaf(20_000, 4), leaf(4), grad_output=given)
    assert (found.status, found.cause) == ("fail", "low-precision sum")
