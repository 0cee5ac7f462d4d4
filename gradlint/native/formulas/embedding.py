"""Embedding and embedding bag, a chunk of columns at a time. Indices are flat, and have been checked.

A term that must not count, such as a padding index's, is added to a spare last row, which is then dropped. Multiplying
it by zero would spread an Inf or a NaN, and selecting the other terms would make the host wait for their number.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from gradlint.native.formats import accumulator
from gradlint.native.formulas.chunks import chunks, joined


def bags_of(indices: Tensor, offsets: Tensor, bags: int, padding: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each index's bag, the same with padding sent to the spare bag, and each bag's size without padding."""
    positions = len(indices)
    bag_of = (_counts(offsets, positions + 1).long().cumsum(0)[:positions] - 1).clamp(min=0)
    targets = bag_of.masked_fill(indices == padding, bags)
    return bag_of, targets, _counts(targets, bags + 1)[:bags].long()


def bag_sums(
    weight: Tensor, indices: Tensor, targets: Tensor, bags: int, factors: Tensor | None, divisors: Tensor | None
) -> Tensor:
    def terms(chunk: slice) -> Tensor:
        rows = weight[:, chunk].index_select(0, indices).to(accumulator(weight.dtype))
        return rows if factors is None else rows * factors[:, None]

    return _sum_by_target(weight, terms, targets, bags, divisors)


def bag_maxima(weight: Tensor, indices: Tensor, targets: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each bag's maxima, and the rows that they came from. The first of equal values wins."""
    positions, bags, columns = len(indices), len(sizes), weight.shape[1]
    if not positions:
        return weight.new_zeros(bags, columns), indices.new_zeros(bags, columns, dtype=torch.int32)
    places = torch.arange(positions, dtype=torch.int32 if positions < 2**31 else torch.int64, device=indices.device)
    firsts = places.new_full((bags + 1,), positions - 1).scatter_reduce_(0, targets, places, "amin")
    # No value is greater than a NaN, nor is a NaN greater than any. So it wins if it comes first, and never otherwise.
    nan_keys = torch.where(firsts.index_select(0, targets) == places, torch.inf, -torch.inf).float()[:, None]
    is_empty, maxima, winners = (sizes == 0)[:, None], [], []
    for chunk in chunks(columns, positions + bags):
        keys = weight[:, chunk].index_select(0, indices).to(accumulator(weight.dtype))
        keys, spread = torch.where(keys.isnan(), nan_keys, keys), targets[:, None].expand_as(keys)
        best = keys.new_full((bags + 1, keys.shape[1]), -torch.inf).scatter_reduce_(0, spread, keys, "amax")
        candidates = torch.where(keys == best.index_select(0, targets), places[:, None], positions - 1)
        chosen = places.new_full(best.shape, positions - 1).scatter_reduce_(0, spread, candidates, "amin")
        rows = indices[chosen[:bags].long()].masked_fill(is_empty, 0)
        maxima.append(weight[:, chunk].gather(0, rows).masked_fill(is_empty, 0))
        winners.append(rows.int())
    return joined(maxima, 1), joined(winners, 1)


def table_gradient(
    grad: Tensor,
    indices: Tensor,
    rows: int,
    padding: int,
    by_frequency: bool,
    bag_of: Tensor | None,
    sizes: Tensor | None,
    winners: Tensor | None,
    factors: Tensor | None,
) -> Tensor:
    """`grad` has a row for each bag or, without `bag_of`, for each index. `sizes` are for a mean, `winners` a max."""
    wide, bags, targets = accumulator(grad.dtype), len(grad), indices.masked_fill(indices == padding, rows)
    divisors = _counts(indices, rows) if by_frequency else None
    if bag_of is None:
        return _sum_by_target(grad, lambda chunk: grad[:, chunk].to(wide), targets, rows, divisors)
    targets, sources = targets.masked_fill(bag_of == bags, rows), bag_of.clamp(max=bags - 1)
    if winners is not None:  # a row that wins takes its bag's gradient once
        targets = targets.masked_fill(_repeats(targets, bag_of, rows), rows)
    if sizes is not None:
        factors = 1 / sizes.index_select(0, sources).to(wide)

    def terms(chunk: slice) -> Tensor:
        shares = grad[:, chunk].to(wide).index_select(0, sources)
        if winners is not None:
            return shares.masked_fill_(winners[:, chunk].index_select(0, sources) != indices[:, None], 0)
        return shares if factors is None else shares * factors[:, None]

    return _sum_by_target(grad, terms, targets, rows, divisors)


def factor_gradient(grad: Tensor, weight: Tensor, indices: Tensor, bag_of: Tensor, padding: int) -> Tensor:
    wide, bags, products = accumulator(grad.dtype), len(grad), []
    if not bags:
        return grad.new_zeros(len(indices), dtype=wide)
    for chunk in chunks(len(indices), grad.shape[1]):
        shares = grad.index_select(0, bag_of[chunk].clamp(max=bags - 1)).to(wide)
        products.append((shares * weight.index_select(0, indices[chunk]).to(wide)).sum(1))
    return joined(products).masked_fill((indices == padding) | (bag_of == bags), 0)


def _sum_by_target(
    like: Tensor, terms: Callable[[slice], Tensor], targets: Tensor, rows: int, divisors: Tensor | None
) -> Tensor:
    """Adds each row of the terms to its target, among `rows` rows with the columns and the dtype of `like`."""
    segments, owners = _segments(targets, rows)
    pieces = []
    for chunk in chunks(like.shape[1], len(targets) + rows):
        addends = terms(chunk)
        partials = addends.new_zeros(len(owners), addends.shape[1]).index_add_(0, segments, addends)
        sums = addends.new_zeros(rows + 1, addends.shape[1]).index_add_(0, owners, partials)[:rows]
        pieces.append((sums if divisors is None else sums / divisors.clamp(min=1)[:, None]).to(like.dtype))
    return joined(pieces, 1)


def _segments(targets: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Splits each target's terms into segments, and returns each term's segment and each segment's target.

    One running sum of a hot token's terms would drift. With n terms in all, neither sum here has much over √n.
    """
    count = len(targets)
    block = max(math.isqrt(count), 1)
    order = _stable_order(targets, rows)
    ordered = targets.gather(0, order)
    begins = (ordered != ordered.roll(1)) | (torch.arange(count, device=targets.device) % block == 0)
    numbers = begins.long().cumsum(0) - 1
    owners = targets.new_full((min(count, rows + count // block + 1),), rows).scatter_(0, numbers, ordered)
    return torch.empty_like(numbers).scatter_(0, order, numbers), owners


def _repeats(targets: Tensor, bag_of: Tensor, rows: int) -> Tensor:
    """Returns, for each position, whether an earlier one of its bag has the same target."""
    order = _stable_order(targets, rows)
    ordered, bags = targets.gather(0, order), bag_of.gather(0, order)
    is_same = (ordered[1:] == ordered[:-1]) & (bags[1:] == bags[:-1])
    return torch.zeros_like(targets, dtype=torch.bool).scatter_(0, order[1:], is_same)


def _stable_order(targets: Tensor, rows: int) -> Tensor:
    """Returns an order to `gather` by. XLA aborts if `index_select` is given the result of a sort."""
    return (targets.int() if rows < 2**31 else targets).sort(stable=True).indices


def _counts(values: Tensor, length: int) -> Tensor:
    """Returns how often each value occurs. `bincount` would make the host wait for the largest."""
    ones = torch.ones_like(values, dtype=torch.int32)
    return ones.new_zeros(length).index_add_(0, values, ones)
