"""Running any function in float64 on the host, whatever dtypes and devices it names inside."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradlint.errors import Unsupported
from gradlint.oracle import kinks, randomness
from gradlint.oracle.run import widen
from gradlint.torch_private import EagerDispatchMode, current_node, op_name

_HOST = torch.device("cpu")
_NARROW = {torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.complex32}
# A softmax row whose scores are all under this has lost them to a finite mask, even in float64.
_ABSORBED = -1e12


@cache
def _limits_of(dtype: torch.dtype) -> dict[float, float]:
    """A function that reads finfo(x.dtype) sees float64's limits here. These are the ones that it really uses."""
    wide, real = sys.float_info, torch.finfo(dtype)
    epsilon = min(real.eps, torch.finfo(torch.float32).eps)  # kernels add their epsilon in float32
    return {wide.epsilon: epsilon, wide.min: real.tiny, wide.max: real.max, -wide.max: real.min}


def in_custom_backward() -> bool:
    return isinstance(current_node(), torch.autograd.function.FunctionCtx)


class Float64(EagerDispatchMode):
    """Gives every op float64 host tensors: casts, factories and captured tensors are promoted too.

    `derivative` turns off the options under which torch's gradient is by design not the derivative.
    """

    def __init__(self, dtype: torch.dtype, tape: list[Tensor] | None, *, derivative: bool = False) -> None:
        super().__init__()
        self.limits = _limits_of(dtype)
        self.tape: Iterator[Tensor] | None = None if tape is None else iter(tape)
        self.derivative = derivative
        # Each tensor from outside, and the one copy that stands for it, so that what is written to it is read back.
        self.captured: dict[int, tuple[Tensor, Tensor]] = {}
        self.absorbed = self.needs_draws = self.reads_strides = False
        self.ops: set[str] = set()
        # What the real run chose its side of each kink by, where this run is to follow it.
        self.sides: Iterator[Tensor] | None = None

    def promote(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.dtype not in _NARROW and (value.is_cpu or value.is_meta):
                return value
            if id(value) not in self.captured:
                self.captured[id(value)] = value, widen(value)
            return self.captured[id(value)][1]
        kind = type(value)
        if kind is float:
            return self.limits.get(value, value)
        if kind is list or kind is tuple:
            return kind(map(self.promote, value))
        if kind is torch.dtype and value in _NARROW:
            return torch.complex128 if value.is_complex else torch.float64
        return _HOST if kind is torch.device and value.type != "meta" else value

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.promote_result(self.compute(op, self.promote(args), self.promote_keywords(kwargs)))

    def promote_keywords(self, kwargs: dict[str, Any] | None) -> dict[str, Any]:
        return {name: self.promote(value) for name, value in kwargs.items()} if kwargs else {}

    def promote_result(self, result: Any) -> Any:
        """Factories, and ops on integers, give the default dtype."""
        return widen(result) if isinstance(result, Tensor) and result.dtype in _NARROW else result

    def compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = op_name(op)
        self.reads_strides |= name.startswith("as_strided") and name != "as_strided_" and current_node() is None
        self.ops.add(name)
        if self.sides is not None and kinks.chooses(name):
            return kinks.steer(op, args, kwargs, self.sides)
        if randomness.draws(op, args, kwargs):
            if self.tape is not None:
                return randomness.replay(op, args, self.tape)
            # This run is void, but it goes on: an exception would leave a checkpoint's hooks installed.
            self.needs_draws = True
            with torch.random.fork_rng(devices=[]):
                return op(*args, **(kwargs | {"generator": None} if "generator" in kwargs else kwargs))
        if name in _SPECIAL:
            return _SPECIAL[name](self, op, randomness.by_name(op, args, kwargs))
        if op is torch.ops.aten.view.dtype and args[1] != args[0].dtype:
            raise Unsupported("it reinterprets the bits of a tensor, which has no float64 equivalent")
        return op(*args, **kwargs)


class NanFinder(Float64):
    """Notes whether the first NaN appears in the backward of a custom Function."""

    custom: bool | None = None

    def compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = super().compute(op, args, kwargs)
        if self.custom is None and "empty" not in op_name(op) and isinstance(result, Tensor) and result.isnan().any():
            self.custom = in_custom_backward()
        return result


def _embedding_backward(mode: Float64, op: Any, given: dict[str, Any]) -> Tensor:
    """Frequency scaling by its definition, since differences cannot vouch for the kernel's."""
    by_frequency, given["scale_grad_by_freq"] = given["scale_grad_by_freq"], False
    if mode.derivative and "offsets" not in given:  # a bag leaves padding out of its forward too
        given["padding_idx"] = -1
    gradient = op(**given)
    if mode.derivative or not by_frequency:
        return gradient
    counts = torch.bincount(given["indices"].flatten(), minlength=given["num_weights"])
    return gradient.to_dense() / counts.clamp(min=1)[:, None]


def _softmax(mode: Float64, op: Any, given: dict[str, Any]) -> Tensor:
    scores = given["self"]
    if mode.derivative and scores.numel():
        top = scores.amax(given["dim"])
        mode.absorbed |= bool(((top < _ABSORBED) & top.isfinite()).any())
    return op(*given.values())


_SPECIAL: dict[str, Callable[[Float64, Any, dict[str, Any]], Tensor]] = {
    "embedding_dense_backward": _embedding_backward,
    "_embedding_bag_backward": _embedding_backward,
    "_softmax": _softmax,
    "_safe_softmax": _softmax,
}
