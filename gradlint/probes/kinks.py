"""Draws that keep away from kinks and ties, where sound kernels may choose different subgradients.

Their values are exact in float16 and in bfloat16, so rounding an input cannot move it back onto one.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from gradlint.call.draws import Shape


# `distinct` repeats a value this far apart along any one dimension, by the number of spatial dimensions. They are
# primes, so that an index which wraps at a power of two reads another value.
PERIODS = {1: 4093, 2: 61, 3: 13}


def off_integers(shape: Shape, generator: Generator, std: float = 1.0, shift: float = 1 / 16) -> Tensor:
    """Draws roughly normal values, each `shift` above a multiple of 1/8."""
    import torch

    return (torch.randn(shape, generator=generator) * std * 8).floor().clamp(-63, 62) / 8 + shift


def distinct(shape: Shape, generator: Generator, period: int) -> Tensor:
    """Draws feature maps in which no window of up to `period` a side holds a value twice."""
    import torch

    tile = torch.Size(min(extent, period) for extent in shape[2:])
    cells = tile.numel()
    rank = torch.rand(*shape[:2], cells, generator=generator).argsort(-1).view(*shape[:2], *tile)
    # Each rank names a sign, one of bfloat16's 128 mantissas, and an exponent.
    step = rank // 2 * max(1, 1024 // cells)
    values = (1 - rank % 2 * 2) * (1 - step % 128 / 256) * 2.0 ** (2 - step // 128)
    for dim in range(2, len(shape)):
        values = values.index_select(dim, torch.arange(shape[dim]) % period)
    return values


def peaks(shape: Shape, generator: Generator, count: int = 1) -> Tensor:
    """Draws normal values, and puts `count` larger ones that differ from each other in each row."""
    import torch

    where = torch.rand(shape, generator=generator).topk(count).indices
    heights = 4 + torch.arange(count) / 4 + torch.randint(8, (*shape[:-1], 1), generator=generator) / 32
    return torch.randn(shape, generator=generator).clamp(-3, 3).scatter(-1, where, heights)
