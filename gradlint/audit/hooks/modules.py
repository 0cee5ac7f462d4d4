"""Shows the tracer each call of a module.

torch's own global module hooks see no keyword arguments before a call, and `torch.compile` warns of them.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from gradlint.audit.hooks.torch_functions import RecordingMode
from gradlint.torch_private import around_module_calls, current_node, is_compiling, is_transforming


def tracing_modules(mode: RecordingMode) -> AbstractContextManager[Any]:
    context, thread = mode.recorder.context, threading.get_ident()

    def is_traced() -> bool:
        if not (context.tracer.follows_modules and mode.enabled and threading.get_ident() == thread):
            return False
        # A checkpoint runs its modules again in the backward pass, and a check of a Function may run some too.
        return not (context.in_own_code or current_node() or is_transforming() or is_compiling())

    def run(module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return context.tracer.around_module(module, call, args, kwargs)

    return around_module_calls(is_traced, run)
