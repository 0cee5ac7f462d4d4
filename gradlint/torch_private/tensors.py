"""Reads a tensor's base, storage and version counter."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def storage_identity(tensor: torch.Tensor) -> int:
    """Returns a number that a tensor shares only with its views, for as long as they live."""
    return int(tensor.untyped_storage()._cdata)


def version(tensor: torch.Tensor) -> int:
    """Returns a counter that rises with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


def version_preserved(tensor: torch.Tensor) -> AbstractContextManager[Any]:
    """When this block ends, autograd no longer counts the changes in place that the tensor had inside it."""
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor)
