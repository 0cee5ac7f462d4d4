"""Repeats the real run, to learn what a float64 run cannot work out alone."""

from __future__ import annotations

import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from gradlint.call.call import Call, Run
from gradlint.call.tensors import widen
from gradlint.device.arithmetic import operand_roundoff
from gradlint.device.flags import autocast_dtype
from gradlint.op_rules import random_ops
from gradlint.op_rules.arithmetic import PRODUCTS
from gradlint.op_rules.branches import BRANCHES
from gradlint.oracle import constants
from gradlint.oracle.chunks import joint_norm
from gradlint.torch_private import (
    EagerDispatchMode,
    by_name,
    eagerly,
    in_backward,
    in_function_forward,
    op_name,
    run_in_mode,
    written_arguments,
)

# Two runs on the same draws differ by roundoff at most, which is far less than this.
_SAME_DRAWS = 0.02
# This code is no part of the user's forward. A fixed kernel that was told another dtype would misread its memory.
_SEE_TRUE_DTYPES = ("gradlint.call.", "gradlint.oracle.", "gradlint.native.", "gradlint.fixes.", "gradlint.ops")


@dataclass
class Recording:
    # What each random op drew, in order. None if the draws did not come out as they did in the observed run.
    draws: list[Tensor] | None = field(default_factory=list)
    # For each name in BRANCHES, what each call of that op chose.
    choices: dict[str, list[list[Tensor]]] = field(default_factory=lambda: defaultdict(list))
    # The dtype that each place in the code gave to `torch.finfo`.
    finfo_dtypes: dict[Hashable, torch.dtype] = field(default_factory=dict)
    # What each place in the user's forward read from `Tensor.dtype`, in order.
    dtypes_read: dict[Hashable, list[torch.dtype]] = field(default_factory=lambda: defaultdict(list))
    # The Python floats that its ops were given.
    numbers: set[float] = field(default_factory=set)
    # The half-precision dtypes that the forward declared, by autocast or by a cast outside any custom Function.
    declared_dtypes: set[torch.dtype] = field(default_factory=set)
    # The coarsest unit roundoff to which the device may have shortened the operands of one of its products. It
    # holds for a formula's forward too, since a checkpoint repeats its forward inside the backward pass.
    operand_roundoff: float = 0.0

    @property
    def declared_unit(self) -> float:
        """The coarsest unit roundoff that the forward or the device declared, or 0 if neither declared any.

        A device may truncate its operands, which has twice the unit roundoff of rounding them.
        """
        return max([2 * self.operand_roundoff, *map(constants.roundoff, self.declared_dtypes)])


def declares_precision() -> bool:
    """Returns whether a cast or an autocast region that begins now is the user's, and not the code under test's."""
    return not (in_function_forward() or in_backward())


def declared_cast(op: Any, args: Any, kwargs: Any) -> torch.dtype | None:
    """Returns the half-precision dtype to which the user's forward casts a tensor that requires a gradient."""
    dtype = torch.float16 if kwargs.get("dtype") is torch.complex32 else kwargs.get("dtype")
    casts = op is torch.ops.aten._to_copy.default and dtype in constants.HALF
    return dtype if casts and args[0].requires_grad and declares_precision() else None


def place_reading_dtype(fn: Any) -> Hashable | None:
    """Returns the place of the call, if a function mode was called because the user's forward reads `Tensor.dtype`."""
    if getattr(fn, "__self__", None) is not Tensor.dtype or not declares_precision():
        return None
    caller = sys._getframe(2)
    is_ours = caller.f_globals.get("__name__", "").startswith(_SEE_TRUE_DTYPES)
    return None if is_ours else (caller.f_code, caller.f_lasti)


@lru_cache(maxsize=1)
def _imported_with_finfo(module_count: int) -> list[ModuleType]:
    """Searches again only when `module_count` changes. Reading a lazy module in the usual way would load it."""
    modules = [module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType)]
    return [module for module in modules if "finfo" in object.__getattribute__(module, "__dict__")]


def _holders_of_finfo() -> set[ModuleType]:
    """Returns torch, and each module that has run `from torch import finfo`. A notebook may do that at any time."""
    candidates = [*_imported_with_finfo(len(sys.modules)), sys.modules["__main__"]]
    return {module for module in candidates if vars(module).get("finfo") is torch.finfo}


