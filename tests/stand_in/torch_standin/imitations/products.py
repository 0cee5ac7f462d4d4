"""Matrix products and convolutions, as cuBLAS and cuDNN, or rocBLAS and MIOpen, compute them."""

import math

import torch

from torch_standin.imitations.matrix_units import operand, stored
from torch_standin.imitations.registry import HALVES, aten, kernel, widened
from torch_standin.profiles import chosen

# cuBLAS does not publish when it splits a sum. This imitation splits a long one whose tiles would leave most of an
# H100's multiprocessors idle, and keeps the number of parts to the "few truncations" of torch's note.
MULTIPROCESSORS = 132
TILE = 128
SHORTEST_SPLIT = 256
MOST_SPLITS = 16
# One tensor core instruction sums this many products.
INSTRUCTION_DEPTH = 16


def terms_between_roundings(left, right):
    """Returns how many products are summed in float32 before the running sum is rounded to half precision."""
    depth, switches = left.shape[-1], torch.backends.cuda.matmul
    if chosen.backend != "cuda" or left.dtype not in HALVES:
        return depth
    if left.dtype == torch.float16 and switches.allow_fp16_accumulation:
        return INSTRUCTION_DEPTH
    name = "fp16" if left.dtype == torch.float16 else "bf16"
    if left.dim() == 3 or not getattr(switches, f"allow_{name}_reduced_precision_reduction"):
        return depth
    tiles = max(1, math.ceil(left.shape[0] / TILE) * math.ceil(right.shape[1] / TILE))
    splits = max(1, min(MULTIPROCESSORS // tiles, depth // SHORTEST_SPLIT, MOST_SPLITS))
    return math.ceil(depth / splits)


def gemm(addend, left, right, *, beta=1, alpha=1, out):
    """Writes beta * addend + alpha * left @ right to `out`.

    A split sum goes through the output buffer, in its dtype: CUBLASLT_REDUCTION_SCHEME_INPLACE in cublasLt.h.
    """
    if left.dtype != right.dtype:
        raise RuntimeError(f"expected mat1 and mat2 to have the same dtype, but got: {left.dtype} != {right.dtype}")
    step = max(1, terms_between_roundings(left, right))
    parts = zip(operand(left, "matmul").split(step, -1), operand(right, "matmul").split(step, -2), strict=True)
    total = None if addend is None or beta == 0 else beta * widened(addend)
    for left_part, right_part in parts:
        product = left_part @ right_part if alpha == 1 else alpha * (left_part @ right_part)
        total = stored(product if total is None else product + total, out.dtype, "matmul")
    return out.copy_(total)


kernel("addmm.out")(gemm)
kernel("baddbmm.out")(gemm)


@kernel("mm.out")
@kernel("bmm.out")
def product(left, right, *, out):
    return gemm(None, left, right, out=out)


def reader_for(input, transposed, groups):
    """Returns the function that reads a convolution's operands.

    On CUDA, torch's own kernel takes depthwise convolutions, with no TF32 (native/Convolution.cpp).
    """
    depthwise = chosen.backend == "cuda" and not transposed and groups > 1 and groups == input.shape[1]
    return widened if depthwise else lambda tensor: operand(tensor, "conv")


@kernel("convolution")
def convolution(input, weight, bias, stride, padding, dilation, transposed, output_padding, groups):
    if input.dtype != weight.dtype:
        raise RuntimeError(f"Input type ({input.dtype}) and weight type ({weight.dtype}) should be the same")
    read = reader_for(input, transposed, groups)
    total = aten.convolution(
        read(input), read(weight), None, stride, padding, dilation, transposed, output_padding, groups
    )
    output = stored(total, input.dtype, "conv")
    # Torch adds the bias to cuDNN's result, so the output is rounded twice.
    return output if bias is None else output.add_(bias.view(-1, *[1] * len(stride)))


@kernel("convolution_backward")
def convolution_backward(grad_output, input, weight, bias_sizes, *settings):
    *geometry, wanted = settings
    _, _, _, transposed, _, groups = geometry
    read = reader_for(input, transposed, groups)
    totals = aten.convolution_backward(
        read(grad_output), read(input), read(weight), bias_sizes, *geometry, [*wanted[:2], False]
    )
    grad_input, grad_weight = (stored(totals[i], input.dtype, "conv") if wanted[i] else None for i in (0, 1))
    grad_bias = widened(grad_output).sum([0, *range(2, grad_output.dim())]).to(input.dtype) if wanted[2] else None
    return grad_input, grad_weight, grad_bias
