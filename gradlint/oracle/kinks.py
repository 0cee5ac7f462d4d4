"""Lets the float64 runs take the real run's side of each kink that lies within roundoff.

Among millions of activations, one or two are a float32 rounding from the kink of a ReLU or from a tie. Either side
gives a sound gradient, and the two differ by enough to look like a fault, or to hide one.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradlint.oracle import limits
from gradlint.oracle.pieces import dot
from gradlint.oracle.run import Run, overlaps, widen
from gradlint.torch_private import EagerDispatchMode, eagerly, op_name

_KINKED = re.compile(
    r"(_prelu_kernel|(leaky_)?relu|threshold|hard(tanh|swish|sigmoid)|elu|abs|clamp(_min|_max)?|a?(max|min)(imum)?"
    r"|topk|sort|(adaptive_)?max_pool\dd(_with_indices)?)_?"
)
_NEAR = limits.PASS * limits.ACCUMULATION


@cache
def has_kink(name: str) -> bool:
    return bool(_KINKED.fullmatch(name))


def _operands(args: tuple[Any, ...]) -> list[Tensor]:
    return [t for t in args if isinstance(t, Tensor) and t.layout == torch.strided and t.is_floating_point()]


class _Recorder(EagerDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operands: list[Tensor] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_kink(op_name(op)):
            self.operands += [tensor.detach().to("cpu", copy=True) for tensor in _operands(args)]
        return op(*args, **(kwargs or {}))


def _norm(tensors: Iterator[Tensor]) -> float:
    return math.sqrt(sum(dot(tensor, tensor) for tensor in tensors))


def record(repeat: Callable[[], Run], original: Run) -> list[Tensor]:
    """What each op with a kink was given, in order. Nothing where an eager run takes other sides than `original`."""
    with eagerly(), _Recorder() as recorder:
        again = repeat().gradients
    gap = _norm((again[name] - gradient).cpu() for name, gradient in original.gradients.items())
    return recorder.operands if gap <= _NEAR * _norm(map(widen, again.values())) else []


def steer(args: tuple[Any, ...], recorded: Iterator[Tensor]) -> None:
    """Moves each float64 operand onto the real run's value, wherever roundoff is all that parts them."""
    for own, real in zip(_operands(args), recorded, strict=False):
        if own.shape == real.shape and own.dtype != real.dtype and own.numel() and not overlaps(own):
            sizes = own.nan_to_num(0.0, 0.0, 0.0).abs_()
            reach = sizes.clamp_(min=float(sizes.mean())).mul_(_NEAR)
            own.copy_(torch.where((real - own).abs_() <= reach, real, own))
