"""Builds a covering array: a few rows in which every pair of levels, of any two factors, occurs."""

from __future__ import annotations

from functools import cache
from itertools import combinations, product


@cache
def covering_rows(counts: tuple[int, ...], covered: tuple[int, ...] = ()) -> list[tuple[int, ...]]:
    """Chooses rows greedily and deterministically. Factor i has `counts[i]` levels, and level 0 wins ties.

    With `covered`, these are the rows to add to an array that already covers so many levels of each factor.
    """
    factors = sorted(range(len(counts)), key=lambda factor: -counts[factor])
    missing = {
        (first, a, second, b): None
        for first, second in combinations(factors, 2)
        for a, b in product(range(counts[first]), range(counts[second]))
        if not covered or a >= covered[first] or b >= covered[second]
    }
    place = {factor: index for index, factor in enumerate(factors)}

    def pairs(row: dict[int, int], factor: int, level: int) -> list[tuple[int, int, int, int]]:
        return [(f, v, factor, level) if place[f] < place[factor] else (factor, level, f, v) for f, v in row.items()]

    rows = []
    while missing:
        first, a, second, b = next(iter(missing))
        del missing[first, a, second, b]
        row = {first: a, second: b}
        for factor in factors:
            if factor not in row:
                gains = [sum(map(missing.__contains__, pairs(row, factor, level))) for level in range(counts[factor])]
                level = gains.index(max(gains))
                for pair in pairs(row, factor, level):
                    missing.pop(pair, None)
                row[factor] = level
        rows.append(tuple(row[factor] for factor in range(len(counts))))
    return rows
