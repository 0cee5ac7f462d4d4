"""The shortcuts in a matrix product or a convolution that a device's flags and documents declare.

The facts are from torch's note "Numerical accuracy". TF32 is in `flags`.
"""

from __future__ import annotations

import os

import torch

from gradlint.device.backends import backend_of
from gradlint.device.flags import Tf32Kind
from gradlint.device.runtime import capability

# A library splits a sum only to keep the device busy, so the splits times the results stay under this.
_PARALLEL_RESULTS = 1 << 22
_MOST_SPLITS, _SHORTEST_SPLIT = 256, 64
# A tensor core adds this many products to its accumulator at once.
_TERMS_PER_INSTRUCTION = 16


def _is_mi200(device: torch.device) -> bool:
    return backend_of(device).name == "rocm" and capability(device) == (9, 0)


def multiplies_in_bfloat16(device: torch.device, kind: Tf32Kind, dtype: torch.dtype | None, is_backward: bool) -> bool:
    """Returns whether operands of this dtype are cast to bfloat16, as an MI200 does to float16 in a backward pass."""
    if dtype != torch.float16 or not _is_mi200(device):
        return False
    variable = "ROCBLAS_INTERNAL_FP16_ALT_IMPL" if kind == "matmul" else "MIOPEN_DEBUG_CONVOLUTION_ATTRIB_FP16_ALT_IMPL"
    return os.environ.get(variable, "1" if is_backward else "0") != "0"


def flushes_subnormals(device: torch.device, dtype: torch.dtype | None) -> bool:
    """Returns whether a product in this dtype takes subnormal operands and results for zeros."""
    return dtype == torch.float16 and _is_mi200(device)


def rounded_partial_sums(device: torch.device, dtype: torch.dtype | None, terms: int, results: int) -> int:
    """Returns how many partial sums of each result a matrix product may round to `dtype`, under cuBLAS's flags."""
    if backend_of(device).name != "cuda":
        return 0
    flags = torch.backends.cuda.matmul
    if dtype == torch.float16 and getattr(flags, "allow_fp16_accumulation", False):
        return terms // _TERMS_PER_INSTRUCTION
    may_split = {
        torch.float16: flags.allow_fp16_reduced_precision_reduction,
        torch.bfloat16: flags.allow_bf16_reduced_precision_reduction,
    }
    splits = min(terms // _SHORTEST_SPLIT, _PARALLEL_RESULTS // max(results, 1), _MOST_SPLITS)
    return splits if dtype in may_split and may_split[dtype] and splits > 1 else 0
