from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.oracle.planting import leaf, result, spoiled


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
