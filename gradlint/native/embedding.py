"""Embedding and embedding bag, in the signatures of the aten ops that they replace."""

import torch
from torch import Tensor

from gradlint.native.formats import accumulator
from gradlint.native.indices import checked, group_by_counting, group_by_sorting, out_of_range, widened
from gradlint.native.launch import dense, launch, output, require_shape
from gradlint.native.placement import kernel

SUM, MEAN, MAX = range(3)
# One partial sum covers this many indices.
_BLOCK = 64


@kernel()
def embedding(weight: Tensor, indices: Tensor) -> Tensor:
    rows, columns = _table_shape(weight)
    flat = widened(indices, "indices")
    positions = flat.numel()
    gathered = output(weight.new_empty(*indices.shape, columns))
    fields = (weight.contiguous(), flat, gathered, positions, rows, columns)
    if not launch("EmbeddingForward", weight, positions * columns, *fields):
        raise IndexError(out_of_range(flat, rows, "indices"))
    return gathered


@kernel()
def embedding_backward(grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool) -> Tensor:
    if grad.dim() == 0 or grad.numel() != indices.numel() * grad.shape[-1]:
        raise RuntimeError(f"Expected a row of grad for each of {indices.numel()} indices, but got {list(grad.shape)}")
    flat = checked(indices, rows, "indices", grad, IndexError)
    return _sum_by_row(grad, flat.numel(), flat, rows, padding, by_frequency)


@kernel()
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    mode: int,
    factors: Tensor | None,
    include_last_offset: bool,
    padding: int,
    with_bag_of: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the output, each index's bag, each bag's size, and in MAX mode the row that each maximum came from.

    `factors` are per_sample_weights. An included last offset ends the last bag, and any indices after it
    get the number of bags as their bag.
    """
    rows, columns = _table_shape(weight)
    if indices.dim() not in (1, 2) or offsets.dim() != 1:
        raise RuntimeError(
            f"indices must be 1-D or 2-D and offsets 1-D, but got {indices.dim()}-D and {offsets.dim()}-D"
        )
    if mode not in (SUM, MEAN, MAX) or (factors is not None and mode != SUM):
        raise RuntimeError("embedding_bag: mode must be sum, mean or max, and sum if there are per_sample_weights")
    if mode == MAX and rows >= 2**31:
        raise RuntimeError(f"embedding_bag: max mode takes a table of fewer than 2**31 rows, but got {rows}")
    flat, bounds = widened(indices, "indices"), widened(offsets, "offsets")
    positions, bags = flat.numel(), bounds.numel() - include_last_offset
    if bags < 0:
        raise RuntimeError("include_last_offset: number of offsets should be at least 1")
    require_shape("per_sample_weights", factors, (positions,))
    pooled, sizes = output(weight.new_empty(bags, columns)), flat.new_empty(bags)
    bag_of = (flat.new_empty if bags else flat.new_zeros)(positions if with_bag_of else 0)
    winners = output(flat.new_empty(bags, columns if mode == MAX else 0, dtype=torch.int32))
    inputs = (weight.contiguous(), flat, bounds, dense(factors, accumulator(weight.dtype)))
    results = (pooled, bag_of if with_bag_of else None, sizes, winners)
    shape = (positions, bounds.numel(), bags, rows, columns, padding, mode)
    accepted = launch("BagForward", weight, (positions + bags) * columns, *inputs, *results, *shape)
    # With no bags the kernel reads no offsets, so they are checked here.
    if not accepted or (not bags and bounds.any()):
        if bounds[0] != 0 or bounds[-1] > positions or (bounds[1:] < bounds[:-1]).any():
            raise RuntimeError(f"offsets must start at 0, never decrease, and not pass the {positions} indices")
        raise RuntimeError(out_of_range(flat, rows, "indices"))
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
    flat = checked(indices, rows, "indices", grad)
    require_shape("offset2bag", bag_of, (flat.numel(),))
    require_shape("per_sample_weights", factors, (flat.numel(),))
    used_sizes, used_winners = sizes[:bags] if mode == MEAN else None, winners if mode == MAX else None
    require_shape("bag_size", used_sizes, (bags,))
    require_shape("maximum_indices", used_winners, grad.shape)
    terms = (
        checked(bag_of, bags + 1, "offset2bag", grad),
        dense(used_sizes, torch.int64),
        dense(used_winners, torch.int32),
        dense(factors, accumulator(grad.dtype)),
    )
    return _sum_by_row(grad, bags, flat, rows, padding, by_frequency, terms)


@kernel()
def embedding_bag_factor_backward(
    grad: Tensor, weight: Tensor, indices: Tensor, bag_of: Tensor, padding: int
) -> Tensor:
    """Returns the gradient of per_sample_weights, in the dtype that sums are kept in."""
    rows, columns = _table_shape(weight)
    bags, positions = len(grad), indices.numel()
    require_shape("grad", grad, (bags, columns))
    require_shape("offset2bag", bag_of, (positions,))
    result = grad.new_empty(positions, dtype=accumulator(grad.dtype))
    places = checked(indices, rows, "indices", grad), checked(bag_of, bags + 1, "offset2bag", grad)
    fields = (grad.contiguous(), dense(weight, grad.dtype), *places, result, positions, bags, columns, padding)
    launch("BagFactorBackward", grad, positions * columns, *fields)
    return result


def _sum_by_row(
    grad: Tensor,
    sources: int,
    indices: Tensor,
    rows: int,
    padding: int,
    by_frequency: bool,
    bag_terms: tuple[Tensor | None, ...] = (None,) * 4,
) -> Tensor:
    positions, columns = indices.numel(), grad.shape[-1]
    grad_weight = output(grad.new_empty(rows, columns))
    order, starts = (group_by_counting if grad.is_cpu else group_by_sorting)(indices, rows, grad)
    partials = grad.new_empty(positions // _BLOCK, columns, dtype=accumulator(grad.dtype))
    terms = (grad.contiguous(), indices, order, *bag_terms, partials, positions, sources, columns, padding, _BLOCK)
    if positions >= _BLOCK:
        launch("EmbeddingPartials", grad, positions * columns, *terms)
    launch("EmbeddingBackward", grad, (positions + rows) * columns, *terms, starts, grad_weight, rows, by_frequency)
    return grad_weight


def _table_shape(weight: Tensor) -> torch.Size:
    if weight.dim() != 2:
        raise RuntimeError("'weight' must be 2-D")
    return weight.shape
