"""Checks and groups the indices of a table. `like` is any floating-point tensor on their device."""

import torch
from torch import Tensor

from gradlint.native import placement
from gradlint.native.launch import holds, launch


def widened(indices: Tensor, name: str) -> Tensor:
    """Returns the indices as a contiguous int64 tensor, which a kernel reads as one row."""
    if indices.dtype == torch.int64:
        return indices.contiguous()
    if indices.dtype != torch.int32:
        raise RuntimeError(f"Expected {name} to have dtype int64 or int32, but got {indices.dtype}")
    return indices.long().contiguous()


def require_in_range(like: Tensor, error: type[Exception], **named: tuple[Tensor, int]) -> None:
    """Takes pairs of widened indices and a limit, and raises `error` unless each index is in [0, limit)."""
    if placement.is_compiled(like):
        accepted = all(
            launch("CheckRange", like, flat.numel(), flat, flat.numel(), limit) for flat, limit in named.values()
        )
    else:
        accepted = holds(torch.cat([in_range(*pair) for pair in named.values()]), "index out of range in self")
    if not accepted:
        name, pair = next((name, pair) for name, pair in named.items() if not in_range(*pair).all())
        raise error(out_of_range(*pair, name))


def in_range(indices: Tensor, limit: int) -> Tensor:
    return ((indices >= 0) & (indices < limit)).flatten()


def out_of_range(indices: Tensor, limit: int, name: str) -> str:
    return f"index out of range in self: {name} span {int(indices.min())} to {int(indices.max())}, outside [0, {limit})"


def group_by_counting(indices: Tensor, rows: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the stable argsort of the indices, and the place in it where each row of the table begins."""
    order, starts = torch.empty_like(indices), indices.new_empty(rows + 1)
    launch("GroupByIndex", like, 0, indices, order, starts, indices.numel(), rows)
    return order, starts


def group_by_sorting(indices: Tensor, rows: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the same as `group_by_counting`, by a parallel sort that suits a GPU."""
    ordered, order = torch.sort((indices.int() if rows < 2**31 else indices).flatten(), stable=True)
    return order, torch.searchsorted(ordered, torch.arange(rows + 1, dtype=ordered.dtype, device=like.device))
