"""Lets the float64 runs take the real run's side of each kink that lies within roundoff.

Among millions of activations, one or two are a float32 rounding from the kink of a ReLU or from a tie. Either side
gives a sound gradient, and the two differ by enough to look like a fault, or to hide one. Only the choice of a side is
taken from the real run, so no error of its values reaches the reference.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradlint.oracle import limits
from gradlint.oracle.pieces import joint_norm
from gradlint.oracle.run import Run
from gradlint.torch_private import EagerDispatchMode, eagerly, op_name, written_arguments

# These choose for each element, and the backward of abs, clamp, maximum and amax is made of them.
_COMPARES = {"ge", "gt", "le", "lt", "eq", "ne", "sgn", "sign"}
# These return values and their indices.
_SELECTS = re.compile(r"max|min|topk|sort|max_pool\dd_with_indices|adaptive_max_pool\dd")
# These take a gradient, and then the tensor that says which piece of the function applies.
_PIECEWISE = re.compile(r"(threshold|leaky_relu|hardtanh|hardsigmoid|hardswish|elu|_prelu_kernel)_backward")
_NEAR = limits.PASS * limits.ACCUMULATION
# Values from here down are taken for masks, which say nothing of the size of the rest.
_MASK = -1e4


@cache
def chooses(name: str) -> bool:
    return name in _COMPARES or bool(_SELECTS.fullmatch(name) or _PIECEWISE.fullmatch(name))


def _places(op: Any, args: tuple[Any, ...]) -> list[int]:
    """Of the arguments that an op chooses by."""
    name = op_name(op)
    if not chooses(name) or written_arguments(op):
        return []
    places = [1] if name.endswith("_backward") else range(len(args))
    dense = (at for at in places if isinstance(args[at], Tensor) and args[at].layout == torch.strided)
    return [at for at in dense if args[at].is_floating_point()]


class _Recorder(EagerDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operands: list[Tensor] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operands += [args[at].detach().to("cpu", copy=True) for at in _places(op, args)]
        return op(*args, **(kwargs or {}))


def record(repeat: Callable[[], Run], original: Run) -> list[Tensor]:
    """What each op chose by, in order. Nothing where an eager run takes other sides than `original`."""
    with eagerly(), _Recorder() as recorder:
        again = repeat().gradients
    gap = joint_norm(again[name] - gradient for name, gradient in original.gradients.items())
    return recorder.operands if gap <= _NEAR * joint_norm(again.values()) else []


def _near(own: Tensor, real: Tensor) -> Tensor:
    sizes = own.abs()
    typical = float(sizes.where((own > _MASK) & own.isfinite(), 0.0).mean())
    return (real - own).abs() <= sizes.clamp(min=typical) * _NEAR


def steer(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], recorded: Iterator[Tensor]) -> Any:
    """`op` on float64 arguments, choosing as the real run did wherever roundoff is all that parts the two."""
    name, moved, all_near = op_name(op), list(args), None
    for at, real in zip(_places(op, args), recorded, strict=False):
        if real.shape == args[at].shape:
            near = _near(args[at], real)
            moved[at], all_near = torch.where(near, real, args[at]), near if all_near is None else all_near & near
    steered = op(*moved, **kwargs)
    if all_near is None or name.endswith("_backward"):
        return steered
    plain = op(*args, **kwargs)
    if name in _COMPARES:
        return torch.where(all_near, steered, plain)
    return (plain[0], steered[1]) if isinstance(plain, tuple) else plain