@contextmanager
def transparent(
    choose_finfo: Callable[[Hashable, torch.dtype], torch.dtype], note_autocast: Callable[[], None]
) -> Iterator[None]:
    """Opens up, on this thread, the three things that a dispatch mode cannot see.

    A reentrant checkpoint runs its block as plain code, and not as one custom Function. `torch.finfo` describes the
    dtype that `choose_finfo` returns for the place of the call and the dtype that was asked for. `note_autocast` is
    called now, and whenever the user's forward enters an autocast region.
    """
    thread = threading.get_ident()
    real_finfo, real_checkpoint, real_enter = torch.finfo, CheckpointFunction.apply, torch.autocast.__enter__

    def finfo(type: torch.dtype | None = None) -> Any:
        caller, dtype = sys._getframe(1), type or torch.get_default_dtype()
        is_ours = caller.f_globals.get("__name__", "").startswith("gradlint.oracle.")
        if is_ours or threading.get_ident() != thread:
            return real_finfo(dtype)
        return real_finfo(choose_finfo((caller.f_code, caller.f_lasti), dtype))

    def checkpoint(block: Any, preserve_rng_state: bool, *args: Any) -> Any:
        return block(*args) if threading.get_ident() == thread else real_checkpoint(block, preserve_rng_state, *args)

    def enter_autocast(region: Any) -> Any:
        entered = real_enter(region)
        if threading.get_ident() == thread and declares_precision():
            note_autocast()
        return entered

    note_autocast()
    with ExitStack() as patches:
        for module in _holders_of_finfo():
            patches.enter_context(patch.object(module, "finfo", finfo))
        patches.enter_context(patch.object(CheckpointFunction, "apply", checkpoint))
        patches.enter_context(patch.object(torch.autocast, "__enter__", enter_autocast))
        yield


class _Recorder(EagerDispatchMode):
    def __init__(self, recording: Recording, call: Call) -> None:
        super().__init__()
        self.recording, self.call, self.draws = recording, call, list[Tensor]()

    def _kept(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(tensor.device if self.call.reference_on_device else "cpu", copy=True)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, recording = op_name(op), kwargs or {}, self.recording
        result = run_in_mode(op, args, kwargs)
        recording.numbers.update(value for value in (*args, *kwargs.values()) if type(value) is float)
        if random_ops.may_draw(op) and random_ops.draws(op, given := by_name(op, args, kwargs)):
            if isinstance(drawn := random_ops.drawn(op, given, result), Tensor):
                self.draws.append(self._kept(drawn))
        elif name in BRANCHES and not written_arguments(op):
            choice = BRANCHES[name].choice(by_name(op, args, kwargs), result)
            recording.choices[name].append([self._kept(tensor) for tensor in choice])
        elif name in PRODUCTS:
            roundoff = operand_roundoff(self.call.device, PRODUCTS[name], args[0].dtype, in_backward())
            recording.operand_roundoff = max(recording.operand_roundoff, roundoff)
        elif dtype := declared_cast(op, args, kwargs):
            recording.declared_dtypes.add(dtype)
        return result


class _DtypeRecorder(TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = fn(*args, **(kwargs or {}))
        if place := place_reading_dtype(fn):
            self.recording.dtypes_read[place].append(result)
        return result


def _is_same_draw(call: Call, first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    first, second = (tensor.to(second.device if call.reference_on_device else "cpu") for tensor in (first, second))
    return joint_norm([widen(first) - widen(second)]) <= _SAME_DRAWS * joint_norm([first])


def record(call: Call, observed: Run) -> Recording:
    """Runs the call again on its device, eagerly and from the same generator states."""
    recording = Recording()
    alone = replace(call, compile=False, earlier=None)

    def note_finfo(place: Hashable, dtype: torch.dtype) -> torch.dtype:
        recording.finfo_dtypes[place] = dtype
        return dtype

    def note_autocast() -> None:
        if dtype := autocast_dtype(call.device.type):
            recording.declared_dtypes.add(dtype)

    recorder = _Recorder(recording, call)
    with eagerly(), transparent(note_finfo, note_autocast), _DtypeRecorder(recording), recorder:
        again = alone.run()
    same_draws = all(_is_same_draw(call, output, again.outputs[name]) for name, output in observed.outputs.items())
    recording.draws = recorder.draws if same_draws else None
    return recording
