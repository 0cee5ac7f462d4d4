"""The dtypes that the kernels are built for."""

import torch

# Each dtype has a C++ storage type and a C++ type for sums. The host library numbers the dtypes in this order.
FORMATS = {
    torch.float64: ("double", "double"),
    torch.float32: ("float", "float"),
    torch.float16: ("Half", "float"),
    torch.bfloat16: ("BFloat16", "float"),
}
_ACCUMULATORS = {dtype: torch.float64 if wide == "double" else torch.float32 for dtype, (_, wide) in FORMATS.items()}


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which values of this dtype are summed. Raises if the kernels do not take it."""
    if dtype not in _ACCUMULATORS:
        raise RuntimeError(f"the fixed kernels take float64, float32, float16 or bfloat16, not {dtype}")
    return _ACCUMULATORS[dtype]
