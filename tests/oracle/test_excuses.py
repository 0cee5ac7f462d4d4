"""A convention or a declared precision excuses what it explains, and nothing else."""

import torch
import torch.nn.functional as F
from torch import finfo

from tests.oracle.planting import leaf, result, spoiled


def test_a_spatial_transformer_passes_at_its_identity():
    def warp(image, theta):
        return F.grid_sample(image, F.affine_grid(theta, image.shape, align_corners=False), align_corners=False)

    identity = torch.eye(2, 3).repeat(2, 1, 1).requires_grad_()
    assert result(warp, leaf(2, 3, 12, 12), identity).status == "pass"


def test_a_limit_from_an_imported_finfo_is_the_real_dtypes():
    def normalize(x):
        return x / (x.norm() + finfo(x.dtype).eps)

    small = (leaf(20).detach() * 1e-7).requires_grad_()
    assert result(normalize, small).status == "pass"


def test_autocast_inside_a_function_earns_no_budget():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(weight)
            return x @ weight

        @staticmethod
        def backward(ctx, grad):
            (weight,) = ctx.saved_tensors
            with torch.autocast("cpu", torch.bfloat16):
                return (grad @ weight.T).to(grad.dtype), None

    assert result(Product.apply, leaf(16, 32), leaf(32, 8, seed=1).detach()).status == "fail"


def test_a_kink_in_one_element_does_not_hide_a_fault_in_the_others():
    x = leaf(40).detach()
    x[0] = 0
    x.requires_grad_()
    too_large = spoiled(lambda grad: grad * 1.05, in_float64=True)

    assert result(torch.relu, x).status == "pass"
    assert result(lambda x: too_large(x).relu(), x).status == "fail"
