"""Embedding and embedding bag, in the signatures of the aten ops that they replace."""

import torch
from torch import Tensor

from gradlint.native.formats import accumulator
from gradlint.native.launch import dense, launch, output, require_shape
from gradlint.native.placement import kernel
from gradlint.torch_private import assert_on_device

SUM, MEAN, MAX = range(3)
# Positions in one partial sum.
_BLOCK = 64
_LONGEST_MAX_BAG = 1 << 24


@kernel()
def embedding(weight: Tensor, indices: Tensor) -> Tensor:
    rows, columns = _table_shape(weight)
    flat = _checked(indices, rows, "indices", IndexError)
    gathered = output(weight.new_empty((*indices.shape, columns)))
    launch("EmbeddingForward", weight, gathered.numel(), weight.contiguous(), flat, gathered, len(flat), columns)
    return gathered


@kernel()
def embedding_backward(grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool) -> Tensor:
    grad = grad.reshape(indices.numel(), grad.shape[-1])
    return _sum_by_row(grad, _checked(indices, rows, "indices", IndexError), rows, padding, by_frequency)


@kernel()
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = SUM,
    sparse: bool = False,
    factors: Tensor | None = None,
    include_last_offset: bool = False,
    padding: int = -1,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, each position's bag, each bag's size, and in MAX mode the row that each maximum came from."""
    rows, columns = _table_shape(weight)
    if indices.dim() not in (1, 2) or offsets.dim() != 1:
        raise RuntimeError(
            f"indices must be 1-D or 2-D and offsets 1-D, but got {indices.dim()}-D and {offsets.dim()}-D"
        )
    if mode not in (SUM, MEAN, MAX) or (factors is not None and mode != SUM):
        raise RuntimeError("embedding_bag: mode must be sum, mean or max, and sum if there are per_sample_weights")
    if mode == MAX and rows >= 2**31:
        raise RuntimeError(f"embedding_bag: max mode takes a table of fewer than 2**31 rows, but got {rows}")
    flat = _checked(indices, rows, "indices")
    positions = len(flat)
    require_shape("per_sample_weights", factors, (positions,))
    begins = _bag_begins(offsets, positions, include_last_offset, _LONGEST_MAX_BAG if mode == MAX else positions)
    bags = len(begins)
    pooled = output(weight.new_empty((bags, columns)))
    bag_of, sizes = flat.new_empty(positions) if bags else flat.new_zeros(positions), flat.new_empty(bags)
    winners = output(flat.new_empty((bags, columns if mode == MAX else 0), dtype=torch.int32))
    inputs = (weight.contiguous(), flat, begins, dense(factors, accumulator(weight.dtype)))
    shape = (positions, bags, columns, padding, mode)
    launch("BagForward", weight, (positions + bags) * columns, *inputs, pooled, bag_of, sizes, winners, *shape)
    return pooled, bag_of, sizes, winners


@kernel()
def embedding_bag_backward(
    grad: Tensor,
    indices: Tensor,
    bag_of: Tensor,
    sizes: Tensor,
    winners: Tensor,
    rows: int,
    by_frequency: bool,
    mode: int,
    factors: Tensor | None,
    padding: int = -1,
) -> Tensor:
    bags, columns = grad.shape
    if bags == 0:
        return grad.new_zeros((rows, columns))
    flat = _checked(indices, rows, "indices")
    require_shape("offset2bag", bag_of, flat.shape)
    require_shape("per_sample_weights", factors, flat.shape)
    used_sizes, used_winners = sizes[:bags] if mode == MEAN else None, winners if mode == MAX else None
    require_shape("bag_size", used_sizes, (bags,))
    require_shape("maximum_indices", used_winners, grad.shape)
    terms = (
        _checked(bag_of, bags, "offset2bag"),
        dense(used_sizes, torch.int64),
        dense(used_winners, torch.int32),
        dense(factors, accumulator(grad.dtype)),
    )
    return _sum_by_row(grad, flat, rows, padding, by_frequency, terms)


@kernel()
def embedding_bag_factor_backward(
    grad: Tensor, weight: Tensor, indices: Tensor, bag_of: Tensor, padding: int
) -> Tensor:
    """The gradient of per_sample_weights, in the accumulator's dtype."""
    rows, columns = _table_shape(weight)
    flat = _checked(indices, rows, "indices")
    require_shape("grad", grad, (len(grad), columns))
    require_shape("offset2bag", bag_of, flat.shape)
    result = grad.new_zeros(len(flat), dtype=accumulator(grad.dtype))
    if len(grad):
        inputs = (grad.contiguous(), dense(weight, grad.dtype), flat, _checked(bag_of, len(grad), "offset2bag"))
        launch("BagFactorBackward", grad, len(flat) * columns, *inputs, result, len(flat), columns, padding)
    return result


