"""Notices that a process is about to train. Starting an audit takes seconds, which other processes must not pay.

The signs are a new optimizer, a module that is called in training mode on weights that require gradients, a use of
`torch.compile`, and a backward pass. All their hooks are removed at the first sign.
"""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.data import get_worker_info

from gradlint.torch_private import BACKWARD_ENTRY, is_compiling


class _Signs:
    def __init__(self) -> None:
        self._start: Callable[[], None] | None = None
        self._hooks = ExitStack()

    def wait(self, start: Callable[[], None]) -> None:
        """Calls `start` at the next sign, in place of any function that waited before."""
        self._hooks.close()
        self._start = start
        self._hooks.enter_context(register_module_forward_pre_hook(self._before_forward))
        self._hook(torch.optim.Optimizer, "__init__")
        self._hook(torch, "compile")
        if hasattr(*BACKWARD_ENTRY):
            self._hook(*BACKWARD_ENTRY)

    def _hook(self, owner: Any, name: str) -> None:
        original = getattr(owner, name)

        @wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            was_outermost = getattr(owner, name) is hooked
            self._notice()
            # An audit that has just started has put its own hook here, and must see this call.
            current = getattr(owner, name)
            return (current if was_outermost and current is not hooked else original)(*args, **kwargs)

        def unhook() -> None:
            if getattr(owner, name) is hooked:  # Otherwise the program has wrapped it in turn.
                setattr(owner, name, original)

        setattr(owner, name, hooked)
        self._hooks.callback(unhook)

    def _before_forward(self, module: torch.nn.Module, args: Any) -> None:
        if is_compiling() or not (module.training and torch.is_grad_enabled()):
            return
        if any(weight.requires_grad for weight in module.parameters()):
            self._notice()

    def _notice(self) -> None:
        if self._start is None or is_compiling():
            return
        # A spawned process first imports its parent's script, and only then shows whether it loads data or trains.
        if getattr(multiprocessing.current_process(), "_inheriting", False):
            return
        start, self._start = self._start, None
        self._hooks.close()
        if get_worker_info() is None:
            start()


once_training_begins = _Signs().wait
