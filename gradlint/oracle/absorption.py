"""Ops whose float32 formula adds a small result to a larger term, and so keeps only the digits of that term.

log(1 + tiny) and 1 + erf(x) are off by a rounding of 1 in any sound kernel. That is all of the result once a model
is confident, or an activation saturates.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradlint.oracle import limits

_NONE, _MEAN = 0, 1


def _sum_of_exponentials(given: dict[str, Any], result: Tensor) -> Tensor:
    """The largest term is 1, and each of the others may lose a rounding of that. A pass is twice that worst case."""
    scores, dim = given["self"], given["dim"]
    count = scores.shape[dim] if isinstance(dim, int) and scores.dim() else scores.numel() // result.numel()
    return result.new_tensor(1 + min(2 * count / limits.PASS, limits.DRIFT_CAP / limits.roundoff(torch.float32)))


def _logits(given: dict[str, Any], result: Tensor) -> Tensor:
    """(1 - y) x + softplus(-x) cancels where x is negative."""
    sizes, reduction = given["self"].clamp(max=0).abs_(), given.get("reduction", _MEAN)
    return sizes if reduction == _NONE else sizes.mean() if reduction == _MEAN else sizes.sum()


TERMS: dict[str, Callable[[dict[str, Any], Tensor], Tensor]] = {
    "_log_softmax": _sum_of_exponentials,
    "logsumexp": _sum_of_exponentials,
    "binary_cross_entropy_with_logits": _logits,
    "gelu": lambda given, _: given["self"].abs(),
    "gelu_backward": lambda given, _: (given["grad_output"] * given["self"].clamp(max=-1)).abs_(),
}


def absorbed(name: str, given: dict[str, Any], result: Any) -> Tensor | None:
    """How much each element of the result may lose: a float32 rounding of that term. None for any other op."""
    if name not in TERMS or result.dtype != torch.float64 or not result.numel():
        return None
    term = TERMS[name](given, result).nan_to_num_(0.0, 0.0)
    return torch.where(result.abs() < term, term * limits.roundoff(torch.float32), 0.0)
