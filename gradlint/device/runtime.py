"""Asks a device's own module about it. A module may lack any of these functions, and then a default applies."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from gradlint.device import xla
from gradlint.device.backends import Capability, backend_of


def device_module(kind: str) -> Any:
    """Returns the module of a type of device, such as `torch.cuda`, or None if it has none."""
    return xla if kind == "xla" else getattr(torch, kind, None)


def ask(device: torch.device, function: str, *arguments: Any) -> Any:
    """Calls a function of the device's module, and returns None if the module has no such function."""
    found = getattr(device_module(device.type), function, None)
    return None if found is None else found(*arguments)


def select(device: torch.device) -> None:
    """Makes this the current device of its type."""
    ask(device, "set_device", device)


def synchronize(device: torch.device) -> None:
    """Waits until the current device of this type has finished its work."""
    ask(device, "synchronize")


def compute(device: torch.device, tensors: Iterable[torch.Tensor]) -> None:
    """Makes a lazy device compute these tensors now and in one graph, as it would in a training step."""
    if backend_of(device).is_lazy:
        ask(device, "compute", [tensor for tensor in tensors if tensor.device == device])


def is_capturing(device: torch.device) -> bool:
    """Returns whether a graph is being captured on the device, during which nothing may wait for it."""
    return bool(ask(device, "is_current_stream_capturing"))


def capability(device: torch.device) -> Capability | None:
    """Returns NVIDIA's compute capability or AMD's gfx number, or None where the device has no such pair."""
    found = ask(device, "get_device_capability", device)
    return found if isinstance(found, tuple) else None


def collective_backends(device: torch.device) -> tuple[str, ...]:
    """Returns the process group backends that take this device's tensors, with the device's own first.

    Only gloo lets several ranks share a device.
    """
    if not (backend_of(device).has_collectives and dist.is_available()):
        return ()
    names = dict.fromkeys([dist.Backend.default_device_backend_map.get(device.type, "gloo"), "gloo"])
    capable = [name for name in names if device.type in dist.Backend.backend_capability.get(name, ())]
    return tuple(name for name in capable if dist.is_backend_available(name))


@cache
def supported_dtype(device: torch.device, name: str) -> bool:
    """Returns whether `device` can hold and add values of this dtype. A wrong sum is for the probes to find."""
    try:
        ones = torch.ones(2, dtype=getattr(torch, name), device="cpu").to(device)
        (ones + ones).cpu()
    except (TypeError, RuntimeError) as error:
        if "out of memory" in str(error):  # That says nothing of the dtype, and so is not kept.
            raise
        return False
    return True
