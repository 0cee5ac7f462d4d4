"""Looks inside modules, optimizers and gradient clipping."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

BatchNormBase = torch.nn.modules.batchnorm._BatchNorm


# The code of the frame that runs a module's forward, with the module as `self`.
MODULE_CALL = torch.nn.Module._call_impl.__code__
_OUTER_MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
# The wrappers of the compiler, of activation checkpointing and of the first FSDP hold their module under these names.
WRAPPED_MODULE_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


_OPTIMIZER_FILE = torch.optim.Optimizer.__init__.__code__.co_filename


def tensor_slots(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the dicts that hold a module's own parameters and buffers. Any tensor can be put in them."""
    return module._parameters, module._buffers


def optimizer_step_depth() -> int:
    """Returns how many calls of an optimizer's `step` this thread is inside."""
    depth, frame = 0, sys._getframe().f_back
    while frame is not None:
        depth += frame.f_code.co_name == "wrapper" and frame.f_code.co_filename == _OPTIMIZER_FILE
        frame = frame.f_back
    return depth


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Returns whether the optimizer has step hooks of its own. They run between the global hooks and the step."""
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def scaler_state(optimizer: torch.optim.Optimizer) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """Returns the overflow flag and the loss scale that a GradScaler hands to a fused optimizer for one step."""
    return getattr(optimizer, "found_inf", None), getattr(optimizer, "grad_scale", None)


def loss_scale(scaler: Any) -> torch.Tensor | None:
    """Returns a GradScaler's scale where it lies, or None before its first use. `get_scale` waits for the device."""
    return getattr(scaler, "_scale", None)


def keywords_of_module_call() -> dict[str, Any]:
    """Returns the keyword arguments of the innermost module that is being called. A global hook is not given them."""
    frame = sys._getframe().f_back
    while frame is not None and frame.f_code is not MODULE_CALL:
        frame = frame.f_back
    return frame.f_locals["kwargs"] if frame else {}


def norm_of_each(tensors: Sequence[torch.Tensor], order: float, dtype: Any = None) -> Sequence[torch.Tensor]:
    """Returns the norms of many tensors, which on a GPU takes only a few kernels."""
    with torch.no_grad():
        return torch._foreach_norm(list(tensors), order, dtype=dtype) if tensors else ()


@contextmanager
def around_clipping(function: Any, wrap: Any) -> Iterator[None]:
    """Inside this block, one of torch's clipping functions runs `wrap(body)` in place of its body.

    Programs bind these functions at import, so a patch of the name would miss them. Each is a `no_grad` wrapper, which
    finds its body in a cell of its closure.
    """
    while function.__code__.co_name != "_no_grad_wrapper":  # A library has wrapped it again.
        function = function.__wrapped__
    cell = function.__closure__[function.__code__.co_freevars.index("func")]
    body = cell.cell_contents
    cell.cell_contents = wrap(body)
    try:
        yield
    finally:
        cell.cell_contents = body


@contextmanager
def around_module_calls(is_wanted: Any, run: Any) -> Iterator[None]:
    """Inside this block, while `is_wanted()`, calling a module runs `run(module, call, *args, **kwargs)`.

    `call` runs the module with its hooks, compiled if `Module.compile` was used. Only `Module.__call__` is ever handed
    the wrapper, so nothing that a program compiles or keeps can hold on to it.
    """
    from unittest.mock import patch

    class Attribute:
        def __init__(self, name: str) -> None:
            self.name, self.original = name, getattr(torch.nn.Module, name)

        def __get__(self, module: Any, owner: Any = None) -> Any:
            if module is None:
                return self.original
            call = vars(module).get(self.name, self.original and self.original.__get__(module))
            is_called = call is not None and sys._getframe(1).f_code is _OUTER_MODULE_CALL
            return partial(run, module, call) if is_called and is_wanted() else call

        def __set__(self, module: Any, value: Any) -> None:
            vars(module)[self.name] = value

    plain, compiled = Attribute("_call_impl"), Attribute("_compiled_call_impl")
    with patch.multiple(torch.nn.Module, _call_impl=plain, _compiled_call_impl=compiled):
        yield
