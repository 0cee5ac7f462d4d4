"""Registers the fixed kernels as the ops torch.ops.gradlint.*."""

from collections.abc import Callable
from typing import Any

import torch

# torch.library.custom_op would do the same, but its first call imports the whole compiler stack.
_library = torch.library.Library("gradlint", "DEF")


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """One op for every device. `fake` gives the results' shapes and dtypes, for tracing."""
    name = _library.define(schema)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gradlint::{name}", fake, lib=_library)
    return getattr(torch.ops.gradlint, name).default


def differentiate(op: Any, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    torch.library.register_autograd(op, backward, setup_context=save, lib=_library)
