"""Draws values with the statistics that a report keeps of a user's tensor. A reproducer prints these functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Generator, Tensor

Shape = tuple[int, ...]


def floats_like(
    shape: Shape, generator: Generator, mean: float, std: float, column_std: float, low: float, high: float
) -> Tensor:
    import torch

    noise, columns = (torch.randn(size, generator=generator, dtype=torch.float64) for size in (shape, shape[-1:]))
    return (mean + columns * column_std + noise * max(std**2 - column_std**2, 0) ** 0.5).clamp(low, high)


def indices_like(shape: Shape, generator: Generator, low: int, high: int, commonest: float, ascending: bool) -> Tensor:
    import torch

    values = torch.randint(low, high + 1, shape, generator=generator)
    beyond_chance = (commonest * (high - low + 1) - 1) / max(high - low, 1)
    values = values.masked_fill(torch.rand(shape, generator=generator) < beyond_chance, high).flatten()
    if ascending:
        values = values.sort().values
        values[-1:], values[:1] = high, low
    return values.view(shape)


def masked(
    shape: Shape, generator: Generator, draw: Callable[..., Tensor], value: float, whole_rows: int, share: float
) -> Tensor:
    """Puts `value` in `whole_rows` rows of a draw, and in this share of each other row, which keeps one element."""
    import torch

    values = draw(shape, generator).reshape(-1, shape[-1])
    order = torch.rand(values.shape, generator=generator).argsort(dim=-1)
    mask = (torch.rand(values.shape, generator=generator) < share) & (order > 0)
    mask[torch.randperm(len(mask), generator=generator)[:whole_rows]] = True
    return values.masked_fill(mask, value).view(shape)
