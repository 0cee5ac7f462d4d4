"""Decides whether one tensor is clearly worse than the same tensor in earlier results."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from gradlint.results import FINDINGS, GARBAGE_ERROR, Cause, Comparison

# A figure is clearly worse once it has grown by this factor.
CLEARLY = 4.0
# From this relative error up, nothing of the right answer is left.
WHOLLY_WRONG = 0.5


class Measurement(NamedTuple):
    """One tensor of a result, with the cause that the result names."""

    tensor: Comparison
    cause: str | None

    @property
    def error(self) -> float:
        """The relative error, which is infinite for a NaN or an Inf, and 0 where the exact result is zero."""
        return inf if self.tensor.nan or self.tensor.inf else self.tensor.error or 0

    @property
    def is_wholly_wrong(self) -> bool:
        return self.tensor.status in FINDINGS and self.error >= WHOLLY_WRONG

    @property
    def is_erratic(self) -> bool:
        """Whether it comes from a race or from unwritten memory, so that each run gives another error."""
        if self.cause == Cause.VARIES_BETWEEN_RUNS:
            return self.tensor.status in FINDINGS
        return self.is_wholly_wrong and (self.cause == Cause.GARBAGE_VALUES or GARBAGE_ERROR < self.error < inf)


def has_grown(now: Measurement, before: Measurement, same_budget: bool) -> bool:
    """Returns whether `now`, a tensor that warns or fails, is clearly worse than `before`.

    The relative error decides, because it does not depend on the oracle's budget. The excess does depend on it,
    so it is used only with `same_budget`, where it shows a fault in too few elements to move the norm.
    """
    if inf in (now.error, before.error):
        return now.error > before.error
    excess_grew = same_budget and (now.tensor.excess or inf) > CLEARLY * (before.tensor.excess or 0)
    if now.tensor.error is None or before.tensor.error is None:
        # The exact result is zero, so there is no relative error.
        return excess_grew if same_budget else before.tensor.status not in FINDINGS
    # Zeros have an error of only 1, which is less than four times that of many a known fault.
    became_zeros = now.tensor.ratio == 0 and before.tensor.ratio != 0
    return became_zeros or now.error > CLEARLY * before.error or (excess_grew and now.error > before.error)


def is_known_garbage(now: Measurement, in_case: Sequence[Measurement], in_kernel: Sequence[Measurement]) -> bool:
    """Returns whether `now` is more of the garbage that was seen before, in its case or in another of its kernel."""
    if any(before.is_erratic for before in in_case):
        return True
    seen_in_kernel = any(before.is_erratic for before in in_kernel)
    was_wholly_wrong = any(before.is_wholly_wrong for before in in_case)
    if now.is_erratic:
        return seen_in_kernel or was_wholly_wrong
    return seen_in_kernel and (was_wholly_wrong or now.error == inf)
