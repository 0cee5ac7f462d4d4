"""Notices, between checked steps, that a forward pass is starting on a batch of a new shape."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from gradlint.torch_private import current_node, is_compiling, is_transforming

# No more shapes than this are remembered. A run with more has a new one on most steps.
_MOST_SHAPES = 1 << 14


class NewShapes:
    """While it is armed, the first module that is called with a tensor has that tensor's shape looked up.

    The hook then removes itself, so it costs one call for each forward pass.
    """

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._hook: RemovableHandle | None = None
        self._shapes: set[torch.Size] = set()
        # These are the first dimensions of the known shapes, each with the number of dimensions.
        self._batch_sizes: set[tuple[int, int]] = set()
        self.unchecked: set[torch.Size] = set()

    def note(self, shape: torch.Size) -> None:
        """Takes the shape of a tensor in a recorded call."""
        if shape and len(self._shapes) < _MOST_SHAPES:
            self._shapes.add(shape)
            self._batch_sizes.add((shape[0], len(shape)))

    def arm(self, on_new: Callable[[bool], bool]) -> None:
        """`on_new` takes whether the batch size is new too, and returns whether the pass will be checked."""
        self._hook = self._hook or register_module_forward_pre_hook(partial(self._before_module, on_new))

    def disarm(self) -> None:
        if self._hook:
            self._hook.remove()
            self._hook = None

    def _before_module(self, on_new: Callable[[bool], bool], module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        if is_compiling() or threading.get_ident() != self._thread or current_node() is not None:
            return
        batch = next((arg for arg in args if type(arg) is Tensor and not arg.is_nested and arg.dim()), None)
        if batch is None and torch.is_grad_enabled():
            return
        self.disarm()
        if batch is None or not torch.is_grad_enabled() or is_transforming() or batch.shape in self._shapes:
            return
        if on_new((len(batch), batch.dim()) not in self._batch_sizes):
            self.note(batch.shape)
            self.unchecked.discard(batch.shape)
        elif len(self.unchecked) < _MOST_SHAPES:
            self.unchecked.add(batch.shape)
