"""Records calls of public torch functions.

A function mode sees public calls and leaves torch's choice of kernels alone, which a dispatch mode does not.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradlint.audit.capture.invocation import Invocation, describe_function
from gradlint.audit.optimizer.trace import StepTrace
from gradlint.audit.step.dual_call import is_dual_call, list_nested, mark_views
from gradlint.audit.step.recorder import Recorder
from gradlint.call.tensors import tensors_among
from gradlint.op_rules.dataflow import AUTOGRAD_GRAD, TO_PYTHON, WITH_SIDE_EFFECTS
from gradlint.op_rules.names import public_name
from gradlint.op_rules.watched import DUAL_PLUMBING, is_watched
from gradlint.torch_private import (
    applied_function,
    function_modes,
    is_default_device_mode,
    is_forward_mode,
    next_sequence_number,
    optimizer_step_depth,
    set_function_modes,
)

_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


def _makes_graph(args: Any, kwargs: Any) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_among((args, kwargs)))


class RecordingMode(TorchFunctionMode):
    """While it is not `enabled`, it only passes calls on."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        self.enabled = self.in_backward = False
        # The program is inside this many compiled functions.
        self.compiled_depth = 0
        # This receives the calls of an optimizer's step for which there is no formula.
        self.step_trace: StepTrace | None = None

    @property
    def on_stack(self) -> bool:
        return self in function_modes()

    @property
    def sees_calls(self) -> bool:
        """Whether a call made now, on this thread, would be recorded."""
        return self.enabled and self.on_stack

    def set_on_stack(self, present: bool) -> None:
        """Adds or removes the mode on this thread. It goes under the program's modes, which may end first."""
        modes = [mode for mode in function_modes() if mode is not self]
        if present:
            modes.insert(1 if modes and is_default_device_mode(modes[0]) else 0, self)
        set_function_modes(modes)

    @contextmanager
    def installed(self) -> Iterator[None]:
        self.set_on_stack(True)
        try:
            yield
        finally:
            self.set_on_stack(False)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        present = self.on_stack
        self.set_on_stack(False)
        try:
            yield
        finally:
            self.set_on_stack(present)

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # The compiler meets this mode only if the hook that removes it for compiled calls could not be installed.
        if torch.compiler.is_dynamo_compiling():
            return fn(*args, **kwargs)
        if self.enabled and fn in _BACKWARD:
            return self._backward(fn, args, kwargs)
        if not self.enabled or self._precedes_gradients(args, kwargs):
            return fn(*args, **kwargs)
        if self.step_trace and self._is_part_of_step(args, kwargs):
            return self.step_trace.call(fn, args, kwargs, partial(self._record_in_step, fn, args, kwargs))
        if is_forward_mode():
            if public_name(fn) in DUAL_PLUMBING:
                return self._pass_on_dual(fn, args, kwargs)
            if is_watched(fn) and self.recorder.context.guarded(is_dual_call)(args, kwargs):
                return self._record_dual(fn, args, kwargs)
        if kwargs.get("out") is not None or not is_watched(fn):
            result, name = fn(*args, **kwargs), public_name(fn)
            # Most of these only ask for a size or a dtype.
            if isinstance(result, Tensor) or name in TO_PYTHON or name in WITH_SIDE_EFFECTS:
                self.recorder.note_unrecorded((name, args, kwargs), result)
            return result
        return self._record(fn, args, kwargs)

    def _precedes_gradients(self, args: Any, kwargs: Any) -> bool:
        """Most tests take no gradient, so in a test all calls are passed on until the first that could get one."""
        context = self.recorder.context
        if context.training_began or not context.settings.is_test:
            return False
        return not _makes_graph(args, kwargs)

    def _is_part_of_step(self, args: Any, kwargs: Any) -> bool:
        """A step that raised leaves its trace behind, and some steps make forward and backward passes of their own."""
        if self.in_backward or not optimizer_step_depth():
            return False
        return not _makes_graph(args, kwargs)

    def _record_in_step(self, fn: Any, args: Any, kwargs: Any) -> Any:
        if self.recorder.over_limit:
            queue = self.recorder.queue
            queue.list_unchecked(public_name(fn), f"it is part of an optimizer's step, and {queue.advice}")
        return self._record(fn, args, kwargs)

    def _record(self, fn: Any, args: Any, kwargs: Any) -> Any:
        """A call that was given an `out` tensor is judged as the same call without one."""
        inputs = {name: value for name, value in kwargs.items() if name != "out"}
        describe = partial(Invocation, "torch", public_name(fn), fn, args, inputs)
        return self.recorder.record(describe, partial(fn, *args, **kwargs), (public_name(fn), args, kwargs))

    def _record_dual(self, fn: Any, args: Any, kwargs: Any) -> Any:
        run = partial(fn, *args, **kwargs)
        if function := applied_function(fn, args):
            return self.recorder.record_dual(partial(describe_function, function), args[1:], kwargs, run)
        return self.recorder.record_dual(partial(Invocation, "torch", public_name(fn), fn), args, kwargs, run)

    def _pass_on_dual(self, fn: Any, args: Any, kwargs: Any) -> Any:
        first_number = next_sequence_number()
        result = fn(*args, **kwargs)
        self.recorder.context.guarded(mark_views)(result, first_number)
        return result

    def _backward(self, fn: Any, args: Any, kwargs: Any) -> Any:
        if self.in_backward:
            return fn(*args, **kwargs)
        recorder = self.recorder
        if is_forward_mode():
            list_nested(recorder.context)
        self.in_backward = True
        try:
            result = fn(*args, **kwargs)
            if fn is torch.autograd.grad:
                recorder.note_unrecorded((AUTOGRAD_GRAD, args[:1], {}), result)
            whole_backward = fn is not torch.autograd.grad and not kwargs.get("inputs")
            recorder.context.guarded(recorder.after_backward)(whole_backward)
            if recorder.over_limit:  # The program accumulates many gradients, or has no optimizer.
                self.enabled = False
        except Exception:
            # The program may carry on, and the terms that have arrived must not be added to those of its next pass.
            recorder.context.guarded(recorder.after_backward)(False)
            raise
        finally:
            self.in_backward = False
        return result
