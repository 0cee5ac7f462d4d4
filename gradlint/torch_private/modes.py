"""Works with the stacks of torch function modes and dispatch modes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes


class EagerDispatchMode(TorchDispatchMode):
    """Use this inside `eagerly()`. Any other mode imports the compiler, in order to hide its own calls from it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def run_in_mode(op: Any, args: Any, kwargs: Any) -> Any:
    """Runs an op from inside a dispatch mode.

    Forward mode stands a tensor with no memory in for a missing tangent. A mode turns off the kernels that know of such
    tensors, and `mul` by a number would then read a null pointer.
    """
    if not (args and isinstance(args[0], torch.Tensor) and args[0]._is_zerotensor()):
        return op(*args, **kwargs)
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ZeroTensor, False):
        return op(*args, **kwargs)


def function_modes() -> list[Any]:
    """Returns this thread's torch function modes, the outermost first."""
    return list(torch.overrides._get_current_function_mode_stack())


def set_function_modes(modes: list[Any]) -> None:
    for _ in function_modes():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def is_default_device_mode(mode: Any) -> bool:
    """Returns whether this is the mode behind `torch.set_default_device`, which must stay the outermost."""
    return mode is getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)


@contextmanager
def unobserved() -> Iterator[None]:
    """Hides ops from the function and dispatch modes that are active now. Modes entered inside work as usual."""
    modes = function_modes()
    if modes:
        set_function_modes([])
    try:
        with _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext():
            yield
    finally:
        if modes:
            set_function_modes(modes)
