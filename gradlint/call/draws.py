"""Distributions of input values. Each draws on the host, from the generator that it is given."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Generator, Tensor

Shape = tuple[int, ...]


def normal(shape: Shape, generator: Generator, mean: float = 0.0, std: float = 1.0) -> Tensor:
    import torch

    return torch.randn(shape, generator=generator) * std + mean


def uniform(shape: Shape, generator: Generator, low: float = 0.0, high: float = 1.0) -> Tensor:
    import torch

    return torch.rand(shape, generator=generator) * (high - low) + low


def half_zeros(shape: Shape, generator: Generator) -> Tensor:
    """Draws values like those that follow a ReLU."""
    import torch

    return torch.randn(shape, generator=generator).relu()


def integers(shape: Shape, generator: Generator, high: int, low: int = 0) -> Tensor:
    import torch

    return torch.randint(low, high, shape, generator=generator)
