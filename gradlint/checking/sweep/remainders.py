"""Finds the block size behind a fault that shows only where a dimension ends in part of a block."""

from __future__ import annotations

from collections.abc import Sequence

from gradlint.results import Result

_BLOCKS = (2, 4, 8, 16, 32, 64, 128)
# Fewer distinct lengths than this may share a remainder by chance.
_LEAST_LENGTHS = 4


def _lengths(results: Sequence[Result], name: str) -> list[int]:
    return [length for result in results if isinstance(length := result.params.get(name), int)]


def remainder(findings: Sequence[Result], passes: Sequence[Result]) -> str:
    """Returns a phrase such as "wherever x.shape[1] is not a multiple of 64", or "" if the cases show no such rule."""
    for name in findings[0].params:
        failing, passing = set(_lengths(findings, name)), _lengths(passes, name)
        for block in _BLOCKS if len(failing) >= _LEAST_LENGTHS else ():
            whole = sum(length % block == 0 for length in passing)
            # The fault may be too faint to show at a few lengths, such as 1.
            if whole and all(length % block for length in failing) and len(passing) - whole < len(findings) / 2:
                return f"only where {name} is not a multiple of {block}"
    return ""
