"""Chooses which of an op's samples are examined. Some ops have over a thousand."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from gradlint.op_rules.opinfo import DIFFERENTIATED_RESULTS, NOT_SCALED, SYMMETRIC
from gradlint.probes.opinfo.samples import Sample, differentiable_ops, samples_of

MOST_SAMPLES = {"float32": 16, "float16": 6, "bfloat16": 6}
MOST_ELEMENTS = 1 << 16
# These levels of the `values` axis multiply every differentiated input by a power of two. That is exact, so it makes no
# new tie and keeps a matrix symmetric, triangular or definite. OpInfo draws from -9 to 9, so the spreads come out near
# those that a probe gets.
SCALES = {"small": 2.0**-10, "large": 2.0**3}


def evenly(numbers: Sequence[int], most: int) -> list[int]:
    """Returns up to `most` of the numbers, from all along the list.

    The steps are uneven, because samples come from nested loops, and an even step could keep to one value of an option.
    """
    golden_ratio = (5**0.5 - 1) / 2
    return sorted(numbers[i] for i in sorted(range(len(numbers)), key=lambda i: i * golden_ratio % 1)[:most])


def _elements(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _rounded(sample: Sample, dtype: torch.dtype) -> Sample:
    def cast(tensor: Tensor) -> Tensor:
        is_single = tensor.dtype == torch.float32
        return tensor.detach().to(dtype).requires_grad_(tensor.requires_grad) if is_single else tensor

    return replace(sample, tensors={name: cast(tensor) for name, tensor in sample.tensors.items()})


def _all_samples(op: Any, dtype: torch.dtype, seed: int) -> list[Sample]:
    """Making a sample may take an op that the host lacks in half precision. Those of float32 are then rounded."""
    try:
        return list(samples_of(op, dtype, seed))
    except Exception:
        if dtype == torch.float32:
            raise
    return [_rounded(sample, dtype) for sample in samples_of(op, torch.float32, seed)]


def _as_meant(name: str, op: Any, sample: Sample) -> Sample:
    """Returns the sample with a valid input, and with only the results that have a gradient."""
    if name in SYMMETRIC:
        matrix = sample.tensors["input"].detach()
        sample = replace(sample, tensors=sample.tensors | {"input": (matrix + matrix.mT).requires_grad_()})
    if count := DIFFERENTIATED_RESULTS.get(op.name):
        whole = sample.call
        sample = replace(sample, call=lambda *arguments: tuple(whole(*arguments))[:count])
    return sample


# A worker keeps the samples of every op and dtype for one seed, since the ops take turns.
@lru_cache(maxsize=2048)
def chosen_samples(name: str, dtype: str, seed: int) -> dict[int, Sample]:
    """Returns the samples to examine, by their place in OpInfo's list. Each has something to differentiate."""
    op = differentiable_ops()[name]
    every = _all_samples(op, getattr(torch, dtype), seed)
    usable = [
        number
        for number, sample in enumerate(every)
        if _elements(sample.trained.values()) and _elements(sample.tensors.values()) <= MOST_ELEMENTS
    ]
    return {number: _as_meant(name, op, every[number]) for number in evenly(usable, MOST_SAMPLES[dtype])}


def fullest_first(samples: dict[int, Sample]) -> list[int]:
    """Orders the numbers by how much each sample can show: by its smallest differentiated input, and then by all."""

    def fullness(number: int) -> tuple[int, int]:
        sizes = [tensor.numel() for tensor in samples[number].trained.values()]
        return min(sizes), sum(sizes)

    return sorted(samples, key=fullness, reverse=True)


def scaled(sample: Sample, level: str) -> Sample:
    changed = {name: (t.detach() * SCALES[level]).requires_grad_() for name, t in sample.trained.items()}
    return replace(sample, tensors=sample.tensors | changed)


def is_batch_of_systems(sample: Sample, rhs: str) -> bool:
    """Returns whether a solver's sample has one batch dimension, square matrices, and a right-hand side for each."""
    matrices = [tensor for name, tensor in sample.tensors.items() if name != rhs and tensor.is_floating_point()]
    is_square = all(tensor.dim() == 3 and tensor.shape[1] == tensor.shape[2] > 1 for tensor in matrices)
    return is_square and sample.tensors[rhs].dim() == 3 and all(tensor.numel() for tensor in sample.tensors.values())


def with_shared_rhs(sample: Sample, rhs: str) -> Sample:
    """Gives a solver n systems of size n, and one n × n right-hand side. OpInfo has no such sample.

    That shape could also be n vectors, one for each system, and the derivative must read it as the forward does.
    """
    size = next(tensor for name, tensor in sample.tensors.items() if name != rhs).shape[-1]

    def repeated(tensor: Tensor, dim: int) -> Tensor:
        return tensor.index_select(dim, torch.arange(size) % tensor.shape[dim])

    def resized(name: str, tensor: Tensor) -> Tensor:
        return repeated(repeated(tensor[0], 0), 1) if name == rhs else repeated(tensor, 0)

    tensors = {name: resized(name, t.detach()).requires_grad_(t.requires_grad) for name, t in sample.tensors.items()}
    return replace(sample, tensors=tensors)


def is_in_declared_domain(op: Any, sample: Sample) -> bool:
    """OpInfo declares a domain only for ops of one argument."""
    low, high = getattr(op, "domain", (None, None))
    return op.name not in NOT_SCALED and all(
        (low is None or bool((tensor > low).all())) and (high is None or bool((tensor < high).all()))
        for tensor in sample.trained.values()
    )
