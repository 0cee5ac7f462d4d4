"""Looks inside forward-mode AD and the transforms of torch.func."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def is_forward_mode() -> bool:
    """Returns whether forward-mode AD is on, so that a tensor may carry a tangent."""
    return torch.autograd.forward_ad._current_level >= 0


def is_plain_forward_mode() -> bool:
    """Returns whether the innermost transform, if any, is the only `jvp`, and all others are `vmap`."""
    *outer, inner = [each.key().name for each in torch._C._functorch.get_interpreter_stack() or ()] or ["Jvp"]
    return inner == "Jvp" and set(outer) <= {"Vmap"}


def is_transforming() -> bool:
    """Returns whether vmap, torch.func.grad or a JIT trace is running, where tensors are not plain values."""
    return bool(torch._C._are_functorch_transforms_active() or torch._C._is_tracing())


def is_batched(tensor: torch.Tensor | None) -> bool:
    """Returns whether vmap has wrapped this tensor, as it does the gradients under `is_grads_batched`."""
    functorch = torch._C._functorch
    return tensor is not None and (functorch.is_legacy_batchedtensor(tensor) or functorch.is_batchedtensor(tensor))


def tangent_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Returns a tensor's tangent, even in the forward of a custom Function, where forward mode is off."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return None
    with torch.autograd.forward_ad._set_fwd_grad_enabled(True), torch.no_grad():
        return torch.autograd.forward_ad.unpack_dual(tensor).tangent


def unwrapped(tensor: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
    """Returns the plain tensor inside torch.func's wrappers, and the batch dimension of each, outermost first."""
    functorch, dims = torch._C._functorch, []
    while functorch.is_functorch_wrapped_tensor(tensor):
        if functorch.is_batchedtensor(tensor):
            dims.append(functorch.maybe_get_bdim(tensor))
        tensor = functorch.get_unwrapped(tensor)
    return tensor, dims


@contextmanager
def outside_transforms() -> Iterator[None]:
    """Runs ops on plain tensors as if no torch.func transform were active, and gives their results no tangents."""
    with torch._C._DisableFuncTorch(), torch.autograd.forward_ad._set_fwd_grad_enabled(False):
        yield


def applied_function(fn: Any, args: Any) -> Any:
    """Returns the custom Function that a function mode's call applies, as it does under torch.func, or else None."""
    return args[0] if type(fn).__name__ == "CustomFunctionHigherOrderOperator" else None
