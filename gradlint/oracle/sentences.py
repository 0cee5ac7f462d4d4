"""The phrases in which every route of the oracle says what is wrong with a tensor."""

from __future__ import annotations

from gradlint.results import Comparison


def non_finite_counts(found: Comparison) -> str:
    """Returns a phrase such as "3 NaN and 1 Inf"."""
    return " and ".join(f"{count:,} {kind}" for count, kind in ((found.nan, "NaN"), (found.inf, "Inf")) if count)


def how_wrong(ratio: float | None, error: float | None, truth: str, *, is_estimate: bool = False) -> str:
    """Returns what follows the tensor's name in a sentence. The figures are None where the truth is zero."""
    if ratio is None or error is None:
        return "should be zero, and is not"
    if not 0.5 < ratio < 2:
        return f"is {ratio:.3g} times the size of {truth}"
    return f"is {'about ' if is_estimate else ''}{100 * error:.3g}% off {truth}"
