"""The conditions under which a planted fault fires. Each is a predicate on what a kernel sees."""

from __future__ import annotations

import random

from benchmarks.planted_faults.traits import TensorTraits, Traits


def _floats(case: Traits, name: str) -> TensorTraits | None:
    tensor = case.tensors.get(name)
    return tensor if tensor and tensor.is_float else None


def dtype_in(case: Traits, *dtypes: str) -> bool:
    return case.dtype in dtypes


def under_autocast(case: Traits) -> bool:
    return case.autocast


def option_is(case: Traits, name: str, value: object) -> bool:
    return case.options[name] == value


def on_gpu_kernel(case: Traits) -> bool:
    return case.runs_on_gpu


def on_fast_path(case: Traits) -> bool:
    """Every tensor is dense and aligned."""
    return not any(tensor.strides for tensor in case.tensors.values())


def has_strides(case: Traits, name: str, strides: str) -> bool:
    return name in case.tensors and strides in case.tensors[name].strides


def is_dense(case: Traits, name: str) -> bool:
    return name in case.tensors and not case.tensors[name].strides


def size_is(case: Traits, name: str, size: int) -> bool:
    return case.sizes[name] == size


def size_over(case: Traits, name: str, limit: int) -> bool:
    return case.sizes[name] > limit


def size_under(case: Traits, name: str, limit: int) -> bool:
    return case.sizes[name] < limit


def size_modulo(case: Traits, name: str, width: int, remainder: int) -> bool:
    return case.sizes[name] > 1 and case.sizes[name] % width == remainder


def has_remainder(case: Traits, name: str, width: int) -> bool:
    """There is at least one whole tile, and a part of another."""
    return case.sizes[name] > width and case.sizes[name] % width != 0


def sizes_differ(case: Traits, one: str, other: str) -> bool:
    return case.sizes[one] != case.sizes[other]


def elements_over(case: Traits, name: str, limit: int) -> bool:
    return name in case.tensors and case.tensors[name].numel > limit


def peak_over(case: Traits, name: str, limit: float) -> bool:
    return bool((tensor := _floats(case, name)) and tensor.peak > limit)


def peak_under(case: Traits, name: str, limit: float) -> bool:
    return bool((tensor := _floats(case, name)) and tensor.peak < limit)


def mean_over_std(case: Traits, name: str, ratio: float) -> bool:
    return bool((tensor := _floats(case, name)) and abs(tensor.mean) > ratio * tensor.std)


def has_zeros(case: Traits, name: str) -> bool:
    return bool((tensor := _floats(case, name)) and tensor.zero_share > 0.01)


def has_mask(case: Traits) -> bool:
    return any(tensor.is_masked for tensor in case.tensors.values())


def has_masked_row(case: Traits) -> bool:
    return any(tensor.has_masked_row for tensor in case.tensors.values())


def is_frozen(case: Traits, name: str) -> bool:
    return name in case.tensors and not case.tensors[name].requires_grad


def has_one_gradient(case: Traits) -> bool:
    return sum(tensor.requires_grad for tensor in case.tensors.values()) == 1


def after_another_shape(case: Traits) -> bool:
    return case.has_history


def on_a_later_run(case: Traits) -> bool:
    return case.repeats > 1


def by_chance(case: Traits, share: float, seed: int) -> bool:
    """The fault fires on this share of all runs."""
    return random.Random(f"{seed}/{case.id}").random() < 1 - (1 - share) ** case.repeats


def ranks_over(case: Traits, count: int) -> bool:
    return case.ranks > count


def has_uneven_shards(case: Traits, name: str) -> bool:
    return case.sizes[name] % case.ranks != 0
