"""The error budget of one tensor, and the status that follows from it.

The terms of a budget only ever widen it, so the dear ones are measured only while the tensor has not passed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch.linalg import vector_norm

from gradlint.oracle import limits
from gradlint.oracle.measure import Measure, Size
from gradlint.oracle.reference import Reference
from gradlint.oracle.run import Run
from gradlint.results import STATUSES, Status, Test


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


class Budget:
    def __init__(self, measure: Measure, reference: Reference) -> None:
        self.measure, self.reference = measure, reference
        self.step = max(limits.underflow_step(measure.dtype), limits.underflow_step(reference.dtype))
        count = measure.reference.numel()
        self.allowed = measure.size.times(limits.floor(self.unit)).at_least(
            Size(self.step * math.sqrt(count), self.step, None)
        )
        # The size of the terms that the tensor sums, and the least slope that rounding could explain.
        self.terms, self.magnitude = measure.size.norm, measure.size
        self.tilt = max(limits.FINEST, self.step * math.sqrt(count) / measure.size.norm if measure.size.norm else 0)
        self.vanishes = False
        # The elements of a gradient that are exactly zero and should not be, and a budget for each.
        least = max(limits.FINEST * measure.size.norm / math.sqrt(count or 1), self.step)
        self._lost = measure.lost(limits.PASS * least) if measure.part == "gradients" else None
        self._lost_allowed = torch.tensor(least, dtype=torch.float64).expand(
            0 if self._lost is None else int(self._lost.sum())
        )

    @property
    def unit(self) -> float:
        return max(self.reference.unit, limits.roundoff(self.measure.dtype))

    def _allow(self, drift: torch.Tensor) -> None:
        measure, size = self.measure, Size.of(drift)
        self.allowed = self.allowed.at_least(size)
        if measure.size.norm:
            self.tilt = max(self.tilt, abs(measure.along(drift)), size.norm / measure.size.norm / measure.spread**0.5)

    @property
    def is_zero(self) -> bool:
        """The reference is zero, give or take its own roundoff, so a ratio to it means nothing."""
        return self.vanishes or self.measure.size.norm <= limits.VANISHING * self.terms

    def _excuse_zeros(self, *runs: Run, share: float | None = None) -> None:
        """By a share of each element in other runs, or else by their drift and by the largest that they lose too."""
        for run in runs if self._lost is not None else ():
            other = self.measure.in_run(run)
            if share is None:
                lost = self.measure.reference.where(other == 0, 0.0).abs().max()
                allowed = self.measure.drift(run)[self._lost].abs().maximum(lost)
            else:
                allowed = other[self._lost].abs() * share
            self._lost_allowed = self._lost_allowed.maximum(allowed)

    def _add_drift(self) -> None:
        terms = max(self.reference.terms_per_element(self.measure.reference.numel()), self.reference.longest_dimension)
        share = min(terms * limits.DRIFT_PER_TERM, limits.DRIFT_CAP)
        self.allowed, self.tilt = self.allowed.at_least(self.measure.size.times(share)), max(self.tilt, share)

    def _add_rounding(self) -> None:
        self._allow(self.measure.drift(self.reference.ideal))
        self._excuse_zeros(self.reference.ideal)
        # Autocast and TF32 may have coarsened the unit.
        self.allowed = self.allowed.at_least(self.magnitude.times(limits.floor(self.unit)))

    def _add_cancellation(self) -> None:
        if self.measure.part == "gradients" or not self.reference.differentiated:
            terms = Size.of(self.measure.in_run(self.reference.flipped))
            self.terms, self.magnitude = terms.norm, self.magnitude.at_least(terms)
            self.allowed = self.allowed.at_least(terms.times(limits.floor(self.unit)))
        if self._lost is not None:
            self._excuse_zeros(self.reference.flipped, self.reference.unsigned, share=limits.floor(self.unit))

    def _add_noise(self) -> None:
        measure = self.measure
        up, down = (measure.drift(run) for run in self.reference.noisy)
        self._allow(torch.where(up.abs() < down.abs(), up, -down) * limits.NOISE_SHARE)
        self._excuse_zeros(*self.reference.noisy)
        seeds = self.reference.wide_grad_outputs.values()
        norm = math.hypot(*(float(vector_norm(seed)) for seed in seeds))
        rms = norm / math.sqrt(sum(seed.numel() for seed in seeds) or 1)
        # A gradient that is merely small keeps its digits under noise. One that is roundoff around zero does not.
        roundoff = measure.size.norm <= limits.PASS * float(vector_norm(up))
        if measure.part == "gradients" and roundoff and max(measure.size.norm, self.terms) < limits.VANISHING * rms:
            share = max(limits.ROUNDING * self.unit, limits.VANISHING_BUDGET)
            self.vanishes = True
            self.allowed = self.allowed.at_least(Size(share * norm, share * norm, None))

    def _add_kinks(self) -> None:
        self._excuse_zeros(*self.reference.rough)
        for run in (*self.reference.noisy, *self.reference.rough):
            self._allow(self.measure.drift(run) * limits.NOISE_SHARE)

    @cached_property
    def _wrong_rows(self) -> torch.Tensor | None:
        error, size = self.measure.error.rows, self.measure.size.rows
        if error is None or size is None:
            return None
        wrong = error > limits.ROW_ERROR * size
        return wrong if wrong.any() else None

    def _tests(self) -> Iterator[Grade]:
        measure, allowed = self.measure, self.allowed
        error, size = measure.error, measure.size
        yield _graded("norm", error.norm, allowed.norm, size.norm)
        yield _graded("peak", error.peak, allowed.peak, size.peak)
        if self.is_zero:
            return
        if self._wrong_rows is not None and error.rows is not None and allowed.rows is not None:
            least = max(limits.FINEST * size.norm, self.step * math.sqrt(measure.reference.numel()))
            errors = error.rows[self._wrong_rows]
            # A row that cancels to nearly zero keeps a rounding of its terms, which are like those of other rows.
            grown = vector_norm(measure.got[self._wrong_rows].double(), dim=-1) > errors / 2
            floors = torch.where(grown, max(least, limits.floor(self.unit) * size.norm), errors.new_tensor(least))
            budgets = allowed.rows[self._wrong_rows].maximum(floors / math.sqrt(error.rows.numel()))
            worst = (errors / budgets).argmax()
            yield _graded("row", float(errors[worst]), float(budgets[worst]), 0.0)
        if self._lost is not None:
            values = measure.reference[self._lost].abs()
            worst = (values / self._lost_allowed).argmax()
            yield _graded("zero", float(values[worst]), float(self._lost_allowed[worst]), 0.0)
        slope = max(self.tilt, 2 * self.unit / limits.PASS)
        tilted = error.norm > limits.PASS * slope * size.norm and abs(measure.tilt) > limits.PASS * slope
        if tilted and measure.spread >= limits.SLOPE_ELEMENTS and size.norm >= self.terms / 4:
            yield _graded("slope", abs(measure.tilt), slope, 1.0)

    def _grade(self) -> Grade:
        """The worst test. A zero's excess has no bound, so it counts only where the others find less."""
        tests = self._tests()
        return min(tests, key=lambda grade: (STATUSES.index(grade.status), grade.test == "zero", -(grade.excess or 0)))

    @cached_property
    def scaled(self) -> bool:
        """Once a constant factor is taken out, what is left is within the budget, and small beside the error."""
        measure = self.measure
        rest = math.sqrt(max(measure.error.norm**2 - (measure.tilt * measure.size.norm) ** 2, 0.0))
        within = rest <= limits.PASS * self.allowed.norm * max(1.0, abs(1 + measure.tilt))
        return within and rest < measure.error.norm / 2 and abs(1 + measure.tilt) > limits.FINEST

    @property
    def _beyond_noise(self) -> bool:
        """Many elements agree on an error that dwarfs the ideal run's. No rounding or kink does that."""
        measure = self.measure
        steady = self.allowed.norm < limits.FAIL_ERROR * measure.size.norm and measure.spread >= limits.SLOPE_ELEMENTS
        return steady and (measure.error.norm > limits.ROW_ERROR * measure.size.norm or self.scaled)

    def _vacuous(self) -> bool:
        """Zeros would pass too, and the tensor passes only for how little its precision can resolve."""
        measure = self.measure
        if self.vanishes or limits.PASS * self.allowed.norm < measure.size.norm:
            return False
        underflow = self.step * math.sqrt(measure.reference.numel())
        near = limits.PASS * max(limits.floor(self.unit) * self.magnitude.norm, underflow)
        if measure.error.norm <= near:
            return False
        drift = measure.drift(self.reference.ideal)
        good = min(limits.AS_GOOD_AS_IDEAL * float(vector_norm(drift)), limits.ROW_ERROR * measure.size.norm)
        return measure.error.norm > good and float(vector_norm(measure.difference - drift)) > near

    def grade(self) -> Grade:
        measure = self.measure
        if measure.nan or measure.inf:
            return Grade("fail", None)
        if measure.undefined:
            return Grade("skip", None, reason="the exact result is not finite, or does not fit the dtype")
        if not measure.error.norm:
            return _graded("norm", 0.0, self.allowed.norm or self.step, 0.0)
        grade = self._grade()
        for widen in (self._add_drift, self._add_cancellation, self._add_rounding, self._add_noise):
            if grade.status == "pass" or (widen == self._add_noise and self._beyond_noise):
                break
            widen()
            grade = self._grade()
        else:
            if grade.status != "pass":
                kept = self.allowed
                self._add_kinks()
                covered, self.allowed = self._grade().status == "pass", kept
                if covered:
                    return replace(grade, status="warn", ill_conditioned=True)
        if grade.status == "pass" and self._vacuous():
            return Grade("skip", grade.excess, reason="rounding alone swamps it at this precision")
        return grade
