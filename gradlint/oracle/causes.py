"""The likely cause of a finding, from evidence: what makes it go away, and the pattern of its error."""

from __future__ import annotations

import math
from functools import cached_property

import torch
from torch.linalg import vector_norm

from gradlint.call import variations
from gradlint.call.call import Call, Run
from gradlint.device.arithmetic import TF32_ROUNDOFF
from gradlint.oracle import constants
from gradlint.oracle.compare.budget import Budget
from gradlint.oracle.compare.grading import Grade, grade
from gradlint.oracle.compare.measure import Measure
from gradlint.results import FINDINGS, GARBAGE_ERROR, Cause

# Terms that add up to this many times their random-signed sum are at least its square in number, and of one sign.
_ONE_SIGNED = 6.0
# Rounding explains no more than this error, short of a sum that stalls.
_ROUNDING_ERROR = 0.5
# A pattern over fewer elements than this may be chance.
_PATTERN_ELEMENTS = 4
# A pattern explains an error if it holds this share of its norm, which is half of its square.
_MOST = 0.7


class _Evidence:
    def __init__(self, budget: Budget, call: Call, observed: Run) -> None:
        self.budget, self.measure, self.reference = budget, budget.measure, budget.reference
        self.call, self.observed = call, observed
        self.is_broken = bool(self.measure.nan or self.measure.inf)
        # What the error is relative to: the exact tensor, or where that is zero, the terms that cancel in it.
        self.scale = self.reference.grad_output_norm if budget.is_zero else self.measure.size.norm
        self.error = self.measure.error.norm / self.scale if self.scale else 1.0

    def repeated(self, call: Call | None) -> Measure | None:
        """Measures the same tensor in a run of `call`. An experiment that cannot run is no evidence."""
        if call is None or not (call.may_rerun or call.stands_for_compiled):
            return None
        name, part = self.measure.name, self.measure.part
        try:
            return Measure(name, part, getattr(call.run(), part)[name], self.reference)
        except Exception:
            return None

    def is_cured_by(self, call: Call | None) -> bool | None:
        """Returns None where the experiment says nothing. A second, smaller fault may remain after a cure."""
        repeated = self.repeated(call)
        if repeated is None:
            return None
        before = self.measure.size.norm if self.is_broken else self.measure.error.norm
        if repeated.nan or repeated.inf:
            return False if self.is_broken else None  # another fault hides the answer
        # Garbage that is merely smaller this time is no cure.
        if repeated.error.norm > min(before, self.scale or before) / 2:
            return False
        return repeated.error.norm < before / 10 or grade(Budget(repeated, self.reference)).status not in FINDINGS

    @cached_property
    def is_cured_by_float32(self) -> bool | None:
        return self.is_cured_by(variations.in_float32(self.call, self.observed))

    @property
    def only_in_half(self) -> bool:
        is_narrow = self.reference.dtype in constants.HALF or self.budget.unit > TF32_ROUNDOFF
        return is_narrow and self.is_cured_by_float32 is not False

    def reads_new_memory(self) -> bool:
        zeroed = self.repeated(variations.on_zeroed_memory(self.call)) if self.measure.nan else None
        return zeroed is not None and zeroed.nan != self.measure.nan

    def varies(self) -> bool:
        again = self.repeated(self.call)
        if again is None or torch.equal(again.got, self.measure.got):
            return False
        if self.is_broken or again.nan or again.inf:
            return self.is_broken != bool(again.nan or again.inf)
        return float(vector_norm(again.difference - self.measure.difference)) > self.measure.error.norm / 4

    @cached_property
    def is_long_sum(self) -> bool:
        if self.measure.part == "outputs" and self.observed.gradients:
            return self.reference.terms_per_element(self.measure.reference.numel()) > _ONE_SIGNED**2
        return self.measure.size.norm > _ONE_SIGNED * self.measure.norm_in(self.reference.with_flipped_signs)

    @property
    def is_drift_of_cancelled_terms(self) -> bool:
        """Whether the error is a long float32 sum's drift, which looks large because the exact terms cancel."""
        measure = self.measure
        if measure.part != "gradients":
            return False
        count = self.reference.terms_per_element(measure.reference.numel())
        terms = measure.norm_in(self.reference.with_flipped_signs)
        has_cancelled = measure.size.norm < terms / _ONE_SIGNED
        return has_cancelled and measure.error.norm <= constants.drift(count) * math.sqrt(count) * terms

    @property
    def rest(self) -> float:
        """The norm of the error that is left once a constant factor is taken out."""
        measure = self.measure
        return math.sqrt(max(measure.error.norm**2 - (measure.slope_error * measure.size.norm) ** 2, 0.0))

    @property
    def is_scaled(self) -> bool:
        factor = abs(1 + self.measure.slope_error)
        within_budget = self.rest <= constants.PASS * self.budget.allowed.norm * max(1.0, factor)
        explains_most = self.rest < self.measure.error.norm / 2
        return within_budget and explains_most and factor > constants.ACCUMULATION and not self.budget.is_zero

    def pattern(self) -> Cause | None:
        measure, error, slope = self.measure, self.error, self.measure.slope_error
        if self.is_broken:
            is_float16 = torch.float16 in (measure.dtype, self.reference.dtype) and self.only_in_half
            return Cause.OVERFLOW if is_float16 or not measure.nan else Cause.NAN_FROM_FINITE_VALUES
        if float(vector_norm(measure.difference[measure.got == 0])) > _MOST * measure.error.norm:
            return Cause.ZEROED_OR_DROPPED
        # A half-precision sum that stalls looks like a constant factor, since every element stalls at the same value.
        if abs(slope) < 1 and error < 1 and self.only_in_half and self.is_long_sum:
            return Cause.LOW_PRECISION_SUM
        is_telling = measure.effective_count >= _PATTERN_ELEMENTS or error > _ROUNDING_ERROR or not self.only_in_half
        if self.is_scaled and is_telling:
            is_uneven = self.rest > 2 * constants.floor(self.budget.unit) * (1 + slope) * measure.size.norm
            return Cause.OVER_ACCUMULATED if slope > 1 and is_uneven and self.is_long_sum else Cause.SCALED
        if error < _ROUNDING_ERROR and self.only_in_half:
            return Cause.LOW_PRECISION_SUM
        # Terms that are added twice, or left out, put the error along the reference: |slope| is about error² or more.
        if error > 0.05 and abs(slope) > _MOST * min(error, error**2) and not self.budget.is_zero:
            if slope > 0:
                return Cause.OVER_ACCUMULATED
            if error <= 1 and not self.only_in_half:
                return Cause.ZEROED_OR_DROPPED
        # An error this slight is a few roundings to half precision, or the drift of a very long float32 sum.
        is_slight = error < constants.FAIL_ERROR / 2
        return Cause.LOW_PRECISION_SUM if is_slight or self.is_cured_by_float32 else None


