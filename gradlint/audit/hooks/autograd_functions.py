"""Records each use of a custom autograd.Function as one call.

`Function.apply` is often bound at import, and is C code in newer torch, so it cannot be patched. It looks up `forward`
and `setup_context` on the class each time, so the hook is on that lookup.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

from torch.autograd.function import Function, FunctionCtx

from gradlint.audit.capture.invocation import describe_function
from gradlint.audit.coverage.unseen_nodes import mark_recorded
from gradlint.audit.hooks.for_rules import comparing_outputs
from gradlint.audit.hooks.torch_functions import RecordingMode
from gradlint.audit.step.dual_call import is_dual_call
from gradlint.op_rules.watched import is_plumbing
from gradlint.torch_private import is_forward_mode, next_sequence_number

_DEFAULT_SETUP = Function.setup_context


def _is_checkpoint(function: Any) -> bool:
    """Many libraries have a checkpoint of their own, so no list of exact names would be complete."""
    return "checkpoint" in function.__name__.lower()


class FunctionHook:
    def __init__(self, mode: RecordingMode) -> None:
        self.mode, self.recorder = mode, mode.recorder
        # A forward that takes no ctx does not show its node, so this waits until `setup_context` does.
        self._awaiting_node: Callable[[Any], None] | None = None

    def installed(self) -> AbstractContextManager[Any]:
        def getattribute(function: Any, name: str) -> Any:
            found = type.__getattribute__(function, name)
            if name not in ("forward", "setup_context") or found is _DEFAULT_SETUP or not self.mode.sees_calls:
                return found
            hook = self._forward if name == "forward" else self._setup_context
            return wraps(found)(lambda *args, **kwargs: hook(function, found, *args, **kwargs))

        return patch.object(type(Function), "__getattribute__", getattribute)

    def _forward(self, function: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.mode.sees_calls:
            return forward(*args, **kwargs)
        node = args[0] if args and isinstance(args[0], FunctionCtx) else None
        inputs = args if node is None else args[1:]
        if is_plumbing(function) or (_is_checkpoint(function) and any(map(callable, inputs))):
            if _is_checkpoint(function) and inputs and callable(inputs[0]):
                block = comparing_outputs(self.recorder.context, inputs[0])
                args = (*args[: len(args) - len(inputs)], block, *inputs[1:])
            result = forward(*args, **kwargs)
            self._awaiting_node = partial(self._follow_into_backward, function, result)
        elif is_forward_mode() and self.recorder.context.guarded(is_dual_call)(inputs, kwargs):
            with self.mode.suspended():
                dual = self.recorder.before_dual_call(partial(describe_function, function), inputs, kwargs)
                result = forward(*args, **kwargs)
            self._awaiting_node = self.recorder.context.guarded(dual.returned_from_forward) if dual else None
        else:
            with self.mode.suspended():
                running = self.recorder.before_call(partial(describe_function, function, inputs, kwargs))
                result = forward(*args, **kwargs)
            self._awaiting_node = partial(self.recorder.after_function, running, result)
        if node is not None:
            self._take_node(node)
        return result

    def _setup_context(self, function: Any, setup: Any, node: Any, /, *args: Any) -> Any:
        self._take_node(node)
        with self.mode.suspended():
            return setup(node, *args)

    def _take_node(self, node: Any) -> None:
        finish, self._awaiting_node = self._awaiting_node, None
        if finish:
            self.recorder.context.guarded(mark_recorded)([node])
            finish(node)

    def _follow_into_backward(self, function: Any, result: Any, node: Any) -> None:
        """A reentrant checkpoint makes its calls again inside its backward, so the mode must be there too."""
        if _is_checkpoint(function) and not node.next_functions:
            self.recorder.note_unrecorded(("checkpoint", (result,), {}), result)
        elif _is_checkpoint(function):
            # The engine gives each node its own copy of the thread's modes, and drops it afterwards.
            node.register_prehook(lambda _: self.mode.set_on_stack(self.mode.enabled))
            if not is_plumbing(function):
                self._list_unless_it_recomputes(function, node)

    def _list_unless_it_recomputes(self, function: Any, node: Any) -> None:
        """A backward that makes no autograd nodes is the Function's own formula, whatever its name says."""
        numbers: list[int] = []

        def after(*gradients: Any) -> None:
            if numbers.pop() == next_sequence_number():
                reason = "it is named as a checkpoint, and so was not judged, but its backward recomputes nothing"
                self.recorder.queue.list_unchecked(function.__name__, reason, has_backward=True)

        node.register_prehook(lambda _: numbers.append(next_sequence_number()))
        node.register_hook(after)
