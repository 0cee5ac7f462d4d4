"""Numbers that are computed on a device as training runs, and brought to the host later, many at a time."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from gradlint.audit.capture.tensors import has_memory, is_plain
from gradlint.torch_private import norm_of_each

Key = TypeVar("Key")


class Readings(Generic[Key]):
    """Single numbers, each with a key. Their `values` are known once `read` has been given them."""

    def __init__(self, keys: Sequence[Key] = (), numbers: Sequence[Tensor | float] = ()) -> None:
        self.keys, self.waiting = keys, numbers
        self.values: list[float] = []

    def items(self) -> Iterable[tuple[Key, float]]:
        return zip(self.keys, self.values, strict=True)

    def not_finite(self) -> list[Key]:
        return [key for key, value in self.items() if not math.isfinite(value)]


def is_free_to_read(tensor: Tensor) -> bool:
    """Reading a value makes the host wait for an accelerator to finish all the work that it was given."""
    return tensor.is_cpu


def read(groups: Iterable[Readings]) -> None:
    """Fills in the values of these readings, with one wait for each device."""
    groups = [group for group in groups if group.waiting]
    by_device = defaultdict(list)
    for group in groups:
        for number in group.waiting:
            if isinstance(number, Tensor) and not number.is_cpu:
                by_device[number.device].append(number)
    copied = {device: iter(torch.stack(numbers).tolist()) for device, numbers in by_device.items()}
    for group in groups:
        group.values = [
            next(copied[number.device]) if isinstance(number, Tensor) and not number.is_cpu else float(number)
            for number in group.waiting
        ]
        group.waiting = ()


def _real(tensor: Tensor) -> Tensor:
    if tensor.is_complex() and tensor.layout == torch.strided:
        return torch.view_as_real(tensor.detach().resolve_conj())
    return tensor


def is_measurable(value: object) -> bool:
    """Returns whether this is a dense tensor of real or complex numbers, of a dtype that torch can reduce."""
    if not (isinstance(value, Tensor) and is_plain(real := _real(value)) and real.is_floating_point()):
        return False
    return real.element_size() > 1 and real.numel() > 0 and has_memory(real)


def peaks(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Returns each tensor's largest magnitude, which unlike a sum is finite exactly if all of its elements are."""
    return norm_of_each(list(map(_real, tensors)), math.inf)


def norms(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Returns each tensor's 2-norm. That of a float16 tensor would often be past float16's range."""
    tensors = list(map(_real, tensors))
    dtypes = {tensor.dtype for tensor in tensors}
    widest = torch.float64 if torch.float64 in dtypes else torch.float32
    return norm_of_each(tensors, 2, widest if torch.float16 in dtypes else None)


def sample_norms(tensor: Tensor) -> Tensor:
    """Returns the 2-norm of each slice of a tensor along its first dimension."""
    rows = _real(tensor.detach() if tensor.dim() > 1 else tensor.detach().reshape(-1, 1))
    dtype = torch.float32 if rows.dtype == torch.float16 else None
    return torch.linalg.vector_norm(rows, dim=tuple(range(1, rows.dim())), dtype=dtype)


def spread(items: Sequence[Key], most: int) -> list[Key]:
    """Returns up to `most` of the items at even intervals, with the first and the last among them."""
    if len(items) <= most:
        return list(items)
    return [items[round(turn * (len(items) - 1) / (most - 1))] for turn in range(most)]
