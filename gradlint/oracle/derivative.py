"""Decides whether the float64 gradient is the derivative of the float64 forward.

On a CPU the reference shares code with what it judges, and a custom Function is its own reference anywhere, so agreeing
with it proves nothing about a wrong formula. One more forward pass screens all inputs at once. Only an input that fails
the screen is measured: at the point given, and after a jitter only if that point is a kink.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from statistics import fmean, median
from weakref import WeakKeyDictionary

from gradlint.call.tensors import overlaps
from gradlint.op_rules.conventions import CONVENTIONS
from gradlint.oracle import constants
from gradlint.oracle.reference.differences import FINE_ROUNDOFF, TOLERANCE, Point, Slopes, scale_of
from gradlint.oracle.reference.runs import Reference
from gradlint.results import Cause

# Inputs whose effects are within this factor share a screen. A larger one would hide the error of a smaller.
_BAND = 100
# One wrong layer spoils every gradient before it, and one kink lies on the path of many. This many are measured.
_MOST_MEASURED = 4
# Differences vouch for a gradient when their own error is under this share of it.
_RESOLUTION = 1e-3


@dataclass(frozen=True)
class Disagreement:
    """A gradient that is not the derivative. The figures are estimates, and None where the derivative is zero."""

    ratio: float | None
    error: float | None
    cause: Cause = Cause.DISAGREES_WITH_ITS_FORWARD
    # The user's line that cuts the graph or runs the step function.
    source: str | None = None


# A disagreement, or the reason why differences can neither convict nor clear a gradient. A number clears it down to
# that relative error, and None as finely as the screen does.
Outcome = Disagreement | str | float | None


def _suspects(point: Point, names: list[str]) -> list[str]:
    """Returns the inputs in each band of like effect that fails its screen."""
    left, found = sorted(names, key=point.sizes.__getitem__, reverse=True), []
    while left:
        band = [name for name in left if point.sizes[name] >= point.sizes[left[0]] / _BAND]
        if not point.agrees(band):
            found += band
        left = left[len(band) :]
    return [name for name in names if name in found]


def _convicts(slopes: Slopes, size: float) -> bool:
    pairs = zip(slopes.gaps, slopes.errors, strict=True)
    return sum(gap > constants.PASS * error + TOLERANCE * size for gap, error in pairs) >= 2


def _resolution(slopes: Slopes, size: float) -> float | None:
    return constants.PASS * median(slopes.errors) / size if size else None


def _estimate(point: Point, name: str, slopes: Slopes, coarse: bool) -> Disagreement:
    if not point.sizes[name]:
        return Disagreement(0.0, 1.0)
    share = point.share_along_gradient(name, coarse=coarse)
    pairs = zip(slopes.claimed, slopes.measured, strict=True)
    rest = math.sqrt(fmean((measured - share * claimed) ** 2 for claimed, measured in pairs)) / point.sizes[name]
    norm = math.hypot(share, rest)
    return Disagreement(1 / norm, math.hypot(1 - share, rest) / norm) if norm > TOLERANCE else Disagreement(None, None)


def _cutting_line(point: Point, name: str) -> str | None:
    """Returns the line that cuts the graph, if the gradient is right once the values that leave it are held still."""
    lines = list(point.base.cuts)

    def agrees(count: int) -> bool:
        return point.assuming(frozen=lines[:count]).agrees([name])

    return lines[bisect_left(range(1, len(lines)), True, key=agrees)] if lines and agrees(len(lines)) else None


def _is_surrogate(point: Point, name: str) -> bool:
    """Returns whether the forward runs a step function, and is flat or would give the gradient without its rounding."""
    if not (point.base.steps and point.sizes[name]):
        return False
    share, roundoff = point.share_confirmed(name)
    if abs(share) <= roundoff < 0.01:
        return True
    return abs(share) < 0.25 and abs(point.assuming(straight_through=True).share_confirmed(name)[0] - 1) < 0.25


def _measured(point: Point, name: str, slopes: Slopes) -> Outcome:
    """Takes the slopes at a point that is smooth, or that a jitter should have made so."""
    size, is_wrong = point.sizes[name], _convicts(slopes, point.sizes[name])
    if not is_wrong and median(slopes.errors) <= _RESOLUTION * size + 32 * slopes.roundoff:
        return _resolution(slopes, size)
    if not is_wrong and not size and point.is_flat(name):
        return None
    if not point.is_finite:
        return "its forward is not finite near these inputs, so differences cannot confirm it"
    if point.base.has_masked_row:
        return "a finite mask hides a whole row of scores, where differences see no slope"
    # A forward such as 1 + erf(x) is off by a rounding of 1, however small its result.
    if slopes.gap < 1e6 * FINE_ROUNDOFF * point.reference.grad_output_norm:
        return "it is too small for differences to confirm"

    line = _cutting_line(point, name)
    if line and point.reference.call.allows_cuts:
        return None
    # Native code may work in float32 out of sight. Short steps then measure its roundoff, and only long ones count.
    coarse = point.slopes(name, coarse=True)
    is_coarse = coarse.gap < slopes.gap / 4 or not is_wrong or not any(slopes.measured)
    if is_coarse and not line and not _convicts(coarse, size) and median(coarse.errors) <= _RESOLUTION * size:
        return _resolution(coarse, size)
    if _is_surrogate(point, name):
        return Disagreement(None, None, Cause.STRAIGHT_THROUGH, line or next(iter(point.base.steps)))
    if line and is_wrong:
        return replace(_estimate(point, name, slopes, False), cause=Cause.CUT_GRAPH, source=line)
    if not is_coarse:
        return _estimate(point, name, slopes, False)
    if _convicts(coarse, size) and median(coarse.errors) <= 10 * _RESOLUTION * max(size, coarse.gap):
        return _estimate(point, name, coarse, True)
    return "its forward is too rough for differences to confirm the float64 gradient"


def _outcomes(reference: Reference) -> dict[str, Outcome]:
    found: dict[str, Outcome] = {}
    scales = {name: scale_of(reference.inputs[name]) for name, g in reference.exact.gradients.items() if g.numel()}
    for name in [name for name in scales if reference.keeps_strides and overlaps(reference.call.inputs[name])]:
        found[name] = "the function depends on its stride of 0, so differences cannot confirm it"
        del scales[name]
    point = Point(reference, reference.inputs, reference.exact, scales, bool(reference.ops & CONVENTIONS.keys()))
    if not (suspects := _suspects(point, list(scales))):
        return found

    def examine(point: Point, name: str, slopes: Slopes | None = None) -> None:
        if sum(isinstance(outcome, Disagreement) for outcome in found.values()) >= _MOST_MEASURED:
            found[name] = "it was left unmeasured after other gradients disagreed with the forward"
        else:
            found[name] = _measured(point, name, slopes or point.slopes(name))

    try:
        point, on_kinks = point.assuming(), list[str]()
        for name in suspects:
            if len(on_kinks) >= _MOST_MEASURED:
                on_kinks.append(name)
            elif point.agrees([name]):
                found[name] = None
            elif sum(isinstance(outcome, Disagreement | str) for outcome in found.values()) >= _MOST_MEASURED:
                on_kinks.append(name)
            elif point.is_smooth(name, slopes := point.slopes(name)):
                examine(point, name, slopes)
            else:
                on_kinks.append(name)
        if on_kinks:
            point = point.jittered(on_kinks)
            for name in _suspects(point, on_kinks):
                if not point.agrees([name]):
                    examine(point, name)
    except Exception as error:
        reason = f"its forward raises {type(error).__name__} near these inputs, so differences cannot confirm it"
        found = dict.fromkeys(suspects, reason) | found
    return found


_known: WeakKeyDictionary[Reference, dict[str, Outcome]] = WeakKeyDictionary()


def against_differences(reference: Reference) -> dict[str, Outcome]:
    """Returns the outcome for each input that the screen did not clear. Cases that share a reference share these."""
    if reference.call.formula or not reference.call.derivative:
        return {}
    if reference not in _known:
        _known[reference] = _outcomes(reference)
    return _known[reference]
