"""Under patch(), forward mode, vmap and double backward give the right dtype and values in half precision."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import gradlint

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:There is a performance drop")

INDICES, OFFSETS = torch.tensor([1, 3, 3, 0, 2, 3]), torch.tensor([0, 2, 2])
CONSTANT = torch.arange(24.0).view(4, 6).sin().bfloat16()


def roi_align(x):
    return pytest.importorskip("torchvision.ops").roi_align(x[None, None], [x.new_tensor([[0.5, 0, 3, 2.5]])], 2)


def loss_of(op):
    return lambda x: (op(x).double() - 0.5).pow(3).sum()


def dual(op, x, v):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(op(forward_ad.make_dual(x, v))).tangent


def double_backward(op, x, v):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(torch.autograd.grad(loss_of(op)(x), x, create_graph=True), x, v)[0]


OPS = {
    "layer_norm": lambda x: F.layer_norm(x, [6]),
    "layer_norm, affine": lambda x: F.layer_norm(x, [6], x[0], x[1]),
    "layer_norm, parameters only": lambda x: F.layer_norm(CONSTANT.to(x.dtype), [6], x[0], x[1]),
    "embedding": lambda x: F.embedding(INDICES, x, 0),
    "embedding_bag": lambda x: F.embedding_bag(INDICES, x, OFFSETS),
    "embedding_bag, max": lambda x: F.embedding_bag(INDICES, x, OFFSETS, mode="max"),
    "embedding_bag, weighted": lambda x: F.embedding_bag(INDICES, x, OFFSETS, mode="sum", per_sample_weights=x[0]),
    "roi_align": roi_align,
}
TRANSFORMS = {
    "vmap": lambda op, x, v: torch.vmap(op)(torch.stack([x, v])),
    "vmap of grad": lambda op, x, v: torch.vmap(torch.func.grad(loss_of(op)))(torch.stack([x, v])),
    "dual": dual,
    "jvp": lambda op, x, v: torch.func.jvp(op, (x,), (v,))[1],
    "jvp of vmap": lambda op, x, v: torch.func.jvp(torch.vmap(op), (x[None],), (v[None],))[1],
    "jvp of grad": lambda op, x, v: torch.func.jvp(torch.func.grad(loss_of(op)), (x,), (v,))[1],
    "jacfwd": lambda op, x, v: torch.func.jacfwd(op)(x),
    "double backward": double_backward,
}
# Torch has no forward mode or double backward for these two, and torch.func.grad refuses torchvision's op.
SUPPORTED = {"embedding_bag": ["vmap", "vmap of grad"], "roi_align": ["vmap"]}
CASES = [(op, transform) for op in OPS for transform in SUPPORTED.get(op.partition(",")[0], TRANSFORMS)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("op", "transform"), CASES)
def test_a_transform_keeps_the_dtype_and_agrees_with_float64(op, transform, dtype):
    x, v = torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(0)).to(dtype)
    exact = TRANSFORMS[transform](OPS[op], x.double(), v.double())
    with gradlint.patch(op.partition(",")[0]):
        actual = TRANSFORMS[transform](OPS[op], x, v)
    assert actual.dtype == dtype
    assert (actual - exact).norm() < 4 * torch.finfo(dtype).eps * exact.norm()


def test_a_tangent_does_not_use_a_rounded_mean():
    x, v = torch.randn(2, 4, 64, generator=torch.Generator().manual_seed(0))
    x, v = (4 * x + 300).bfloat16(), v.bfloat16()
    exact = dual(lambda x: F.layer_norm(x, [64]), x.double(), v.double())
    with gradlint.patch("layer_norm"):
        actual = dual(lambda x: F.layer_norm(x, [64]), x, v)
    assert (actual - exact).norm() < torch.finfo(torch.bfloat16).eps * exact.norm()


def test_a_patched_layer_norm_runs_under_a_function_mode_and_compiles():
    def norm(x):
        return F.layer_norm(x, [6])

    x = CONSTANT.float().requires_grad_()
    stock = torch.autograd.grad(norm(x), x, x.cos())
    torch.compiler.reset()
    with gradlint.patch("layer_norm"):
        with torch.device("cpu"):
            torch.testing.assert_close(torch.autograd.grad(norm(x), x, x.cos()), stock)
        compiled = torch.compile(norm, backend="aot_eager", fullgraph=True, dynamic=True)
        torch.testing.assert_close(torch.autograd.grad(compiled(x), x, x.cos()), stock)
