"""The shortcuts in a matrix product or a convolution that a device's flags and documents declare.

The facts are from torch's note "Numerical accuracy".
"""

from __future__ import annotations

import os

import torch

from gradlint.device.backends import backend_of
from gradlint.device.flags import Tf32Kind, tf32_enabled
from gradlint.device.runtime import ask, capability

TF32_ROUNDOFF, _BFLOAT16_ROUNDOFF = 2.0**-11, 2.0**-8
# A library splits a sum only to keep the device busy, so the splits times the results stay under this.
_PARALLEL_RESULTS = 1 << 22
_MOST_SPLITS, _SHORTEST_SPLIT = 256, 64
# A tensor core adds this many products to its accumulator at once.
_TERMS_PER_INSTRUCTION = 16


def _is_mi200(device: torch.device) -> bool:
    if backend_of(device).name != "rocm" or capability(device) != (9, 0):
        return False
    # gfx900, gfx906 and gfx908 have the same capability.
    return str(getattr(ask(device, "get_device_properties", device), "gcnArchName", "gfx90a")).startswith("gfx90a")


def operand_roundoff(device: torch.device, kind: Tf32Kind, dtype: torch.dtype | None, is_backward: bool) -> float:
    """Returns the unit roundoff to which the device shortens a product's operands of this dtype, or 0 if it does not.

    That is TF32's under its flag, and what a TPU's precision says. For float16 on an MI200 it is bfloat16's, by default
    in a backward pass only.
    """
    if dtype == torch.float32:
        return TF32_ROUNDOFF if tf32_enabled(device, kind) else ask(device, "float32_operand_roundoff") or 0.0
    if dtype != torch.float16 or not _is_mi200(device):
        return 0.0
    variable = "MIOPEN_DEBUG_CONVOLUTION_ATTRIB_FP16_ALT_IMPL" if kind == "conv" else "ROCBLAS_INTERNAL_FP16_ALT_IMPL"
    return 0.0 if os.environ.get(variable, "1" if is_backward else "0") == "0" else _BFLOAT16_ROUNDOFF


def flushes_subnormals(device: torch.device, kind: Tf32Kind, dtype: torch.dtype | None, is_backward: bool) -> bool:
    """Returns whether a product in this dtype takes subnormal operands and results for zeros."""
    return dtype == torch.float16 and _is_mi200(device) and not operand_roundoff(device, kind, dtype, is_backward)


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
