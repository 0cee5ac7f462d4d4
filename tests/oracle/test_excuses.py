"""A convention or a declared precision excuses what it explains, and nothing else."""

import pytest
import torch
import torch.nn.functional as F
from torch import finfo

from tests.oracle.planting import custom, leaf, result, spoiled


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


@pytest.mark.parametrize(("factor", "status"), [(1.0, "pass"), (1.1, "fail")])
def test_a_function_may_compute_a_number_from_an_imported_finfo(factor, status):
    class SoftSign(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * (x * x + 10 * finfo(x.dtype).eps).rsqrt()

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            eps = 10 * finfo(x.dtype).eps
            return factor * grad * eps * (x * x + eps) ** -1.5

    assert result(SoftSign.apply, (leaf(20).detach() * 1e-3).requires_grad_()).status == status
    assert finfo is torch.finfo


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_forward_that_branches_on_its_dtype_is_held_to_the_branch_that_ran(dtype):
    def normalize(x):
        epsilon = {torch.float64: 1e-12, torch.float32: 1e-2}.get(x.dtype, 1.0)
        return x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt()

    too_large, x = spoiled(lambda grad: grad * 1.1, in_float64=False), leaf(20, 40, dtype=dtype)
    assert result(normalize, x).status == "pass"
    assert result(lambda x: normalize(too_large(x)), x).status == "fail"


def test_a_function_that_is_right_in_float64_alone_is_not_excused_by_its_branch():
    square = custom(lambda x: x * x if x.dtype == torch.float64 else x * x + 1, lambda g, x: 2 * g * x)
    assert result(square, leaf(40)).outputs[0].status == "fail"


def test_ctc_loss_is_excused_only_after_a_log_softmax():
    def loss(x):
        return F.ctc_loss(x, torch.tensor([[1, 2]]), [6], [2])

    assert result(lambda x: loss(x.log_softmax(-1)), leaf(6, 1, 4)).status == "pass"
    assert result(lambda x: loss(x.log_softmax(-1) * 0.7), leaf(6, 1, 4)).status == "fail"


def test_a_straight_through_gradient_hides_no_fault_in_another_input():
    def quantized(w):
        return (w * 4).round() / 4

    untransposed = custom(lambda x, w: x @ quantized(w), lambda g, x, w: (g @ quantized(w), x.T @ g))
    assert result(untransposed, leaf(16, 8), leaf(8, 8, seed=1)).cause == "disagrees with its forward"


def test_a_function_whose_inputs_autocast_narrows_is_held_to_that_dtype():
    class Product(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.bfloat16)
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight

        @staticmethod
        @torch.amp.custom_bwd(device_type="cpu")
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            return grad @ weight.T, x.T @ grad

    product = torch.autocast("cpu", torch.bfloat16)(Product.apply)
    assert result(product, leaf(32, 64), leaf(64, 32, seed=1)).status == "pass"


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("fill", [-1e9, torch.finfo(torch.float32).min])
def test_a_row_that_a_finite_mask_hides_passes_and_hides_no_fault(autocast, fill):
    mask = torch.zeros(12, 12).index_fill(0, torch.arange(4), fill)

    def attention(query, key, value):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return (query @ key.T / 8 + mask).softmax(-1) @ value

    inputs = [leaf(12, 32, seed=seed) for seed in range(3)]
    # Float32 absorbs scores beside -1e9 and float64 does not, so there the two runs differ by design.
    assert result(attention, *inputs).status in (["pass", "skip"] if fill == -1e9 else ["pass"])
    overweight = spoiled(lambda gradient: 1.5 * gradient)
    assert result(lambda query, *rest: attention(overweight(query), *rest), *inputs).status != "pass"


def test_the_mode_of_many_ties_passes_and_hides_no_fault():
    x = leaf(3000, dtype=torch.bfloat16)
    assert result(lambda x: x.mode().values, x).status == "pass"
    assert result(lambda x: spoiled(lambda grad: grad * 1.1)(x).mode().values, x).status == "fail"


def test_a_gate_whose_sigmoid_rounds_to_one_is_no_finding():
    x = torch.tensor([[9.0, 0.5, 6.5, 0.25]], dtype=torch.bfloat16, requires_grad=True)
    assert result(F.glu, x).status == "pass"
