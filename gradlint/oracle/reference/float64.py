"""Runs any function in float64, on the host or its own device, whatever dtypes and devices it names inside."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from gradlint.call.call import Call
from gradlint.call.replay import MOST_NODES
from gradlint.call.tensors import widen
from gradlint.device.arithmetic import operand_roundoff
from gradlint.device.flags import Tf32Kind, autocast_dtype
from gradlint.errors import Unsupported
from gradlint.op_rules import random_ops
from gradlint.op_rules.arithmetic import ALLOCATORS, ATTENTION_SOFTMAX, PRODUCTS, READ_STRIDES, RECURRENT
from gradlint.op_rules.branches import BRANCHES, CHOOSE_UNOBSERVED
from gradlint.op_rules.formulas import WITHOUT_FLOAT64
from gradlint.oracle import constants
from gradlint.oracle.reference.recording import (
    Recording,
    declared_cast,
    declares_precision,
    place_reading_dtype,
    transparent,
)
from gradlint.torch_private import (
    EagerDispatchMode,
    by_name,
    current_node,
    eagerly,
    in_backward,
    in_function_forward,
    op_name,
    run_in_mode,
    unobserved,
    without_cudnn,
    written_arguments,
)

_HOST = torch.device("cpu")
_NARROW = {torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.complex32}
_LIMITS = {getattr(torch.finfo(torch.float64), name): name for name in ("eps", "tiny", "max", "min")}


def _run(op: Any, args: Any, kwargs: Any) -> Any:
    formula = WITHOUT_FLOAT64.get(op_name(op))
    return formula(by_name(op, args, kwargs)) if formula else run_in_mode(op, args, kwargs)


class WithFormulas(EagerDispatchMode):
    """Runs a formula in place of each op that has no float64 kernel, for tensors that are float64 already."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _run(op, args, kwargs or {})


