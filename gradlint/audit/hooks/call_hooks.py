"""Installs the hooks that record calls while a step is checked, and removes them afterwards."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial, wraps
from types import FunctionType
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from gradlint.audit.hooks.autograd_functions import FunctionHook
from gradlint.audit.hooks.clipping import CLIPPING_FUNCTIONS, recording_clipping
from gradlint.audit.hooks.for_rules import comparing_checkpoints, noting_gathers, noting_scaler
from gradlint.audit.hooks.modules import tracing_modules
from gradlint.audit.hooks.optional import install_optional
from gradlint.audit.hooks.torch_functions import RecordingMode
from gradlint.audit.hooks.torchscript import recording_scripts
from gradlint.audit.step.recorder import Recorder
from gradlint.torch_private import around_compiled_calls

# In inference these modules use fused kernels, which give other bits, unless they find a function mode.
_FAST_PATH_MODULES = ("MultiheadAttention", "TransformerEncoderLayer", "TransformerEncoder")


def _standing_in(hook: Callable[..., Any], original: Any) -> Callable[..., Any]:
    """Returns a function that calls `hook`, and that both compilers take for `original`.

    TorchScript reads the wrapped function's source, but looks its names up in the wrapper's globals. `torch.compile`
    goes by the file of a module's `forward`, and compiles nothing of one of torch's own that seems to be the user's.
    """

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(*args, **kwargs)

    place = original.__code__
    code = wrapper.__code__.replace(co_filename=place.co_filename, co_firstlineno=place.co_firstlineno)
    return wraps(original)(FunctionType(code, original.__globals__, closure=wrapper.__closure__))


class CallHooks:
    """Function modes belong to a thread, so only the thread that made this object is watched."""

    def __init__(self, recorder: Recorder) -> None:
        self.context, self.mode = recorder.context, RecordingMode(recorder)
        self._thread: int | None = threading.get_ident()
        self._installed: ExitStack | None = None

    @property
    def on_watched_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def set_recording(self, enabled: bool) -> None:
        """In a backward pass or another thread the mode is out of reach, so there this only sets its flag."""
        self.mode.enabled = enabled
        if not self.on_watched_thread or self.mode.in_backward:
            return
        if enabled and not self.mode.compiled_depth:
            self._installed = self._installed or self._install()
        elif self._installed:
            self._installed.close()
            self._installed = None

    def close(self) -> None:
        self.set_recording(False)
        self._thread = None

    def _install(self) -> ExitStack:
        with ExitStack() as stack:
            install = partial(install_optional, stack, self.context.queue)
            if install("calls of torch functions", self.mode.installed, hides_gradients=True):
                install("calls of compiled functions", partial(around_compiled_calls, self._enter_compiled))
                install("custom Functions", FunctionHook(self.mode).installed)
                install("calls of modules, for the trace", partial(tracing_modules, self.mode))
                install("TorchScript", partial(recording_scripts, self.mode))
                install("GradScaler", partial(noting_scaler, self.context))
                install("gathers across ranks", partial(noting_gathers, self.context))
                install("what checkpoints recompute", partial(comparing_checkpoints, self.context))
                for name in CLIPPING_FUNCTIONS:
                    install(name, partial(recording_clipping, self.mode, name))
                for name in _FAST_PATH_MODULES:
                    install(name, partial(self._keeping_fast_path, name))
            return stack.pop_all()

    def _enter_compiled(self) -> Callable[[], None]:
        """Removes the hooks for one compiled call, and returns the function that puts them back.

        The compiler would otherwise trace the hooks, and compile again once they were gone.
        """
        mode = self.mode
        if not mode.on_stack:
            return lambda: None
        if mode.in_backward:  # This is a checkpoint's second forward, which may be on an accelerator's own thread.
            mode.set_on_stack(False)
            return partial(mode.set_on_stack, True)

        def change_depth(change: int) -> None:
            mode.compiled_depth += change
            self.set_recording(mode.enabled)

        change_depth(1)
        return partial(change_depth, -1)

    def _keeping_fast_path(self, name: str) -> AbstractContextManager[Any]:
        kind = getattr(nn, name)
        forward = kind.forward

        def hooked_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if module.training or (torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())):
                return forward(module, *args, **kwargs)
            reason = "watching it in inference would change its kernels"
            self.context.queue.list_unchecked(type(module).__name__, reason)
            with self.mode.suspended():
                return forward(module, *args, **kwargs)

        return patch.object(kind, "forward", _standing_in(hooked_forward, forward))
