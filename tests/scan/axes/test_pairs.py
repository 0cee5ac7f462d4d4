from itertools import combinations
from math import prod

from hypothesis import given, settings
from hypothesis import strategies as st

from gradlint.scan.axes.pairs import covering_rows


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.integers(1, 6), min_size=2, max_size=7).map(tuple))
def test_every_pair_of_levels_occurs(counts):
    rows = covering_rows(counts)
    for first, second in combinations(range(len(counts)), 2):
        assert len({(row[first], row[second]) for row in rows}) == counts[first] * counts[second]
    assert len(rows) <= min(prod(counts), 3 * prod(sorted(counts)[-2:]))


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 5), st.integers(0, 1)), min_size=2, max_size=7))
def test_added_rows_complete_an_array_that_has_gained_levels(factors):
    before, after = tuple(count for count, _ in factors), tuple(map(sum, factors))
    added = covering_rows(after, before)
    for first, second in combinations(range(len(after)), 2):
        pairs = {(row[first], row[second]) for row in covering_rows(before) + added}
        assert len(pairs) == after[first] * after[second]
    assert all(any(level >= count for level, count in zip(row, before, strict=True)) for row in added)
