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
