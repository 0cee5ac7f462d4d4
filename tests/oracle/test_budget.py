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