def group_by_counting(indices: Tensor, rows: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """The positions in the stable order of their indices, and where each row's run begins in that order."""
    order, starts = torch.empty_like(indices), indices.new_empty(rows + 1)
    launch("GroupByIndex", like, 0, indices, order, starts, len(indices), rows)
    return order, starts


def group_by_sorting(indices: Tensor, rows: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """The same in parallel, for a GPU."""
    ordered, order = torch.sort(indices.int() if rows < 2**31 else indices, stable=True)
    return order, torch.searchsorted(ordered, torch.arange(rows + 1, dtype=ordered.dtype, device=like.device))


def _sum_by_row(
    grad: Tensor,
    indices: Tensor,
    rows: int,
    padding: int,
    by_frequency: bool,
    bag_terms: tuple[Tensor | None, ...] = (None,) * 4,
) -> Tensor:
    positions, columns = len(indices), grad.shape[1]
    grad_weight = output(grad.new_empty((rows, columns)))
    order, starts = (group_by_counting if grad.is_cpu else group_by_sorting)(indices, rows, grad)
    partials = grad.new_empty((positions // _BLOCK, columns), dtype=accumulator(grad.dtype))
    terms = (grad.contiguous(), indices, order, *bag_terms, partials, positions, columns, padding, _BLOCK)
    if positions >= _BLOCK:
        launch("EmbeddingPartials", grad, positions * columns, *terms)
    launch("EmbeddingBackward", grad, (positions + rows) * columns, *terms, starts, grad_weight, rows, by_frequency)
    return grad_weight


def _table_shape(weight: Tensor) -> torch.Size:
    if weight.dim() != 2:
        raise RuntimeError("'weight' must be 2-D")
    return weight.shape


def _checked(indices: Tensor, limit: int, name: str, error: type[Exception] = RuntimeError) -> Tensor:
    """Flat int64 values, all in [0, limit)."""
    if indices.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(f"Expected {name} to have dtype int64 or int32, but got {indices.dtype}")
    flat = indices.reshape(-1).long().contiguous()
    if len(flat):
        low, high = torch.aminmax(flat)
        if not flat.is_cpu:
            assert_on_device((low >= 0) & (high < limit))
        elif int(low) < 0 or int(high) >= limit:
            raise error(f"index out of range in self: {name} span {int(low)} to {int(high)}, outside [0, {limit})")
    return flat


def _bag_begins(offsets: Tensor, positions: int, include_last_offset: bool, longest: int) -> Tensor:
    begins = _checked(offsets, positions + 1, "offsets")
    if include_last_offset and len(begins) == 0:
        raise RuntimeError("include_last_offset: number of offsets should be at least 1")
    if len(begins):
        lengths = torch.diff(begins, append=begins.new_full((1,), positions))
        rules = {"offsets must start at 0 and never decrease": (begins[0] == 0) & (lengths.min() >= 0)}
        if include_last_offset:
            rules["with include_last_offset, the last offset must be the number of indices"] = lengths[-1] == 0
        if longest < positions:
            rules[f"a bag in max mode can hold at most {longest} indices"] = lengths.max() <= longest
        for rule, holds in rules.items():
            if not holds.is_cpu:
                assert_on_device(holds)
            elif not holds:
                raise RuntimeError(rule)
    return begins[:-1] if include_last_offset else begins
