"""Tensors inside the tuples and lists that kernels take and return."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def mapped(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    return type(value)(mapped(change, part) for part in value) if type(value) in (list, tuple) else value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    mapped(found.append, value)
    return found
