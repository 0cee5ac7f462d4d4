"""The tests that hold a tensor to its budget, and the status that follows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch.linalg import vector_norm

from gradlint.call.precision import is_8_bit
from gradlint.oracle import constants
from gradlint.oracle.compare.budget import Budget
from gradlint.results import STATUSES, Status, Test


@dataclass(frozen=True)
class Grade:
    status: Status
    excess: float | None
    # The test that set the status, and the largest error that passes it.
    test: Test | None = None
    limit: float | None = None
    # Why the status is `skip`.
    reason: str = ""
    # The exact tensor is only what is left of terms that cancel, so no ratio to it means anything.
    is_zero: bool = False


def status_of(excess: float, error: float) -> Status:
    if excess <= constants.PASS:
        return "pass"
    return "fail" if excess > constants.FAIL or error >= constants.FAIL_ERROR else "warn"


def _graded(test: Test, error: float, budget: float, size: float) -> Grade:
    """`size` is that of the exact values that `error` is measured on, or 0 where those are known to be far off."""
    excess = error / budget
    return Grade(status_of(excess, error / size if size else math.inf), excess, test, constants.PASS * budget)


def _row_test(budget: Budget) -> Iterator[Grade]:
    """Finds a small row that is wrong beside large ones."""
    measure, allowed = budget.measure, budget.allowed.rows
    errors, sizes = measure.error.rows, measure.size.rows
    if errors is None or sizes is None or allowed is None or not (wrong := errors > constants.ROW_ERROR * sizes).any():
        return
    # A row that cancels to nearly zero keeps a rounding of its terms, which are like those of the other rows.
    typical = measure.size.norm / math.sqrt(errors.numel())
    precision = budget.reference.call.precision
    share = constants.floor(precision.unit) if precision else constants.ACCUMULATION
    least = max(share * typical, budget.underflow * measure.got.shape[-1] ** 0.5)
    if precision:
        # Its rounding takes an activation across a kink in few rows, and the rounded runs do so in others.
        least = max(least, float(allowed.max()))
    budgets = allowed[wrong].clamp(min=least)
    worst = (errors[wrong] / budgets).argmax()
    yield _graded("row", float(errors[wrong][worst]), float(budgets[worst]), 0.0)


def _zero_test(budget: Budget) -> Iterator[Grade]:
    """Finds an element of a gradient that is exactly zero and should not be, however small it is."""
    measure = budget.measure
    if measure.part != "gradients" or (zeroed := measure.zeroed(constants.PASS * budget.least)) is None:
        return
    values, allowed = torch.broadcast_tensors(measure.reference[zeroed].abs(), budget.of_elements(zeroed))
    worst = (values / allowed).argmax()
    yield _graded("zero", float(values[worst]), float(allowed[worst]), 0.0)


def _slope_test(budget: Budget) -> Iterator[Grade]:
    """Finds a constant factor that is too near 1 to stand out from the rounding of any one element."""
    measure = budget.measure
    if abs(measure.slope_error) > constants.PASS * budget.slope and measure.effective_count >= constants.SLOPE_ELEMENTS:
        yield _graded("slope", abs(measure.slope_error), budget.slope, 1.0)


def worst_test(budget: Budget) -> Grade:
    error, size = budget.measure.error, budget.measure.size
    grades = [
        _graded("norm", error.norm, budget.allowed.norm, size.norm),
        _graded("peak", error.peak, budget.allowed.peak, size.peak),
    ]
    if not budget.is_zero:
        grades += [*_row_test(budget), *_zero_test(budget), *_slope_test(budget)]
    # The excess of a zero has no bound, so it counts only where the other tests find less.
    return min(grades, key=lambda grade: (STATUSES.index(grade.status), grade.test == "zero", -(grade.excess or 0)))


def _swamped(budget: Budget, found: Grade) -> Grade:
    error = budget.measure.relative_error
    gap = "not zero" if error is None else f"{100 * error:.3g}% off"
    return Grade("skip", found.excess, reason=f"it is {gap}, but rounding alone can move it as far")


def grade(budget: Budget, at_floor: Grade | None = None) -> Grade:
    """Adds rounded runs to the budget for as long as the tensor has not passed. `at_floor` is its test before any."""
    measure = budget.measure
    if measure.nan or measure.inf:
        return Grade("fail", None)
    if measure.undefined:
        return Grade("skip", None, reason="the exact result is not finite, or does not fit the dtype")
    found, runs = at_floor or worst_test(budget), budget.reference.rounded_runs()
    precision = budget.reference.call.precision
    if precision and (is_8_bit(precision.coarsest) or precision.forward != precision.backward):
        for rounded in runs:
            budget.add(rounded)
        is_output = measure.part == "outputs" and bool(budget.reference.grad_outputs)
        budget.narrow(precision.forward if is_output else precision.coarsest)
        found = worst_test(budget)
    while found.status != "pass" and (run := next(runs, None)):
        budget.add(run)
        found = worst_test(budget)
    if found.status != "pass" and precision and budget.is_rare_rounding():
        return _swamped(budget, found)
    if found.status != "pass":
        # A warning says that precision is being lost. More loss than was declared breaks the declaration.
        return replace(found, status="fail") if precision else found
    if measure.shared_nan:
        return Grade("skip", found.excess, reason=f"{measure.shared_nan:,} of its elements are NaN, in float64 too")
    error = measure.error.norm
    if budget.reference.call.is_step:
        # An update that the weight's dtype cannot hold is lost in any kernel, and is reported by itself.
        nearest = measure.in_run(next(budget.reference.rounded_runs())) if budget.is_widened else measure.reference
        error = min(error, float(vector_norm(measure.got - nearest)))
    if budget.is_zero or error <= constants.largest_passing_error(budget.unit) * measure.size.norm:
        return found
    if budget.is_roundoff_of_terms():
        return replace(found, is_zero=True)
    return _swamped(budget, found)
