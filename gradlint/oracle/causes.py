"""The likely cause of a finding, from evidence: what makes it go away, and the pattern of its error."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, cached_property

import torch
from torch.linalg import vector_norm

from gradlint.oracle import limits
from gradlint.oracle.budget import Budget
from gradlint.oracle.grading import Grade, grade
from gradlint.oracle.measure import Measure
from gradlint.oracle.run import Run
from gradlint.results import FINDINGS

# Ways to repeat the real run with one thing changed, made only to find a cause: "again" (nothing), "eager" (not
# compiled), "dense" (contiguous tensors), "fresh" (no earlier call), "clean" (zeros in new memory) and "float32"
# (the same values in float32).
Experiments = Mapping[str, Callable[[], Run]]

_CONDITIONS = {"eager": "compiled only", "dense": "layout-dependent", "fresh": "stale state"}
# Terms that add up to this many times their random-signed sum are at least its square in number, and of one sign.
_ONE_SIGNED = 6.0
# Rounding explains no more than this, short of a sum that stalls.
_ROUNDING_ERROR = 0.5
# A pattern over fewer elements than this may be chance.
_PATTERN_ELEMENTS = 4
_GARBAGE = 1e6


class _Evidence:
    def __init__(self, budget: Budget, experiments: Experiments) -> None:
        self.budget, self.measure, self.experiments = budget, budget.measure, experiments
        self.cured_by = cache(self._cured_by)
        self.broken = bool(self.measure.nan or self.measure.inf)
        scale = budget.terms if budget.is_zero else self.measure.size.norm
        self.error = self.measure.error.norm / scale if scale else 1.0

    def _repeat(self, experiment: str) -> Measure | None:
        if experiment not in self.experiments:
            return None
        name, part = self.measure.name, self.measure.part
        try:
            return Measure(name, part, getattr(self.experiments[experiment](), part)[name], self.budget.reference.exact)
        except Exception:  # an experiment that cannot run is no evidence
            return None

    def _cured_by(self, experiment: str) -> bool | None:
        """None where there is no such experiment. A second, smaller fault may remain after a cure."""
        repeated = self._repeat(experiment)
        if repeated is None:
            return None
        before = self.measure.size.norm if self.broken else self.measure.error.norm
        if repeated.nan or repeated.inf:
            return False if self.broken else None  # another fault hides the answer
        # Garbage that is merely smaller this time is no cure.
        if repeated.error.norm > min(before, max(self.measure.size.norm, self.budget.terms) or before) / 2:
            return False
        return (
            repeated.error.norm < before / 10 or grade(Budget(repeated, self.budget.reference)).status not in FINDINGS
        )

    @cached_property
    def only_in_half(self) -> bool:
        narrow = self.budget.reference.is_half or self.budget.unit > limits.TF32_ROUNDOFF
        return narrow and self.cured_by("float32") is not False

    def reads_new_memory(self) -> bool:
        clean = self._repeat("clean") if self.measure.nan else None
        return clean is not None and clean.nan != self.measure.nan

    def varies(self) -> bool:
        # Half-precision atomics vary too, but their fault is the precision.
        if not self.broken and self.error <= _ROUNDING_ERROR / 2 and self.cured_by("float32"):
            return False
        again = self._repeat("again")
        if again is None or torch.equal(again.got, self.measure.got):
            return False
        if self.broken or again.nan or again.inf:
            return not (again.nan or again.inf) or not self.broken
        return float(vector_norm(again.difference - self.measure.difference)) > self.measure.error.norm / 4

    @property
    def long_sum(self) -> bool:
        if self.measure.part == "outputs" and self.budget.reference.differentiated:
            return self.budget.reference.terms_per_element(self.measure.reference.numel()) > _ONE_SIGNED**2
        return self.measure.size.norm > _ONE_SIGNED * self.budget.terms

    @property
    def uneven(self) -> bool:
        """More is left, once a constant factor is taken out, than one rounding of the result explains."""
        measure = self.measure
        rest = float(vector_norm(measure.difference - measure.tilt * measure.reference))
        return rest > limits.floor(self.budget.unit) * 2 * (1 + measure.tilt) * measure.size.norm

    def pattern(self) -> str | None:
        measure, error = self.measure, self.error
        if self.broken:
            narrow = torch.float16 in (measure.dtype, self.budget.reference.dtype) and self.only_in_half
            return "overflow" if narrow or not measure.nan else "NaN from finite values"
        if float(vector_norm(measure.difference[measure.got == 0])) > 0.7 * measure.error.norm:
            return "zeroed or dropped"
        # A half-precision sum that stalls looks like a constant factor, since every element stalls at the same value.
        if self.long_sum and -1 < measure.tilt < 1 and error < 1 and self.only_in_half:
            return "low-precision sum"
        telling = measure.spread >= _PATTERN_ELEMENTS or error > _ROUNDING_ERROR or not self.only_in_half
        if self.budget.scaled and telling and not self.budget.is_zero:
            return "over-accumulated" if self.long_sum and measure.tilt > 1 and self.uneven else "scaled"
        if error < _ROUNDING_ERROR and self.only_in_half:
            return "low-precision sum"
        # Terms that are added twice, or left out, put the error along the reference: |tilt| is about error² or more.
        if error > 0.05 and abs(measure.tilt) > 0.7 * min(error, error**2) and not self.budget.is_zero:
            if measure.tilt > 0:
                return "over-accumulated"
            if error <= 1 and not self.only_in_half:
                return "zeroed or dropped"
        # A float32 sum can lose a rounding to each term.
        drift = self.budget.reference.longest_dimension * limits.roundoff(torch.float32)
        slight = error < min(max(limits.FAIL_ERROR / 10, drift), limits.FAIL_ERROR)
        return "low-precision sum" if slight or self.cured_by("float32") else None


def cause_of(budget: Budget, found: Grade, experiments: Experiments, *, step: bool, forward: bool) -> str:
    if found.ill_conditioned:
        return "ill-conditioned"
    evidence = _Evidence(budget, experiments)
    # Memory that was never written holds something else on each run, so no experiment is evidence.
    if not step and evidence.error > _GARBAGE and not budget.scaled:
        return "garbage values"
    if not step and evidence.reads_new_memory():
        return "garbage values"
    if not step and evidence.varies():
        return "varies between runs"
    for experiment, cause in _CONDITIONS.items():
        if evidence.cured_by(experiment):
            return cause
    if step:
        return "wrong step"
    if found.test == "zero":
        return "zeroed or dropped"
    return evidence.pattern() or ("wrong forward" if forward else "disagrees with its forward")