class Float64(EagerDispatchMode):
    """One run in which every op gets float64 tensors: casts, factories and captured tensors are promoted too.

    `dtype` is the call's coarsest. With `near`, the run takes each recorded choice within that share of its own.
    """

    # What `torch.empty` and its kin return.
    unwritten = 0.0
    # It rounds each op's result, and so must see every op.
    rounds = False

    def __init__(self, call: Call, dtype: torch.dtype, recording: Recording | None, near: float = 0.0) -> None:
        super().__init__()
        self.call, self.dtype, self.recording, self.near = call, dtype, recording, near
        self._draws = iter(recording.draws or ()) if recording else None
        self._choices = {name: iter(each) for name, each in recording.choices.items()} if recording and near else {}
        self._dtypes_read = {at: iter(each) for at, each in recording.dtypes_read.items()} if recording and near else {}
        # Each tensor from outside, and the one copy that stands for it, so that what is written to it is read back.
        self._captured: dict[int, tuple[Tensor, Tensor]] = {}
        self._op_count = 0
        # A formula's products stand for those of the real function, which may be narrower than its inputs.
        declared = recording.declared_dtypes if call.formula and recording else ()
        self._autocast_throughout = constants.coarsest(declared) if declared else None
        self.autocast: torch.dtype | None = None
        self._latest_autocast: torch.dtype | None = None
        self.in_rnn = self.has_returned = False

        # What the run met.
        self.ops: set[str] = set()
        self.declared_unit, self._coarsest = 0.0, dtype
        self.needs_recording = self.reads_strides = self.reads_dtype = self.allocates = False

    @contextmanager
    def active(self) -> Iterator[None]:
        """Enters this mode, with eager code, and torch's plain formulas in place of fused attention and cuDNN."""
        if self.call.generators:
            self.call.generators.restore()
        try:
            mode = nullcontext() if self.call.follows_input_dtype and type(self) is Float64 else self
            opened = transparent(self._finfo_dtype, self.note_autocast)
            with sdpa_kernel(SDPBackend.MATH), without_cudnn(), eagerly(), opened, _FunctionWatcher(self), mode:
                yield
        finally:
            torch.clear_autocast_cache()  # it would keep the float64 copy of a captured weight for the real run

    def note_autocast(self) -> None:
        """Reads the autocast state. The backward of a narrowed product is narrow too, so the last state lasts."""
        now = autocast_dtype(self.call.device.type) or autocast_dtype("cpu") or self._autocast_throughout
        self._latest_autocast = now or self._latest_autocast
        self.autocast = self._latest_autocast if self.has_returned else now

    def _limit(self, value: float) -> float:
        """Takes a number that equals one of float64's limits, and returns what the real run had in its place.

        It stays as it is if the real run used it too. If not, it came from a tensor's dtype by some other way than
        `torch.finfo`, as the default `eps` of `rms_norm` does, which is float32's in any narrower dtype.
        """
        if self.recording is None:
            self.needs_recording = True
            return value
        name, used = _LIMITS[value], self.recording.numbers
        own, single = (getattr(torch.finfo(dtype), name) for dtype in (self.dtype, torch.float32))
        return value if value in used else own if own in used or name != "eps" else min(own, single)

    def _finfo_dtype(self, place: Hashable, asked: torch.dtype) -> torch.dtype:
        """Returns the dtype that the real run gave to this call of `torch.finfo`, where this run has float64."""
        if asked != torch.float64:
            return asked
        if self.recording is None:
            self.needs_recording = True
            return self.dtype
        real = self.recording.finfo_dtypes
        return real.get(place) or next(iter(real.values()), self.dtype)

    def dtype_read_at(self, place: Hashable, own: torch.dtype) -> torch.dtype:
        """Returns what the real run read at this place, so that both runs take the same branch on it."""
        self.reads_dtype = True
        return next(self._dtypes_read[place], own) if place in self._dtypes_read else own

    def in_custom_function(self) -> bool:
        if not in_backward():
            return in_function_forward()
        return self._op_count < MOST_NODES and isinstance(current_node(), torch.autograd.function.FunctionCtx)

    def kind_of_product(self, name: str) -> Tf32Kind:
        return "rnn" if self.in_rnn else PRODUCTS[name]

    def device_unit(self, name: str, dtype: torch.dtype | None) -> float:
        """Returns the unit roundoff to which the device shortens a product's operands of this dtype, or else 0."""
        # A formula may write as a matrix product what the real function runs as a convolution.
        recorded = self.recording.operand_roundoff if self.call.formula and self.recording else 0.0
        own = operand_roundoff(self.call.device, self.kind_of_product(name), self.autocast or dtype, in_backward())
        return max(own, recorded)

    def operand_unit(self, name: str, dtype: torch.dtype | None) -> float:
        """Returns the unit roundoff to which autocast or the device shortens operands of this dtype, or else 0."""
        if name not in PRODUCTS:
            return 0.0
        return max(self.device_unit(name, dtype), constants.roundoff(self.autocast) if self.autocast else 0.0)

    def widen_outsider(self, tensor: Tensor) -> Tensor:
        """Returns the float64 copy of a tensor that the function captured, or that a factory made."""
        return widen(tensor if self.call.reference_on_device else tensor.cpu())

    def promote(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.dtype not in _NARROW and (value.is_cpu or value.is_meta or self.call.reference_on_device):
                return value
            if self.call.only_reads_captured:
                return self.widen_outsider(value)
            if id(value) not in self._captured:
                self._captured[id(value)] = value, self.widen_outsider(value)
            return self._captured[id(value)][1]
        kind = type(value)
        if kind is float:
            return self._limit(value) if value in _LIMITS else value
        if kind is list or kind is tuple:
            return kind(map(self.promote, value))
        if kind is dict:
            return {name: self.promote(part) for name, part in value.items()}
        if kind is torch.dtype and value in _NARROW:
            return torch.complex128 if value.is_complex else torch.float64
        if kind is torch.dtype and self.call.precision and value.is_floating_point:  # a cast to 8 bits
            return torch.float64
        is_elsewhere = kind is torch.device and value.type != "meta" and not self.call.reference_on_device
        return _HOST if is_elsewhere else value

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op_name(op), kwargs or {}
        self.ops.add(name)
        self._op_count += not self.has_returned
        if cast := declared_cast(op, args, kwargs):
            self._coarsest = constants.coarsest([self._coarsest, cast])
        unit = constants.roundoff(cast) if cast else self.operand_unit(name, self._coarsest)
        self.declared_unit = max(self.declared_unit, unit)
        return self.dispatch(op, args, kwargs)

    def dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Runs an op on the arguments that the function gave it."""
        return self.compute(op, self.promote(args), self.promote(kwargs))

    def compute(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Runs an op on float64 arguments. Factories and ops on integers give the default dtype, which it widens."""
        result = self._result(op, args, kwargs)
        return self.widen_outsider(result) if isinstance(result, Tensor) and result.dtype in _NARROW else result

    def _result(self, op: Any, args: Any, kwargs: Any) -> Any:
        name = op_name(op)
        self.reads_strides |= name in READ_STRIDES and not in_backward()
        if name in self._choices and not written_arguments(op) and (real := next(self._choices[name], None)):
            with suppress(RuntimeError, ValueError, IndexError):  # the real run took another path to this op
                return BRANCHES[name].follow(op, by_name(op, args, kwargs), real, self._is_near)
        if random_ops.may_draw(op) and random_ops.draws(op, given := by_name(op, args, kwargs)):
            if self._draws is not None:
                return random_ops.replayed(op, given, next(self._draws, None))
            # This run is void, but it goes on: an exception would leave a checkpoint's hooks installed.
            self.needs_recording = True
            if "generator" in kwargs:  # the user's own generator must keep its state
                kwargs = kwargs | {"generator": None}
        if name == ATTENTION_SOFTMAX and self.autocast:
            args = (args[0].masked_fill(args[0].to(self.autocast) == -torch.inf, -torch.inf), *args[1:])
        if op is torch.ops.aten.view.dtype and args[1] != args[0].dtype:
            raise Unsupported("it reinterprets the bits of a tensor, which has no float64 equivalent")
        result = _run(op, args, kwargs)
        if name in ALLOCATORS and result.is_floating_point() and result.layout == torch.strided:
            self.allocates |= self.in_custom_function()
            result.fill_(self.unwritten)
        return result

    def _is_near(self, own: Tensor, other: Tensor) -> Tensor:
        if own.shape != other.shape:
            raise ValueError("the shapes differ")
        sizes = own.abs()
        typical = float(sizes.where((own > constants.MASK) & own.isfinite(), 0.0).mean())
        return (other - own).abs() <= sizes.clamp(min=typical) * self.near


class _FunctionWatcher(TorchFunctionMode):
    """Tells a Float64 run what only the public torch function shows. A dispatch mode always finds autocast off."""

    def __init__(self, run: Float64) -> None:
        super().__init__()
        self.run = run

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if declares_precision():
            self.run.note_autocast()
        name, kwargs = getattr(fn, "__name__", ""), kwargs or {}
        self.run.in_rnn |= name in RECURRENT
        if name in CHOOSE_UNOBSERVED and not self.run.rounds:
            with unobserved():
                return fn(*self.run.promote(args), **self.run.promote(kwargs))
        result = fn(*args, **kwargs)
        place = place_reading_dtype(fn)
        return self.run.dtype_read_at(place, result) if place else result


class NanInUnwritten(Float64):
    """A run in which memory that a function allocates holds NaN until it is written."""

    unwritten = torch.nan


class NanFinder(Float64):
    """A run that notes whether the first NaN appears in the backward of a custom Function."""

    in_custom_backward: bool | None = None

    def dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = super().dispatch(op, args, kwargs)
        if self.in_custom_backward is None and isinstance(result, Tensor) and result.isnan().any():
            self.in_custom_backward = in_backward() and self.in_custom_function()
        return result
