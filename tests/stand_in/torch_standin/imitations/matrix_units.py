"""How the matrix units of an H100 and an MI250 read their operands. Both then multiply and add in float32.

The source is docs/source/notes/numerical_accuracy.rst, at the root of PyTorch's repository.
"""

import os

import torch

from torch_standin.imitations.registry import HALVES, widened
from torch_standin.profiles import chosen

TF32_DROPPED_BITS = 13
BFLOAT16_DROPPED_BITS = 16
# Each of these sets the MI250's alternate float16 implementation on or off, in both directions.
ALTERNATE_VARIABLES = {
    "matmul": "ROCBLAS_INTERNAL_FP16_ALT_IMPL",
    "conv": "MIOPEN_DEBUG_CONVOLUTION_ATTRIB_FP16_ALT_IMPL",
    "rnn": "ROCBLAS_INTERNAL_FP16_ALT_IMPL",
}


def truncated(values, dropped_bits):
    return (values.view(torch.int32) & -(1 << dropped_bits)).view(torch.float32)


def rounded_to_tf32(values):
    """Rounds to the nearest value with 10 bits of mantissa. The note says "NVIDIA's TF32 rounds to nearest"."""
    nudged = (values.view(torch.int32) + (1 << TF32_DROPPED_BITS - 1)).view(torch.float32)
    return torch.where(values.isnan(), values, truncated(nudged, TF32_DROPPED_BITS))


def uses_tf32(kind):
    if chosen.backend != "cuda" or os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False
    switches = torch.backends.cuda.matmul if kind == "matmul" else getattr(torch.backends.cudnn, kind)
    return switches.fp32_precision == "tf32"


def uses_alternate_float16(kind, may_be_backward=True):
    """By default, the MI250 takes it inside any backward pass (ROCmBackwardPassGuard, in cuda/CUDABlas.cpp)."""
    in_backward = may_be_backward and torch._C._current_graph_task_id() != -1
    return os.environ.get(ALTERNATE_VARIABLES[kind], "1" if in_backward else "0") != "0"


def flushed(values):
    return values.masked_fill(values.abs() < torch.finfo(values.dtype).tiny, 0)


def operand(tensor, kind, may_be_backward=True):
    """Returns the values that the unit reads for a "matmul", a "conv" or an "rnn", in the dtype that it sums in."""
    if tensor.dtype == torch.float32 and uses_tf32(kind):
        return rounded_to_tf32(tensor)
    if chosen.backend != "rocm" or tensor.dtype not in HALVES:
        return widened(tensor)
    if tensor.dtype == torch.bfloat16 or not uses_alternate_float16(kind, may_be_backward):
        return flushed(tensor).float()
    # rocBLAS truncates, as the host reference in its testing_gemm_ex.hpp shows. MIOpen does not say how it converts.
    return tensor.bfloat16().float() if kind == "conv" else truncated(tensor.float(), BFLOAT16_DROPPED_BITS)


def stored(total, dtype, kind):
    """Rounds a sum to the dtype of the result. An MI250 flushes subnormal results as it does operands."""
    result = total.to(dtype)
    if chosen.backend != "rocm" or dtype not in HALVES or (dtype == torch.float16 and uses_alternate_float16(kind)):
        return result
    return flushed(result)