def cause_of(budget: Budget, found: Grade, call: Call, observed: Run, *, is_forward: bool) -> Cause:
    evidence = _Evidence(budget, call, observed)
    if call.stands_for_compiled and evidence.is_cured_by(call):
        return Cause.COMPILED_ONLY
    if not call.is_step:
        if not evidence.is_broken and evidence.is_drift_of_cancelled_terms:
            return Cause.LOW_PRECISION_SUM
        # Memory that was never written holds something else on each run, so no other experiment is evidence.
        if (evidence.error > GARBAGE_ERROR and not evidence.is_scaled) or evidence.reads_new_memory():
            return Cause.GARBAGE_VALUES
        if evidence.varies():
            # Half-precision atomics vary too, but their fault is the precision.
            is_rounding = not evidence.is_broken and evidence.error <= _ROUNDING_ERROR / 2
            return (
                Cause.LOW_PRECISION_SUM if is_rounding and evidence.is_cured_by_float32 else Cause.VARIES_BETWEEN_RUNS
            )
    experiments = {
        Cause.COMPILED_ONLY: variations.eager(call),
        Cause.LAYOUT_DEPENDENT: variations.contiguous(call, observed),
        Cause.STALE_STATE: variations.without_history(call),
    }
    for cause, changed in experiments.items():
        if evidence.is_cured_by(changed):
            return cause
    if call.is_step:
        return Cause.WRONG_STEP
    if found.test == "zero":
        return Cause.ZEROED_OR_DROPPED
    return evidence.pattern() or (Cause.WRONG_FORWARD if is_forward else Cause.DISAGREES_WITH_ITS_FORWARD)
