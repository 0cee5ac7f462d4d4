"""Tensors with guard bands around them, which show a write out of bounds and keep it off the heap.

A reproducer prints this code.
"""

from __future__ import annotations

from functools import cache
from math import prod

import torch
from torch import Tensor

# The number of elements in each band. It is a multiple of 64, so the tensor keeps its alignment.
BAND = 2048


@cache
def guard_bits(dtype: torch.dtype) -> tuple[torch.dtype, int]:
    """Returns the integer dtype of the same width, and the value that a band holds.

    For floats that is a signalling NaN, so reading it shows, and any arithmetic on it gives other bits. For integers it
    is zero, which is safe as an index.
    """
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
    if not dtype.is_floating_point:
        return integers, 0
    if dtype.itemsize == 1:
        return integers, 0x7F
    return integers, int(torch.full((), torch.inf, dtype=dtype, device="cpu").view(integers)) + 5


@cache
def intact_bands(dtype: torch.dtype, device: torch.device) -> Tensor:
    integers, bits = guard_bits(dtype)
    return torch.full((2, BAND), bits, dtype=integers, device=device)


def can_guard(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
    return is_plain and not (tensor.is_nested or tensor.is_quantized or tensor.is_complex()) and tensor.numel() > 0


class Guarded:
    """`tensor` is a copy of `values` with the strides and the alignment of `like`. Its gaps are guarded too.

    On the host its storage leaves out the bands, so no code can tell. Other devices may not be able to slice a storage,
    and a storage offset would change what `as_strided` means, so there both bands come after the tensor.
    """

    def __init__(self, values: Tensor, like: Tensor, device: torch.device) -> None:
        shape, stride, offset = values.shape, like.stride(), int(like.storage_offset()) % 64
        integers, self.bits = guard_bits(values.dtype)
        self.intact = intact_bands(values.dtype, device)
        # A stride of 0 repeats one slice.
        distinct, span = shape, values.numel()
        if offset or not like.is_contiguous():
            distinct = torch.Size(size if step else 1 for size, step in zip(shape, stride, strict=True))
            span = offset + 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
        start = BAND if device.type == "cpu" else 0

        self.memory = torch.empty(span + 2 * BAND, dtype=integers, device=device)
        self.bands = self.memory.as_strided((2, BAND), (span + BAND if start else BAND, 1), 0 if start else span)
        self.elements = (distinct, stride, start + offset) if span > prod(distinct) else None
        (self.memory if self.elements else self.bands).fill_(self.bits)

        storage, width = self.memory.untyped_storage(), values.element_size()
        if start:
            storage = storage[start * width : (start + span) * width]
        self.tensor = torch.empty(0, dtype=values.dtype, device=device).set_(storage, offset, shape, stride)
        if distinct == shape:
            self.tensor.copy_(values.detach())
        else:
            once = tuple(slice(0, size) for size in distinct)
            self.tensor[once] = values.detach()[once]

    def breach(self) -> str:
        """Says where something was written outside the tensor, or returns "" if nothing was."""
        if self.memory.untyped_storage().nbytes() != self.memory.nbytes:  # the function resized or freed it
            return ""
        if not torch.equal(self.bands, self.intact):
            is_before = self.memory.is_cpu and torch.equal(self.bands[1], self.intact[1])
            return "before the start" if is_before else "past the end"
        if self.elements:
            changed = self.memory != self.bits
            changed.as_strided(*self.elements).fill_(False)
            if changed.any():
                return "between the elements"
        return ""
