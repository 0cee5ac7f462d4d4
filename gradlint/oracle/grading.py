"""The tests that hold a tensor to its budget, and the status that follows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace

import torch
from torch.linalg import vector_norm

from gradlint.oracle import limits
from gradlint.oracle.budget import Budget
from gradlint.oracle.measure import drift
from gradlint.results import STATUSES, Status, Test

_SWAMPED = "rounding alone swamps it at this precision"


@dataclass(frozen=True)
class Grade:
    status: Status
    excess: float | None
    # The test that set the status, and the largest error that passes it.
    test: Test | None = None
    limit: float | None = None
    # Past its budget, but within what crossing a nearby kink would do.
    ill_conditioned: bool = False
    # Why the status is `skip`.
    reason: str = ""


def status_of(excess: float, error: float) -> Status:
    if excess <= limits.PASS:
        return "pass"
    return "fail" if excess > limits.FAIL or error >= limits.FAIL_ERROR else "warn"


def _graded(test: Test, error: float, budget: float, size: float) -> Grade:
    return Grade(
        status_of(error / budget, error / size if size else math.inf), error / budget, test, limits.PASS * budget
    )


def _row_test(budget: Budget) -> Iterator[Grade]:
    measure, allowed = budget.measure, budget.allowed.rows
    errors, sizes = measure.error.rows, measure.size.rows
    if errors is None or sizes is None or allowed is None or not (wrong := errors > limits.ROW_ERROR * sizes).any():
        return
    least = max(limits.FINEST * measure.size.norm, budget.underflow.norm)
    # A row that cancels to nearly zero keeps a rounding of its terms, which are like those of other rows.
    grown = measure.got_rows[wrong] > errors[wrong] / 2
    floors = torch.where(grown, max(least, limits.floor(budget.unit) * measure.size.norm), errors.new_tensor(least))
    budgets = allowed[wrong].maximum(floors / math.sqrt(errors.numel()))
    worst = (errors[wrong] / budgets).argmax()
    yield _graded("row", float(errors[wrong][worst]), float(budgets[worst]), 0.0)


def _tests(budget: Budget) -> Iterator[Grade]:
    measure = budget.measure
    error, size = measure.error, measure.size
    yield _graded("norm", error.norm, budget.allowed.norm, size.norm)
    yield _graded("peak", error.peak, budget.allowed.peak, size.peak)
    if budget.is_zero:
        return
    yield from _row_test(budget)
    if budget.lost is not None:
        values, allowed = torch.broadcast_tensors(measure.reference[budget.lost].abs(), budget.lost_allowed)
        worst = (values / allowed).argmax()
        yield _graded("zero", float(values[worst]), float(allowed[worst]), 0.0)
    slope = max(budget.tilt, 2 * budget.unit / limits.PASS)
    tilted = error.norm > limits.PASS * slope * size.norm and abs(measure.tilt) > limits.PASS * slope
    if tilted and measure.spread >= limits.SLOPE_ELEMENTS and size.norm >= budget.terms / 4:
        yield _graded("slope", abs(measure.tilt), slope, 1.0)


def _worst_test(budget: Budget) -> Grade:
    """A zero's excess has no bound, so it counts only where the other tests find less."""
    return min(_tests(budget), key=lambda test: (STATUSES.index(test.status), test.test == "zero", -(test.excess or 0)))


def _beyond_noise(budget: Budget) -> bool:
    """Many elements or terms agree on an error that dwarfs the ideal run's. No rounding or kink does that."""
    measure, reference = budget.measure, budget.reference
    if budget.allowed.norm >= limits.FAIL_ERROR * measure.size.norm:
        return False
    # Over this many half-precision terms, the ideal run has crossed its share of kinks already.
    many = reference.terms_per_element(measure.reference.numel()) >= limits.MANY_TERMS
    if many and reference.is_half and measure.error.norm > 4 * limits.PASS * budget.allowed.norm:
        return True
    gross = measure.error.norm > limits.ROW_ERROR * measure.size.norm or budget.scaled
    # Elements of one size are most likely one value many times over, which agree on any rounding.
    return gross and limits.SLOPE_ELEMENTS <= measure.spread < measure.reference.numel() - 0.5


def _vacuous(budget: Budget) -> bool:
    """Zeros would pass too, and the tensor passes only for how little its precision can resolve."""
    measure = budget.measure
    if budget.vanishes or limits.PASS * budget.allowed.norm < measure.size.norm:
        return False
    near = limits.PASS * max(limits.floor(budget.unit) * budget.magnitude.norm, budget.underflow.norm)
    if measure.error.norm <= near:
        return False
    moved = drift(measure.reference, measure.in_run(budget.reference.ideal))
    # An ideal run that is far worse than the real one is no model of it, and vouches for nothing.
    ideal = float(vector_norm(moved))
    most = min(limits.AS_GOOD_AS_IDEAL * ideal, limits.ROW_ERROR * measure.size.norm)
    return (
        not ideal / limits.PASS <= measure.error.norm <= most and float(vector_norm(measure.difference - moved)) > near
    )


def _is_large(budget: Budget) -> bool:
    return not budget.is_zero and budget.measure.error.norm > limits.ABSORBED * budget.measure.size.norm


def passes_unrounded(budget: Budget) -> bool:
    """Without the allowance of any rounded run."""
    for add in (budget.add_drift, budget.add_cancellation):
        if _worst_test(budget).status == "pass":
            return True
        add()
    return _worst_test(budget).status == "pass"


def grade(budget: Budget) -> Grade:
    """Widens the budget term by term, cheapest first, for as long as the tensor has not passed."""
    measure = budget.measure
    if measure.shared_nan and budget.reference.custom_backward_makes_nan:
        measure.nan += measure.shared_nan
    if measure.nan or measure.inf:
        return Grade("fail", None)
    if measure.undefined:
        return Grade("skip", None, reason="the exact result is not finite, or does not fit the dtype")
    found = _worst_test(budget)
    for add in (
        budget.add_drift,
        budget.add_cancellation,
        budget.add_rounding,
        budget.add_absorption,
        budget.add_noise,
    ):
        if found.status == "pass":
            break
        if add == budget.add_noise and _beyond_noise(budget):
            return found
        add()
        found = _worst_test(budget)
        if add == budget.add_absorption and found.status == "pass" and _is_large(budget):
            return Grade("skip", found.excess, reason=_SWAMPED)
    if found.status == "pass" and measure.shared_nan:
        return Grade("skip", found.excess, reason=f"{measure.shared_nan:,} of its elements are NaN, in float64 too")
    if found.status == "pass":
        swamped = Grade("skip", found.excess, reason=_SWAMPED)
        return swamped if _vacuous(budget) else found
    with_kinks = copy(budget)
    with_kinks.add_kinks()
    return replace(found, status="warn", ill_conditioned=True) if _worst_test(with_kinks).status == "pass" else found
