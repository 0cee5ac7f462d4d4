"""Embedding and embedding bag, in the signatures of the aten ops that they replace."""

import torch
from torch import Tensor

from gradlint.native import placement
from gradlint.native.formats import accumulator
from gradlint.native.formulas import embedding as formulas
from gradlint.native.indices import (
    group_by_counting,
    group_by_sorting,
    in_range,
    out_of_range,
    require_in_range,
    widened,
)
from gradlint.native.launch import dense, holds, launch, output, require_shape
from gradlint.native.placement import kernel

SUM, MEAN, MAX = range(3)
# One partial sum covers this many indices.
_BLOCK = 64


@kernel
def embedding(weight: Tensor, indices: Tensor) -> Tensor:
    rows, columns = _table_shape(weight)
    flat = widened(indices, "indices")
    positions = flat.numel()
    if not placement.is_compiled(weight):
        require_in_range(weight, IndexError, indices=(flat, rows))
        return weight.index_select(0, flat.flatten()).view(*indices.shape, columns)
    gathered = output(weight.new_empty(*indices.shape, columns))
    fields = (weight.contiguous(), flat, gathered, positions, rows, columns)
    if not launch("EmbeddingForward", weight, positions * columns, *fields):
        raise IndexError(out_of_range(flat, rows, "indices"))
    return gathered


@kernel
def embedding_backward(grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool) -> Tensor:
    if grad.dim() == 0 or grad.numel() != indices.numel() * grad.shape[-1]:
        raise RuntimeError(f"Expected a row of grad for each of {indices.numel()} indices, but got {list(grad.shape)}")
    flat = widened(indices, "indices")
    require_in_range(grad, IndexError, indices=(flat, rows))
    return _sum_by_row(grad, flat.numel(), flat, rows, padding, by_frequency)


@kernel
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    mode: int,
    factors: Tensor | None,
    include_last_offset: bool,
    padding: int,
    with_bag_of: bool = True,
    with_sizes: bool = True,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Returns the output, each index's bag and each bag's size if asked, and in MAX mode the row of each maximum.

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
    if factors is not None:
        require_shape("per_sample_weights", factors, (positions,))
        factors = dense(factors, accumulator(weight.dtype))
    if not placement.is_compiled(weight):
        results = _bag_by_formula(weight, flat.flatten(), bounds, bags, mode, factors, padding)
        return results[0], results[1] if with_bag_of else None, results[2] if with_sizes else None, results[3]
    pooled, sizes = output(weight.new_empty(bags, columns)), flat.new_empty(bags) if with_sizes else None
    bag_of = (flat.new_empty if bags else flat.new_zeros)(positions) if with_bag_of else None
    winners = output(flat.new_empty(bags, columns, dtype=torch.int32)) if mode == MAX else None
    tensors = (weight.contiguous(), flat, bounds, factors, pooled, bag_of, sizes, winners)
    shape = (positions, bounds.numel(), bags, rows, columns, padding, mode)
    accepted = launch("BagForward", weight, (positions + bags) * max(columns, 1), *tensors, *shape)
    # With no bags the kernel reads no offsets, so they are checked here.
    if not accepted or (not bags and bounds.any()):
        raise _refusal(flat, bounds, rows)
    return pooled, bag_of, sizes, winners


def _bag_by_formula(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bags: int,
    mode: int,
    factors: Tensor | None,
    padding: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    is_valid = torch.cat([_in_order(offsets, len(indices)), in_range(indices, len(weight))])
    if not holds(is_valid, "embedding_bag: an index is out of range, or the offsets are out of order"):
        raise _refusal(indices, offsets, len(weight))
    bag_of, targets, sizes = formulas.bags_of(indices, offsets, bags, padding)
    if mode == MAX:
        pooled, winners = formulas.bag_maxima(weight, indices, targets, sizes)
    else:
        pooled = formulas.bag_sums(weight, indices, targets, bags, factors, sizes if mode == MEAN else None)
        winners = None
    return pooled, bag_of, sizes, winners


def _in_order(offsets: Tensor, positions: int) -> Tensor:
    return torch.cat([offsets[:1] == 0, offsets[:-1] <= offsets[1:], offsets[-1:] <= positions])


def _refusal(indices: Tensor, offsets: Tensor, rows: int) -> RuntimeError:
    if _in_order(offsets, indices.numel()).all():
        return RuntimeError(out_of_range(indices, rows, "indices"))
    return RuntimeError(f"offsets must start at 0, never decrease, and not pass the {indices.numel()} indices")


@kernel
def embedding_bag_backward(
    grad: Tensor,
    indices: Tensor,
    bag_of: Tensor,
    sizes: Tensor | None,
    winners: Tensor | None,
    rows: int,
    by_frequency: bool,
    mode: int,
    factors: Tensor | None,
    padding: int = -1,
) -> Tensor:
    bags, columns = grad.shape
    if bags == 0:
        return grad.new_zeros((rows, columns))
    flat, bag_of = _places(grad, indices, bag_of, rows)
    require_shape("per_sample_weights", factors, (flat.numel(),))
    if (mode == MEAN and sizes is None) or (mode == MAX and winners is None):
        raise RuntimeError("embedding_bag: mean mode needs bag_size, and max mode needs maximum_indices")
    used_sizes = sizes[:bags] if sizes is not None and mode == MEAN else None
    used_winners = winners if mode == MAX else None
    require_shape("bag_size", used_sizes, (bags,))
    require_shape("maximum_indices", used_winners, grad.shape)
    terms = (
        bag_of,
        dense(used_sizes, torch.int64),
        dense(used_winners, torch.int32),
        dense(factors, accumulator(grad.dtype)),
    )
    return _sum_by_row(grad, bags, flat, rows, padding, by_frequency, terms)


@kernel
def embedding_bag_factor_backward(
    grad: Tensor, weight: Tensor, indices: Tensor, bag_of: Tensor, padding: int
) -> Tensor:
    """Returns the gradient of per_sample_weights, in the dtype that sums are kept in."""
    rows, columns = _table_shape(weight)
    bags, positions = len(grad), indices.numel()
    require_shape("grad", grad, (bags, columns))
    flat, bag_of = _places(grad, indices, bag_of, rows)
    if not placement.is_compiled(grad):
        return formulas.factor_gradient(grad, weight, flat.flatten(), bag_of, padding)
    result = grad.new_empty(positions, dtype=accumulator(grad.dtype))
    fields = (grad.contiguous(), dense(weight, grad.dtype), flat, bag_of, result, positions, bags, columns, padding)
    launch("BagFactorBackward", grad, positions * columns, *fields)
    return result


def _places(grad: Tensor, indices: Tensor, bag_of: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Checks each position's row of the table and its bag, and returns both widened."""
    require_shape("offset2bag", bag_of, (indices.numel(),))
    flat, bag_of = widened(indices, "indices"), widened(bag_of, "offset2bag")
    require_in_range(grad, RuntimeError, indices=(flat, rows), offset2bag=(bag_of, len(grad) + 1))
    return flat, bag_of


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
    if not placement.is_compiled(grad):
        matrix = grad.reshape(sources, columns)
        return formulas.table_gradient(matrix, indices.flatten(), rows, padding, by_frequency, *bag_terms)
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
