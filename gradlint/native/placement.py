"""Decides where a fixed kernel runs: on the tensors' own device, or on host copies of them."""

import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from gradlint.device.backends import backend_of
from gradlint.native import first_use, gpu
from gradlint.native.formats import accumulator
from gradlint.torch_private import tree_flatten, tree_map_only

Function = TypeVar("Function", bound=Callable[..., Any])

_THROUGH_THE_HOST = (
    "gradlint's kernels have no build for {}, so each call copies its tensors to the host and back, which is slow; "
    "patch only the ops that have a finding"
)
# This says why the GPU build failed, by device index. After one failure, none of its kernels is used on that device.
_failures: dict[int, str] = {}
_checked: set[tuple[int, torch.dtype, Callable[..., Any] | None]] = set()


def on_device(device: torch.device | str) -> bool:
    """Says whether the fixed kernels run on this device itself, and not on host copies."""
    device = torch.device(device)
    return backend_of(device).is_host or _gpu_ready(device, torch.float32, None)


def where(device: torch.device | str) -> str:
    """Returns where the fixed kernels run for this device, as a phrase for reports."""
    device = torch.device(device)
    if not _is_nvidia(device):
        return "host build"
    return "GPU build" if on_device(device) else f"host build; the GPU build failed: {_failures[_index(device)]}"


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
        except Exception as error:  # whatever the binding, the compiler or the driver raises, the host build is used
            reason = str(error).partition("\n")[0] or type(error).__name__
            if isinstance(error, ModuleNotFoundError):
                major = str(torch.version.cuda or 12).partition(".")[0]
                reason = f'it needs `pip install "cuda-bindings=={major}.*"`'
            _failures[index] = reason
            if function is not None:
                warnings.warn(f"gradlint's kernels on {device} run in the {where(device)}", stacklevel=2)
    return index not in _failures


def kernel(*mutated: int) -> Callable[[Function], Function]:
    """Makes a function that launches phases work on any device. It writes to the arguments at these positions.

    The first argument, a tensor or a list of them, decides the device and the dtype.
    """

    def decorate(function: Function) -> Function:
        @wraps(function)
        def placed(*arguments: Any) -> Any:
            lead = arguments[0] if isinstance(arguments[0], Tensor) else arguments[0][0]
            accumulator(lead.dtype)
            if lead.is_cpu or _gpu_ready(lead.device, lead.dtype, function):
                return function(*arguments)
            if not _is_nvidia(lead.device):
                warnings.warn(_THROUGH_THE_HOST.format(backend_of(lead.device).name), stacklevel=1)
            copies = tree_map_only(Tensor, Tensor.cpu, arguments)
            results = function(*copies)
            for position in mutated:
                originals, changed = tree_flatten(arguments[position])[0], tree_flatten(copies[position])[0]
                for original, copy in zip(originals, changed, strict=True):
                    if original is not None:
                        original.copy_(copy)
            return tree_map_only(Tensor, lambda result: result.to(lead.device), results)

        return cast(Function, placed)

    return decorate
