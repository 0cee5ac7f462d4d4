"""Each use of a custom autograd.Function is one call.

`Function.apply` is often bound at import, and is C code in newer torch, so the tap is on what it looks up each time.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

from torch.autograd.function import Function, FunctionCtx

from gradlint.audit.capture.invocation import Invocation
from gradlint.audit.coverage.unseen_nodes import claim
from gradlint.call.isolation import COLLECTIVE

if TYPE_CHECKING:
    from gradlint.audit.hooks.torch_functions import Taps

# These only pass tensors on, or run other calls, which are then watched one by one.
_PLUMBING = ("torch.nn.modules", "torch.nn.parallel", "torch.distributed", "torch.utils.checkpoint")
_NO_SETUP = Function.setup_context


def _describe(function: Any, forward: Any, args: Any, kwargs: Any) -> Invocation:
    call = Invocation("function", function.__name__, function.apply, args, kwargs, forward)
    call.obstacle = COLLECTIVE if "ProcessGroup" in call.obstacle else call.obstacle
    return call


class FunctionTap:
    def __init__(self, taps: Taps) -> None:
        self.taps = taps
        # For a forward that takes no ctx: what to do with the node, once `setup_context` shows it.
        self._unfinished: Callable[[Any], None] | None = None

    def lookup(self) -> Callable[[Any, str], Any]:
        """A `__getattribute__` for the metaclass of Functions."""

        def getattribute(function: Any, name: str) -> Any:
            found = type.__getattribute__(function, name)
            if name not in ("forward", "setup_context") or found is _NO_SETUP or not self.taps.listening:
                return found
            tap = self._forward if name == "forward" else self._setup_context
            return wraps(found)(lambda *args, **kwargs: tap(function, found, *args, **kwargs))

        return getattribute

    def _forward(self, function: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        observer = self.taps.observer
        if not self.taps.listening:
            return forward(*args, **kwargs)
        node = args[0] if args and isinstance(args[0], FunctionCtx) else None
        given = args if node is None else args[1:]
        finish: Callable[[Any], None]
        if function.__module__.startswith(_PLUMBING) or any(map(callable, given[:1])):
            result, finish = forward(*args, **kwargs), partial(self._see_through, function)
        else:
            with self.taps.aside():
                begun = observer.begin(partial(_describe, function, forward, given, kwargs))
                result = forward(*args, **kwargs)
            finish = partial(observer.finish, begun, result)
        self._unfinished = finish
        if node is not None:
            self._finish(node)
        return result

    def _setup_context(self, function: Any, setup: Any, node: Any, /, *args: Any) -> Any:
        self._finish(node)
        with self.taps.aside():
            return setup(node, *args)

    def _finish(self, node: Any) -> None:
        finish, self._unfinished = self._unfinished, None
        if finish:
            self.taps.observer.shielded(claim)([node])
            finish(node)

    def _see_through(self, function: Any, node: Any) -> None:
        """A reentrant checkpoint makes its calls again inside its backward, so the mode follows it there."""
        if "checkpoint" in function.__name__.lower() and node.next_functions:
            # The engine gives each node its own copy of the thread's modes, and drops it afterwards.
            node.register_prehook(lambda _: self.taps.place_mode(self.taps.on))
