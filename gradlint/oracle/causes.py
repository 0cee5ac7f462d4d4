"""The likely cause of a finding, from evidence: what makes it go away, and the pattern of its error."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.linalg import vector_norm

from gradlint.oracle import limits
from gradlint.oracle.budget import Budget, Grade

# The experiment that passes, and what that says. The first that passes names the cause.
CONDITIONS = {"eager": "compiled only", "dense": "layout-dependent", "fresh": "stale state"}
# Terms that add up to this many times their random-signed sum are at least its square of one sign.
_ONE_SIGNED = 6.0


def cause_of(budget: Budget, grade: Grade, passes: Callable[[str], bool | None], step: bool, forward: bool) -> str:
    """`passes(name)` makes one of the Experiments, and gives None where there is no such one."""
    if grade.ill_conditioned:
        return "ill-conditioned"
    if not step and passes("again"):
        return "varies between runs"
    for experiment, cause in CONDITIONS.items():
        if passes(experiment):
            return cause
    if step:
        return "wrong step"

    measure = budget.measure
    half = budget.unit >= limits.roundoff(torch.float16)
    if measure.nan or measure.inf:
        narrow = torch.float16 in (measure.dtype, budget.reference.dtype) and passes("float32") is not False
        return "overflow" if narrow or not measure.nan else "NaN from finite values"

    error = measure.relative_error
    lost = float(vector_norm(measure.difference[measure.got == 0]))
    if lost > 0.7 * measure.error.norm:
        return "zeroed or dropped"
    long_sum = measure.size.norm > _ONE_SIGNED * budget.terms
    # A half-precision sum that stalls looks like a constant factor, since every element stalls at the same value.
    if half and long_sum and measure.tilt < 1 and passes("float32") is not False:
        return "low-precision sum"
    if budget.scaled and not (long_sum and measure.tilt > 1 and _uneven(budget)):
        return "scaled"
    # Terms that are added twice, or left out, put the error along the reference: |tilt| is at least about error².
    if error is not None and error > 0.05 and abs(measure.tilt) > 0.7 * min(error, error**2):
        if measure.tilt > 0:
            return "over-accumulated"
        if not (half and passes("float32")) and error <= 1:
            return "zeroed or dropped"
    if half and (passes("float32") or (passes("float32") is None and (error or 1) < 0.25)):
        return "low-precision sum"
    if grade.status == "warn":
        return "low-precision sum"
    return "wrong forward" if forward else "disagrees with its forward"


def _uneven(budget: Budget) -> bool:
    """More is left, once the factor is taken out, than one rounding of the result explains."""
    measure = budget.measure
    rest = float(vector_norm(measure.difference - measure.tilt * measure.reference))
    return rest > limits.floor(budget.unit) * 2 * (1 + measure.tilt) * measure.size.norm
