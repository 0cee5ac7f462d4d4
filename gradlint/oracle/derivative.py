"""Decides whether the float64 gradient is the derivative of the float64 forward.

On a CPU the reference shares code with what it judges, and a custom Function is its own reference anywhere, so agreeing
with it proves nothing about a wrong formula. One more forward pass screens all inputs at once. Only an input that fails
the screen is measured: at the point given, and after a jitter only if that point is a kink.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from statistics import fmean, median
from weakref import WeakKeyDictionary

from gradlint.call.tensors import overlaps
from gradlint.op_rules.conventions import CONVENTIONS
from gradlint.oracle import constants
from gradlint.oracle.chunks import joint_norm
from gradlint.oracle.reference.differences import TOLERANCE, Point, Slopes, scale_of
from gradlint.oracle.reference.runs import Reference
from gradlint.results import Cause

# Inputs whose effects are within this factor share a screen. A larger one would hide the error of a smaller.
_BAND = 100
# One wrong layer spoils every gradient before it, and one kink lies on the path of many. This many are measured.
_MOST_MEASURED = 4
# The rest are then only told from the sound ones, in about this many groups.
_GROUPS = 16
# Differences vouch for a gradient when their own error is under this share of it.
_RESOLUTION = 1e-3
# A forward such as 1 + erf(x) is off by a rounding of 1, however small its result. That hides a slope under this.
_SMALLEST_SLOPE = 1e-9


@dataclass(frozen=True)
class Cleared:
    # The relative error down to which the gradient is the derivative, where that is coarser than the screen's.
    resolution: float = 0.0


@dataclass(frozen=True)
class Unsure:
    """Differences can neither convict nor clear the gradient."""

    reason: str


@dataclass(frozen=True)
class Disagreement:
    """The gradient is not the derivative. The figures are estimates, and None where the derivative is zero."""

    ratio: float | None
    error: float | None
    cause: Cause = Cause.DISAGREES_WITH_ITS_FORWARD
    # The user's line that cuts the graph or runs the step function.
    source: str | None = None


Outcome = Cleared | Unsure | Disagreement


def _suspects(point: Point, names: list[str]) -> list[str]:
    """Returns the inputs in each band of like effect that fails its screen."""
    left, found = sorted(names, key=point.sizes.__getitem__, reverse=True), []
    while left:
        band = [name for name in left if point.sizes[name] >= point.sizes[left[0]] / _BAND]
        if not point.agrees(band):
            found += band
        left = left[len(band) :]
    return [name for name in names if name in found]


def _narrowed(point: Point, suspects: list[str], group_size: Callable[[], int]) -> Iterator[str]:
    """Yields the suspects that still fail once they are halved into groups of this size, which may change meanwhile."""
    if len(suspects) <= group_size():
        yield from suspects
        return
    middle = len(suspects) // 2
    for half in (suspects[:middle], suspects[middle:]):
        yield from _narrowed(point, _suspects(point, half), group_size)


def _convicts(slopes: Slopes, size: float) -> bool:
    pairs = zip(slopes.gaps, slopes.errors, strict=True)
    return sum(gap > constants.PASS * error + TOLERANCE * size for gap, error in pairs) >= 2


def _cleared(slopes: Slopes, size: float) -> Cleared:
    return Cleared(constants.PASS * median(slopes.errors) / size if size else 0.0)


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
    if abs(share) <= roundoff < _RESOLUTION:
        return True
    return abs(point.assuming(straight_through=True).share_confirmed(name)[0] - 1) < min(abs(share - 1), 1) / 4


def _obstacle(point: Point, slopes: Slopes) -> str | None:
    """Says why a gap between the gradient and the differences would prove nothing here, if that is so."""
    if not point.is_finite:
        return "its forward is not finite near these inputs, so differences cannot confirm it"
    if point.base.has_masked_row:
        return "a finite mask hides a whole row of scores, where differences see no slope"
    if slopes.gap < _SMALLEST_SLOPE * point.reference.grad_output_norm:
        return "it is too small for differences to confirm"
    return None


def _explained(point: Point, name: str, fine: Slopes) -> Outcome:
    """Finds out why the slopes at short steps do not confirm the gradient."""
    size, line = point.sizes[name], _cutting_line(point, name)
    if line and point.reference.call.allows_cuts:
        return Cleared()
    # Native code may work in float32 out of sight. Short steps then measure its roundoff, and only long ones count.
    coarse = point.slopes(name, coarse=True)
    fine_counts = _convicts(fine, size) and any(fine.measured) and coarse.gap >= fine.gap / 4
    coarse_counts = not fine_counts and median(coarse.errors) <= _RESOLUTION * max(size, constants.PASS * coarse.gap)
    if coarse_counts and any(coarse.measured) and not line:
        return _estimate(point, name, coarse, True) if _convicts(coarse, size) else _cleared(coarse, size)
    if (fine_counts or coarse.roundoff <= _RESOLUTION * size) and _is_surrogate(point, name):
        return Disagreement(None, None, Cause.STRAIGHT_THROUGH, line or list(point.base.steps)[-1])
    if line and _convicts(fine, size):
        return replace(_estimate(point, name, fine, False), cause=Cause.CUT_GRAPH, source=line)
    if fine_counts or (coarse_counts and _convicts(coarse, size)):
        return _estimate(point, name, fine if fine_counts else coarse, not fine_counts)
    return Unsure("its forward is too rough for differences to confirm the float64 gradient")


def _measured(point: Point, name: str, slopes: Slopes) -> Outcome:
    """Judges one input by its slopes at a point that is smooth, or that a jitter should have made so."""
    size = point.sizes[name]
    if not _convicts(slopes, size):
        # The forward may amplify its roundoff, as a norm does that of an input with a large mean.
        if median(slopes.errors) <= _RESOLUTION * size + 32 * slopes.roundoff:
            return _cleared(slopes, size)
        if not size and point.is_flat(name):
            return Cleared()
    if not size and point.base.steps and point.is_flat(name):
        return Unsure("its forward is a staircase so fine that differences see only its overall slope")
    reason = _obstacle(point, slopes)
    return Unsure(reason) if reason else _explained(point, name, slopes)


def _among_ties(point: Point, name: str) -> Disagreement | None:
    """Judges the sum of the gradient over equal values, by steps that keep them equal and so meet no kink."""
    values = point.inputs[name]
    if point.base.cuts or values.unique().numel() == values.numel():
        return None
    tied = point.keeping_ties()
    slopes = tied.slopes(name)
    if not (_convicts(slopes, point.sizes[name]) and tied.is_smooth(name, slopes)) or _obstacle(point, slopes):
        return None
    claimed, measured, gap = (math.hypot(*each) for each in (slopes.claimed, slopes.measured, slopes.gaps))
    return Disagreement(claimed / measured, gap / measured) if measured else None


class _Examination:
    """Measures the inputs that failed the screen, up to the limit."""

    def __init__(self, point: Point) -> None:
        self.point = point
        self.outcomes: dict[str, Outcome] = {}

    @property
    def is_full(self) -> bool:
        wrong = [found for found in self.outcomes.values() if isinstance(found, Disagreement)]
        return sum(found.cause != Cause.STRAIGHT_THROUGH for found in wrong) >= _MOST_MEASURED

    def measure_if_smooth(self, point: Point, name: str) -> bool:
        slopes = point.slopes(name)
        if is_smooth := point.is_smooth(name, slopes):
            self.outcomes[name] = _measured(point, name, slopes)
        return is_smooth

    def at_the_point(self, suspects: list[str]) -> list[str]:
        """Settles the inputs in which the function is smooth at the point given, and returns the others."""
        left: list[str] = []

        def may_try() -> bool:
            return len(left) < _MOST_MEASURED and not self.is_full

        for name in _narrowed(self.point, suspects, lambda: 1 if may_try() else len(suspects)):
            if not (may_try() and self.measure_if_smooth(self.point, name)):
                left.append(name)
        return left

    def off_the_kinks(self, names: list[str]) -> None:
        jittered = self.point.jittered(names, 1.0)
        group_size = math.ceil(len(names) / _GROUPS)
        for name in _narrowed(jittered, _suspects(jittered, names), lambda: group_size if self.is_full else 1):
            if self.is_full:
                self.outcomes[name] = Unsure("it was left unmeasured after other gradients disagreed with the forward")
            else:
                self.outcomes[name] = _measured(jittered, name, jittered.slopes(name))
        # A kink in some elements must not hide a gradient that is wrong at the exact point of others.
        cleared = [name for name in names if isinstance(self.outcomes.get(name, Cleared()), Cleared)]
        opposite = self.point.jittered(names, -1.0) if cleared else jittered
        for name in cleared[:_MOST_MEASURED]:
            if (smooth_part := self.point.where_neighbours_agree(name, jittered, opposite)) is not None:
                self.measure_if_smooth(smooth_part, name)
            if (found := self.point.beyond_both_sides(name, jittered, opposite)) is not None:
                given, sound, gap = (joint_norm([tensor]) for tensor in (*found, found[0] - found[1]))
                self.outcomes[name] = Disagreement(given / sound, gap / sound) if sound else Disagreement(None, None)
            elif among_ties := _among_ties(self.point, name):
                self.outcomes[name] = among_ties


def _outcomes(reference: Reference) -> dict[str, Outcome]:
    found: dict[str, Outcome] = {}
    scales = {name: scale_of(reference.inputs[name]) for name, g in reference.exact.gradients.items() if g.numel()}
    for name in [name for name in scales if reference.keeps_strides and overlaps(reference.call.inputs[name])]:
        found[name] = Unsure("the function depends on its stride of 0, so differences cannot confirm it")
        del scales[name]
    point = Point(reference, reference.inputs, reference.exact, scales, bool(reference.ops & CONVENTIONS.keys()))
    if not (suspects := _suspects(point, list(scales))):
        return found
    try:
        examination = _Examination(point.assuming())
        if not point.with_conventions:
            # The screen may have failed only for elements that crossed a kink, or whose change a mask absorbed.
            suspects = _suspects(examination.point, suspects)
        if left := examination.at_the_point(suspects):
            examination.off_the_kinks(left)
    except Exception as error:
        reason = f"its forward raises {type(error).__name__} near these inputs, so differences cannot confirm it"
        return found | dict.fromkeys(suspects, Unsure(reason))
    return found | examination.outcomes


_known: WeakKeyDictionary[Reference, dict[str, Outcome]] = WeakKeyDictionary()


def against_differences(reference: Reference) -> dict[str, Outcome]:
    """Returns the outcome for each input that the screen did not clear. Cases that share a reference share these."""
    if reference.call.formula or not reference.call.derivative:
        return {}
    if reference not in _known:
        _known[reference] = _outcomes(reference)
    return _known[reference]
