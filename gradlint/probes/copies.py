"""Copies between the host and a device, within a device, and between two devices."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from gradlint.probes import Input, Probe, Unsupported, Workload, size

if TYPE_CHECKING:
    import torch
    from torch import Generator, Tensor

    from gradlint.call.draws import Shape

Layout = Literal["dense", "transposed", "sliced"]
# The places that each target's values pass through. A peer copy goes both ways, since one way alone may be broken.
ROUTES = {
    "on_device": ("device", "device"),
    "to_device": ("host", "device"),
    "to_host": ("device", "host"),
    "peer": ("device", "peer", "device"),
}


def away_from_zero(shape: Shape, generator: Generator) -> Tensor:
    """Draws values of either sign with sizes from 1 to 2, so that no element is too small to be missed."""
    import torch

    uniform = 2 * torch.rand(shape, generator=generator) - 1
    return uniform + torch.where(uniform < 0, -1.0, 1.0)


def count_of(device: torch.device) -> int:
    """Returns how many devices of this type torch's module for the type shows."""
    import torch

    module = __import__("torch_xla") if device.type == "xla" else getattr(torch, device.type, None)
    return module.device_count() if module else 1


@contextmanager
def route_present(device: torch.device | str, route: tuple[str, ...], peer: int, pinned: bool) -> Iterator[None]:
    """Skips the case if the machine lacks one end of the copy, or pinned memory that the case asks for."""
    import torch

    device = torch.device(device)
    if "host" in route and device.type == "cpu":
        raise Unsupported("the CPU is the host, so there is no copy between the two")
    if "peer" in route and count_of(device) <= peer:
        raise Unsupported(f"this copy needs {peer + 1} {device.type} devices, and torch shows {count_of(device)}")
    if "host" in route and pinned:
        try:
            torch.zeros(1, device="cpu", pin_memory=True)
        except RuntimeError as error:
            raise Unsupported(f"torch has no pinned memory for {device.type}") from error
    yield


def zeros_in(layout: str, shape: Shape, dtype: torch.dtype, device: torch.device, pinned: bool) -> Tensor:
    """Returns a matrix of zeros. In uninitialised memory, an earlier copy could hide one that never arrives."""
    import torch

    rows, columns = shape
    stored = {"dense": (rows, columns), "transposed": (columns, rows), "sliced": (rows, 2 * columns)}[layout]
    memory = torch.zeros(stored, dtype=dtype, device=device, pin_memory=pinned and device.type == "cpu")
    return memory.mT if layout == "transposed" else memory[:, ::2] if layout == "sliced" else memory


def copied(
    input: Tensor,
    on_device: Tensor,
    route: tuple[str, ...],
    peer: int,
    source: str,
    destination: str,
    dtype: str,
    non_blocking: bool,
    pinned: bool,
) -> dict[str, Tensor]:
    """Copies a host tensor along `route`, and counts the elements whose bits have changed after each copy.

    `on_device` only says which device is being examined.
    """
    import torch

    device = on_device.device
    places = {"host": torch.device("cpu"), "device": device}
    if "peer" in route:
        places["peer"] = torch.device(device.type, (device.index + peer) % count_of(device))
    pinned = pinned and "host" in route
    expected = input.detach().to(getattr(torch, dtype))
    bits = torch.int16 if expected.itemsize == 2 else torch.int32

    values = input.to(places[route[0]])
    if source != "dense" or pinned:
        values = zeros_in(source, input.shape, input.dtype, values.device, pinned).copy_(values)
    changed = torch.zeros_like(expected, dtype=torch.bool)
    for place in route[1:]:
        target = zeros_in(destination, input.shape, expected.dtype, places[place], pinned)
        target.copy_(values, non_blocking=non_blocking)
        if non_blocking:
            # A blocking read waits for the work that the device has queued, which includes the copy.
            on_device.cpu()
        changed |= target.detach().cpu().view(bits) != expected.view(bits)
        values = target
    return {"output": values.cpu(), "changed_elements": changed.sum().float()}


def unchanged(input: Tensor, **unused: Any) -> dict[str, Tensor]:
    return {"output": input.clone(), "changed_elements": input.new_zeros(())}


class Copy(Probe):
    """Copies to and from the host, within a device, and between two devices.

    Behind an IOMMU or PCIe access control, a copy between two GPUs can report success and deliver zeros or garbage.
    The forward is compared bit for bit, and the backward copies the gradient the other way.
    """

    name = "copy"
    targets = tuple(ROUTES)
    variants = (
        # A broken peer link already shows in two elements.
        {"rows": 1, "columns": 2},
        # Drivers split and map memory in blocks of up to 2 MiB, and this is past one in every dtype.
        {"rows": 1031, "columns": 1033},
        {"source": "transposed", "destination": "sliced"},
        {"source": "sliced", "destination": "transposed"},
        {"cast": "from_float32", "dtype": "bfloat16"},
        {"cast": "to_float32", "source": "sliced", "dtype": "float16"},
        {"non_blocking": True},
        {"non_blocking": True, "pinned": True, "rows": 1031, "columns": 1033, "dtype": "float32"},
    )

    rows: int = size(37, "Rows of the tensor.")
    columns: int = size(53, "Columns of the tensor.")
    source: Layout = Field("dense", description="Layout of the tensor that is read.")
    destination: Layout = Field("dense", description="Layout of the tensor that is written.")
    cast: Literal["none", "from_float32", "to_float32"] = Field("none", description="Make one end of the copy float32.")
    non_blocking: bool = Field(False, description="Pass non_blocking=True, and then wait for the device.")
    pinned: bool = Field(False, description="Pin the host's end of the copy.")
    peer: int = Field(1, ge=1, description="The other device of a peer copy is this many places after this one.")

    def workload(self) -> Workload:
        shape, route = (self.rows, self.columns), ROUTES[self.target]
        inputs = {
            "input": Input(shape, away_from_zero, "float32" if self.cast == "from_float32" else None, on_host=True),
            "on_device": Input((), away_from_zero, grad=False),
        }
        options = self.model_dump(include={"peer", "source", "destination", "non_blocking", "pinned"})
        options |= {"route": route, "dtype": "float32" if self.cast == "to_float32" else self.dtype}
        prepare = partial(route_present, route=route, peer=self.peer, pinned=self.pinned)
        return Workload(copied, inputs, options, Input(draw=away_from_zero), reference=unchanged, prepare=prepare)
