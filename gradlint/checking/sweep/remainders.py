"""Finds the block size behind a fault that shows only where a dimension ends in part of a block."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gradlint.results import Result

_BLOCKS = (4, 8, 16, 32, 64, 128, 256)
# Fewer distinct lengths than this may share a remainder by chance.
_LEAST_LENGTHS = 4


def remainder(findings: Sequence[Result], at_length: Callable[[str, int], Result]) -> str:
    """Returns a phrase such as "only where x.shape[1] is not a multiple of 64", or "" if there is no such rule.

    `at_length` runs one of the failing cases with one size changed.
    """
    for name in findings[0].params:
        failing = {length for result in findings if isinstance(length := result.params.get(name), int)}
        for block in _BLOCKS if len(failing) >= _LEAST_LENGTHS else ():
            is_possible = all(length % block for length in failing)
            passes_whole = is_possible and all(at_length(name, count * block).status == "pass" for count in (1, 3))
            if passes_whole and at_length(name, block + block // 2).is_finding:
                return f"only where {name} is not a multiple of {block}"
    return ""
