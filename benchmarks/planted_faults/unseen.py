"""Families of faults that only the held-out check plants. The choice has seen neither their triggers nor effects."""

from __future__ import annotations

import torch
from torch import Tensor

from benchmarks.planted_faults.effects import Place, dense_copy
from benchmarks.planted_faults.faults import Bound, Family, Vocabulary
from benchmarks.planted_faults.traits import Traits
from gradlint.call.tensors import generator_for, random_signs


def size_in_band(case: Traits, name: str, low: int) -> bool:
    """A library picks a kernel for each power of two."""
    return low < case.sizes[name] <= 2 * low


def is_skewed(case: Traits, one: str, other: str, ratio: int) -> bool:
    return case.sizes[one] >= ratio * case.sizes[other]


def has_unaligned_rows(case: Traits, name: str, alignment: int) -> bool:
    tensor = case.tensors.get(name)
    row_bytes = tensor.shape[-1] * tensor.itemsize if tensor and tensor.shape else 0
    return row_bytes > alignment and row_bytes % alignment != 0


def layouts_differ(case: Traits, one: str, other: str) -> bool:
    return {one, other} <= case.tensors.keys() and case.tensors[one].strides != case.tensors[other].strides


def bytes_over(case: Traits, limit: int) -> bool:
    """The operands outgrow a cache or the shared memory of a block."""
    return sum(tensor.numel * tensor.itemsize for tensor in case.tensors.values()) > limit


def squares_over(case: Traits, name: str, limit: float) -> bool:
    tensor = case.tensors.get(name)
    return bool(tensor and tensor.numel * (tensor.mean**2 + tensor.std**2) > limit)


def is_reused(case: Traits) -> bool:
    """A workspace is left over from any call before."""
    return case.has_history or case.repeats > 1


def shifted_by_one(tensor: Tensor, place: Place) -> Tensor:
    return tensor.flatten().roll(1).view(tensor.shape)


def last_row_repeated(tensor: Tensor, place: Place) -> Tensor:
    tensor = dense_copy(tensor)
    if tensor.dim() and len(tensor) > 1:
        tensor[-1] = tensor[-2]
    return tensor


def first_element_negated(tensor: Tensor, place: Place) -> Tensor:
    tensor = dense_copy(tensor)
    tensor.view(-1)[:1].neg_()
    return tensor


def noisy(tensor: Tensor, place: Place, roundings: int) -> Tensor:
    """An approximation leaves every element off by this many times its dtype's spacing."""
    noise = roundings * torch.finfo(tensor.dtype).eps * random_signs(tensor, generator_for("noise"))
    return (tensor * (1 + noise)).to(tensor.dtype)


def _effect(names: Vocabulary) -> Bound:
    return names.pick((shifted_by_one,), (last_row_repeated,), (first_element_negated,), (noisy, 512))


def _shape(names: Vocabulary) -> tuple[list[Bound], Bound]:
    condition = names.pick(
        (size_in_band, names.size(), names.pick(8, 16, 32, 64, 128)),
        (is_skewed, names.size(), names.size(), names.pick(4, 16)),
        (has_unaligned_rows, names.pick(*names.tensors), names.pick(16, 128)),
    )
    return [condition], _effect(names)


def _layout(names: Vocabulary) -> tuple[list[Bound], Bound]:
    return [(layouts_differ, names.pick(*names.tensors), names.pick(*names.tensors))], _effect(names)


def _threshold(names: Vocabulary) -> tuple[list[Bound], Bound]:
    return [(bytes_over, names.pick(48 << 10, 228 << 10, 1 << 20))], _effect(names)


def _values(names: Vocabulary) -> tuple[list[Bound], Bound]:
    return [(squares_over, names.operand(), 65504.0)], _effect(names)


def _state(names: Vocabulary) -> tuple[list[Bound], Bound]:
    return [(is_reused,)], _effect(names)


FAMILIES: dict[str, Family] = {
    "tile remainder, special shape": _shape,
    "layout": _layout,
    "size threshold": _threshold,
    "value range": _values,
    "stale state": _state,
}
