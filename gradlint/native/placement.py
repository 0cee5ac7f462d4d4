"""Decides how a fixed kernel runs on its tensors' device: as compiled phases, or as a formula in plain torch ops."""

import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from gradlint.device.backends import backend_of
from gradlint.native import first_use, gpu
from gradlint.native.formats import accumulator
from gradlint.torch_private import tree_map_only

Function = TypeVar("Function", bound=Callable[..., Any])

# This says why the GPU build failed, by device index. After one failure, none of its kernels is used on that device.
_failures: dict[int, str] = {}
_checked: set[tuple[int, torch.dtype, Callable[..., Any] | None]] = set()


def on_device(device: torch.device | str) -> bool:
    """Says whether the compiled kernels run on this device. Where they do not, their formulas in torch ops do."""
    device = torch.device(device)
    return backend_of(device).is_host or _gpu_ready(device, torch.float32, None)


def where(device: torch.device | str) -> str:
    """Returns how the fixed kernels run on this device, as a phrase for reports."""
    device = torch.device(device)
    if not _is_nvidia(device):
        return "host build" if backend_of(device).is_host else "torch ops"
    return "GPU build" if on_device(device) else f"torch ops; the GPU build failed: {_failures[_index(device)]}"


def is_compiled(like: Tensor) -> bool:
    """Says whether a kernel's function launches phases on this tensor's device, or else calls its formula."""
    return like.is_cpu or (_is_nvidia(like.device) and _index(like.device) not in _failures)


def _is_nvidia(device: torch.device) -> bool:
    """The GPU build is launched through NVIDIA's driver, so a device that only takes the cuda row cannot run it."""
    return device.type == backend_of(device).name == "cuda"


def _index(device: torch.device) -> int:
    if device.index is None:
        return torch.cuda.current_device() if torch.cuda.is_available() else 0
    return device.index


def _gpu_ready(device: torch.device, dtype: torch.dtype, function: Callable[..., Any] | None) -> bool:
    if not _is_nvidia(device):
        return False
    index = _index(device)
    if index not in _failures and (index, dtype, function) not in _checked:
        try:
            gpu.module(index, dtype)
            if function is not None:
                first_use.check(function, dtype, torch.device("cuda", index))
            _checked.add((index, dtype, function))
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as error:  # whatever the binding, the compiler or the driver raises, the formulas are used
            reason = str(error).partition("\n")[0] or type(error).__name__
            if isinstance(error, ModuleNotFoundError):
                major = str(torch.version.cuda or 12).partition(".")[0]
                reason = f'it needs `pip install "cuda-bindings=={major}.*"`'
            _failures[index] = reason
            if function is not None:
                warnings.warn(f"gradlint's kernels on {device} run as {where(device)}", stacklevel=2)
    return index not in _failures


def kernel(function: Function) -> Function:
    """Prepares the device for a kernel's function, which then asks `is_compiled` whether to launch phases.

    The first argument, a tensor or a list of them, decides the device and the dtype.
    """

    @wraps(function)
    def placed(*arguments: Any) -> Any:
        lead = arguments[0] if isinstance(arguments[0], Tensor) else arguments[0][0]
        accumulator(lead.dtype)
        if not lead.is_cpu:
            _gpu_ready(lead.device, lead.dtype, function)
        if is_compiled(lead):
            return function(*arguments)
        with torch.no_grad():
            # A formula may return a view of a temporary, which autograd would not let the caller change in place.
            return tree_map_only(Tensor, Tensor.detach, function(*arguments))

    return cast(Function, placed)
