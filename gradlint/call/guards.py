"""Tensors with guard bands around them, which show a write out of bounds and keep it off the heap.

A reproducer prints this code.
"""

from __future__ import annotations

import ctypes
import sys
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
def band_bytes(dtype: torch.dtype) -> bytes:
    return guard_bits(dtype)[1].to_bytes(dtype.itemsize, sys.byteorder) * BAND


def can_guard(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
    return is_plain and not (tensor.is_nested or tensor.is_quantized or tensor.is_complex()) and tensor.numel() > 0


class Guarded:
    """`tensor` is a copy of `values` with the strides and the alignment of `like`. Its gaps are guarded too.

    On the host it lies inside a bytearray, whose bands are no part of its storage, and cost no torch op to fill or to
    compare. On a device, a storage offset would change what `as_strided` means, so the only band comes after it.
    """

    def __init__(self, values: Tensor, like: Tensor, device: torch.device) -> None:
        shape, stride, offset = values.shape, like.stride(), int(like.storage_offset()) % 64
        dtype, width = values.dtype, values.element_size()
        # A stride of 0 repeats one slice.
        distinct, span = shape, values.numel()
        if offset or not like.is_contiguous():
            distinct = torch.Size(size if step else 1 for size, step in zip(shape, stride, strict=True))
            span = offset + 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
        self.span, self.elements = span, (distinct, stride, offset) if span > prod(distinct) else None

        self.buffer = None
        if device.type == "cpu" and not device.index:
            self.buffer = bytearray(band_bytes(dtype)[:width]) * (span + 2 * BAND + 64)
            self.start = BAND * width + -ctypes.addressof(ctypes.c_char.from_buffer(self.buffer)) % 64
            self.memory = torch.frombuffer(self.buffer, dtype=dtype, count=span, offset=self.start)
        else:
            integers, bits = guard_bits(dtype)
            self.memory = torch.full((span + BAND,), bits, dtype=integers, device=device).view(dtype)
        self.tensor = self.memory.as_strided(shape, stride, offset)
        if distinct == shape:
            self.tensor.copy_(values.detach())
        else:
            once = tuple(slice(0, size) for size in distinct)
            self.tensor[once] = values.detach()[once]

    def breach(self) -> str:
        """Says where something was written outside the tensor, or returns "" if nothing was."""
        dtype = self.memory.dtype
        integers, bits = guard_bits(dtype)
        if self.buffer is not None:
            band = band_bytes(dtype)
            if not self.buffer.startswith(band, self.start + self.span * dtype.itemsize):
                return "past the end"
            if not self.buffer.startswith(band, self.start - len(band)):
                return "before the start"
        elif self.memory.untyped_storage().nbytes() != self.memory.nbytes:  # the function resized or freed it
            return ""
        elif (self.memory.view(integers)[self.span :] != bits).any():
            return "past the end"
        if self.elements:
            changed = self.memory.view(integers) != bits
            changed.as_strided(*self.elements).fill_(False)
            if changed.any():
                return "between the elements"
        return ""
