"""The dtypes that the kernels are built for."""

import torch

# Storage type and accumulator type, as C++ names them. The host library counts them in this order.
FORMATS = {
    torch.float64: ("double", "double"),
    torch.float32: ("float", "float"),
    torch.float16: ("Half", "float"),
    torch.bfloat16: ("BFloat16", "float"),
}


def accumulator(dtype: torch.dtype) -> torch.dtype:
    if dtype not in FORMATS:
        raise RuntimeError(f"the fixed kernels take float64, float32, float16 or bfloat16, not {dtype}")
    return torch.float64 if dtype == torch.float64 else torch.float32
