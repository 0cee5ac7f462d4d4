"""Finds out whether a call is closed, which means that it runs native code that no dispatch mode can see into.

Such code may take a pointer for granted. Float64 values would give it nonsense, and host memory would give a GPU an
illegal address, which ends the program. So this run, on the call's own device and dtypes, comes before any other.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradlint.call.call import Call, Run
from gradlint.call.tensors import bit_sum, storage_of, tensors_among
from gradlint.op_rules.conventions import CONVENTIONS, SELECTIONS
from gradlint.op_rules.namespaces import is_foreign
from gradlint.torch_private import (
    EagerDispatchMode,
    by_name,
    eagerly,
    in_backward,
    in_function_forward,
    is_higher_order,
    op_name,
    unobserved,
)

# A checksum covers at most this many elements of a storage, evenly spaced, so that a loop over rows stays cheap.
_MOST_SUMMED = 1 << 16
_HIDDEN_WRITE = "it uses memory that no torch op wrote"


@dataclass(frozen=True)
class Trace:
    # This says why the call is closed, and is empty if it is open.
    closed: str
    # This is what the traced run gave, if it ran to its end.
    run: Run | None = None
    # These inputs may reach an op whose gradient is by convention not the derivative.
    conventional: tuple[str, ...] = ()
    # It runs a collective, which changes its tensors by design and moves no version counter.
    communicates: bool = False
    # The names of the dtypes that it casts to.
    casts: frozenset[str] = frozenset()


class _Checksum(NamedTuple):
    # The width and the number of the storage's elements. Sums over other elements cannot be compared.
    extent: tuple[int, int]
    # The sum of their bits, which stays on the device.
    total: Tensor


def _checksum(tensor: Tensor, storage: torch.UntypedStorage) -> _Checksum | None:
    width = tensor.element_size()
    if width > 8 or tensor.is_conj() or tensor.is_neg():
        return None
    count = storage.nbytes() // width
    step = (count // _MOST_SUMMED) | 1
    sample = tensor.detach().as_strided((count // step,), (step,), 0)
    return _Checksum((width, count), bit_sum(sample))


def _by_storage(tensors: list[Tensor]) -> dict[torch.UntypedStorage, Tensor]:
    return {storage: tensor for tensor in tensors if (storage := storage_of(tensor)) is not None}


class _Tracer(EagerDispatchMode):
    """Keeps a checksum of each storage that an op has touched. One that changes between ops was written natively."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.closed = ""
        self.in_torch_function = self.communicates = False
        self.casts: set[str] = set()
        # The shapes of the embedding tables that have a convention, and whether any other op has one.
        self.tables: set[torch.Size] = set()
        self.has_other_convention = False
        self._checksums: WeakKeyDictionary[Any, _Checksum | None] = WeakKeyDictionary()
        # For each device, whether any checksum has changed. It is read once, since each read waits for the device.
        self._changed: dict[torch.device, Tensor] = {}

    def _verify(self, tensors: list[Tensor]) -> None:
        for storage, tensor in _by_storage(tensors).items():
            before = self._checksums.get(storage)
            if before and (now := _checksum(tensor, storage)) and now.extent == before.extent:
                self._changed[tensor.device] = (now.total != before.total) | self._changed.get(tensor.device, False)

    def finish(self, results: list[Tensor]) -> None:
        self._verify(results)
        # Memory that native code allocated cannot be resized. A tensor that the function captured can.
        is_alien = any(not (storage.resizable() or storage in self._checksums) for storage in _by_storage(results))
        if is_alien or any(self._changed.values()):
            self.closed = self.closed or _HIDDEN_WRITE

    def _note_convention(self, name: str, given: dict[str, Any]) -> None:
        if "embedding" not in name:
            self.has_other_convention |= name in CONVENTIONS and name not in SELECTIONS
        elif given.get("padding_idx", -1) >= 0 or given.get("scale_grad_by_freq") or "max_norm" in given:
            self.tables.add(next(iter(given.values())).shape)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.communicates |= "c10d" in op.namespace
        if op is torch.ops.aten._to_copy.default:
            self.casts.add(str((kwargs or {}).get("dtype")).removeprefix("torch."))
        if is_foreign(op) or is_higher_order(op):
            self.closed = self.closed or f"it calls the op {op.name()}, which hides its kernel"
        elif not (in_function_forward() or in_backward()):
            self._note_convention(op_name(op), by_name(op, args, kwargs or {}))
        if self.closed:
            return op(*args, **(kwargs or {}))
        given = tensors_among((args, kwargs))
        # A view reads no values, and the next op that does will compare them.
        if op.is_view and all(map(self.knows, given)):
            return op(*args, **(kwargs or {}))
        with unobserved():
            self._verify(given)
        result = op(*args, **(kwargs or {}))
        # Some ops write to arguments without saying so, as batch norm does to its running statistics.
        self.record([*given, *tensors_among(result)])
        return result

    def knows(self, tensor: Tensor) -> bool:
        return (storage := storage_of(tensor)) is None or storage in self._checksums

    def record(self, tensors: list[Tensor]) -> None:
        with unobserved():
            for storage, tensor in _by_storage(tensors).items():
                if storage in self._checksums or not self.in_torch_function:
                    self._checksums[storage] = _checksum(tensor, storage)

    @contextmanager
    def watching_pointers(self) -> Iterator[None]:
        """Patches the methods that hand out a tensor's memory. A function mode would miss the backward pass."""
        thread = threading.get_ident()

        def watched(name: str, anywhere: bool) -> Any:
            original = getattr(Tensor, name)

            def method(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
                package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
                is_ours = threading.get_ident() == thread or in_backward()
                counts = anywhere or in_function_forward() or in_backward()
                if is_ours and counts and package not in ("torch", "gradlint"):
                    self.closed = self.closed or f"it takes a tensor's memory with {name}()"
                return original(tensor, *args, **kwargs)

            return method

        with ExitStack() as stack:
            # Outside a custom Function, an array is no part of any gradient.
            for name, anywhere in (("data_ptr", True), ("__dlpack__", True), ("numpy", False), ("__array__", False)):
                stack.enter_context(patch.object(Tensor, name, watched(name, anywhere)))
            yield


class _TorchFunctions(TorchFunctionMode):
    """torch's own functions write natively too, so what one allocates is tracked only once it has returned."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.tracer.closed or fn in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            return fn(*args, **(kwargs or {}))
        self.tracer.in_torch_function = True
        try:
            result = fn(*args, **(kwargs or {}))
        finally:
            self.tracer.in_torch_function = False
        if new := [tensor for tensor in tensors_among(result) if not self.tracer.knows(tensor)]:
            self.tracer.record(new)
        return result


def trace(call: Call) -> Trace:
    """Runs the call once more as it was given, eagerly, and watches for native code in its forward and backward."""
    tracer = _Tracer()
    try:
        with eagerly(), tracer.watching_pointers(), _TorchFunctions(tracer), tracer:
            run = replace(call, compile=False, earlier=None).run()
    except Exception:
        if call.guards_allocations:  # a guarded tensor cannot be resized
            return trace(replace(call, guards_allocations=False))
        return Trace(tracer.closed or "its ops cannot be traced", communicates=tracer.communicates)
    tracer.finish([*run.outputs.values(), *run.gradients.values()])
    conventional = [name for name, t in call.inputs.items() if tracer.has_other_convention or t.shape in tracer.tables]
    return Trace(tracer.closed, run, tuple(conventional), tracer.communicates, frozenset(tracer.casts))
