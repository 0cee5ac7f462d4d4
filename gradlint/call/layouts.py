"""Draws the tensors that a workload declares, and gives them their strides."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor, device, dtype

# Filling free memory takes at most this much of it at a time.
MOST_DIRTY_BYTES = 256 << 20


def draw_values(name: str, shape: tuple[int, ...], draw: Callable[..., Tensor], dtype: dtype, seed: int) -> Tensor:
    """Returns dense host values in `dtype`. Each name has its own stream, so one input never shifts another."""
    import zlib

    import torch

    return draw(shape, torch.Generator().manual_seed(zlib.crc32(f"{name}/{seed}".encode()))).to(dtype)


def collapse(values: Tensor, layout: str) -> Tensor:
    """Returns the values that `layout` can hold: a stride of 0 repeats the first element or the first row."""
    if layout == "constant" and values.numel():
        return values.flatten()[0].expand(values.shape)
    if layout == "expanded" and values.dim():
        return values[:1].expand(values.shape)
    return values


def lay_out(values: Tensor, layout: str, device: device | str) -> Tensor:
    """Returns a copy of `values` on `device`, with the strides of `layout`. Gaps hold NaN, so reading one shows."""
    import torch

    shape, rank = values.shape, values.dim()
    gap = torch.nan if values.is_floating_point() else 0
    if layout == "constant" and values.numel():
        return values.flatten()[0].to(device, copy=True).expand(shape)
    if layout == "expanded" and rank >= 1:
        return values[:1].to(device, copy=True).contiguous().expand(shape)
    if layout == "transposed" and rank >= 2:
        tensor = values.new_empty((*shape[:-2], shape[-1], shape[-2]), device=device).mT
    elif layout == "channels_last" and rank >= 3:
        tensor = values.new_empty((shape[0], *shape[2:], shape[1]), device=device).movedim(-1, 1)
    elif layout == "head_transposed" and rank == 4:
        tensor = values.new_empty((shape[0], shape[2], shape[1], shape[3]), device=device).transpose(1, 2)
    elif layout == "sliced" and rank >= 1:
        tensor = values.new_full((*shape[:-1], 2 * shape[-1] + 1), gap, device=device)[..., :-1:2]
    elif layout == "padded" and rank >= 2:
        # The row stride is a multiple of the width, as after a split, so each row is as aligned as a dense one.
        tensor = values.new_full((*shape[:-1], 2 * shape[-1]), gap, device=device)[..., : shape[-1]]
    elif layout == "offset":
        tensor = values.new_full((values.numel() + 2,), gap, device=device)[1:-1].view(shape)
    else:
        tensor = values.new_empty(shape, device=device)
    return tensor.copy_(values).detach()


def with_strides(values: Tensor, stride: tuple[int, ...], device: device | str, offset: int = 0) -> Tensor:
    """Returns a copy of `values` with these strides. A stride of 0 repeats the first slice, and gaps hold NaN."""
    import torch

    if not values.numel():
        return values.detach().to(device, copy=True)
    span = offset + 1 + sum((size - 1) * step for size, step in zip(values.shape, stride, strict=True))
    if span > values.numel():
        memory = values.new_full((span + 1,), torch.nan if values.is_floating_point() else 0, device=device)
    else:
        memory = values.new_empty(span, device=device)
    copy = memory.as_strided(values.shape, stride, offset)
    once = tuple(slice(0, 1) if step == 0 else slice(None) for step in stride)
    copy[once] = values.detach()[once]
    return copy.detach()


def wait_for_autograd_thread(device: device) -> None:
    """Returns once autograd's thread for this device has freed the tensors of earlier backward passes.

    It may do that after such a pass has returned, but always before it starts on the next one.
    """
    import torch

    with torch.enable_grad():
        leaf = torch.empty(0, device=device, requires_grad=True)
        torch.autograd.grad(leaf.view(0), leaf, leaf.detach())


def dirty_memory(sizes: list[int], device: device | str, byte: int = 255) -> None:
    """Leaves `byte` in the blocks that the allocator will hand out next. All bits set is NaN in every float dtype."""
    import torch

    blocks, room = [], MOST_DIRTY_BYTES
    for size in 4 * sizes:
        if 0 < size <= room:
            room -= size
            try:
                blocks.append(torch.full((size,), byte, dtype=torch.uint8, device=device))
            except RuntimeError:  # Memory is short. A fault of the device would show again in the next op.
                break


def sizes_like(tensors: Iterable[Tensor]) -> set[int]:
    """Returns the sizes in bytes that these tensors have, as they are and in float32."""
    return {x.numel() * width for x in tensors for width in (x.element_size(), 4)}


def dirty_memory_like(tensors: Iterable[Tensor], device: device | str) -> None:
    dirty_memory(sorted(sizes_like(tensors)), device)
