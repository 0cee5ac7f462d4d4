"""Decides, from slopes of the real forward, whether each gradient is its derivative and how finely that shows.

All of an input is moved along random directions, which show any error, and along its gradient, which shows a wrong
scale. The parts where kernels tend to go wrong are then moved alone, so that the rest adds no noise. A gap convicts
only if it shows again along new directions, at other step sizes, and against the gradients at both ends of
the step, where a kink or a rough forward would show.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor

from gradlint.call.tensors import overlaps
from gradlint.oracle import constants
from gradlint.oracle.closed.slopes import Directions, Point, Slopes, rms
from gradlint.oracle.derivative import Unsure
from gradlint.results import Cause

# A gap is suspect past this many times the noise. A fault of twice that size, the resolution, is almost always suspect.
SUSPECT = constants.PASS / 2
# A pass at a coarser resolution than this would say nothing.
USELESS = 0.5
# No smaller error is a finding, since a fast approximation of exp or tanh has a slope that is about this far off.
FINEST = 1e-3
# Steps are shares of each element's scale. The search for a better one multiplies or divides by this factor.
_SHORTEST_STEP, _LONGEST_STEP, _STEP_FACTOR = 2.0**-19, 2.0**-2, 4
# The numbers of directions for trying a step, for the verdict, and for confirming a suspicion.
_TRYING, _JUDGING, _CONFIRMING = 2, 4, 8
# Up to this many inputs are examined one by one. More are moved in bands, whose slopes are within this factor.
_MOST_ALONE, _BAND = 6, 8
# One wrong layer spoils every gradient before it. The search ends after this many findings, or this many forwards.
_MOST_FINDINGS, _MOST_FORWARDS = 2, 1500
_MOST_SUSPECT_ROWS = 32
# A slope under this share of the outputs is taken to be zero.
_VANISHING = 16 * constants.ACCUMULATION
_TOO_ROUGH = "its forward is too rough to have a slope at any step that its dtype can take"


@dataclass(frozen=True)
class Agrees:
    # This is None for a gradient that is zero.
    resolution: float | None
    excess: float
    error: float | None
    ratio: float | None = None
    on_kink: bool = False


@dataclass(frozen=True)
class Disagrees:
    """The figures are estimates, for the `part` that was moved, and are None where the derivative is zero."""

    ratio: float | None
    error: float | None
    excess: float
    cause: Cause
    part: str = ""


Outcome = Agrees | Unsure | Disagrees


def first_step(unit: float) -> float:
    """Returns the step at which rounding and curvature usually cost about the same."""
    return 2.0**-4 if unit > 2.0**-10 else 2.0**-5 if unit > 2.0**-20 else 2.0**-7


class Examination:
    """`memory` bounds the bytes of the inputs that are moved together."""

    def __init__(self, point: Point, memory: float = math.inf) -> None:
        self.point, self._memory = point, memory
        self.sizes = {name: point.size(name) for name in point.gradients}
        self.outcomes: dict[str, Outcome] = {}
        self._good_enough = 2 * constants.largest_passing_error(point.unit)

    def _excess(self, slopes: Slopes, family: Directions) -> float:
        """Returns the gap over what the noise and the rounding of a sound gradient explain, where 8 passes."""
        share = self.point.unit / 4 if family.uphill else constants.floor(self.point.unit)
        allowed = SUSPECT * slopes.noise + max(constants.PASS * share, FINEST) * rms(slopes.claimed)
        if family.where is not None:  # Terms that cancel may leave a part with nothing but their rounding.
            allowed += max(share, FINEST / 2) * self.sizes[family.names[0]]
        return constants.PASS * slopes.gap / allowed if allowed else math.inf if slopes.gap else 0.0

    def _is_suspect(self, slopes: Slopes, family: Directions) -> bool:
        return self._excess(slopes, family) > constants.PASS

    def _at_best_step(self, point: Point, family: Directions, size: float) -> Slopes:
        """Starts from the usual step for the dtype, and walks up or down for as long as the noise falls."""
        best = first = point.slopes(family, first_step(point.unit), _JUDGING, "verdict")

        def is_good(slopes: Slopes) -> bool:
            return constants.PASS * slopes.noise <= self._good_enough * max(size, slopes.gap)

        shortest = max(_SHORTEST_STEP, point.shortest_step(family))
        for factor in (1 / _STEP_FACTOR, _STEP_FACTOR) if first.is_rough else (_STEP_FACTOR, 1 / _STEP_FACTOR):
            step = first.step * factor
            while not is_good(best) and shortest <= step <= _LONGEST_STEP:
                tried = point.slopes(family, step, _TRYING, "verdict")
                # Over a step that is far too long, a bounded function looks flat, and has little noise.
                if tried.noise < best.noise and tried.gap <= best.gap + SUSPECT * best.noise:
                    best = tried
                # Near kinks the noise falls only slowly and unevenly with the step, so the walk down goes on.
                elif factor > 1 or tried.noise > 3 * best.noise or 2 * tried.rounding > best.noise:
                    break
                step *= factor
        if best is not first:  # The least of several estimates is too low, so the noise is measured afresh.
            best = point.slopes(family, best.step, _JUDGING, "best step")
        if USELESS * size < constants.PASS * best.noise < 3 * USELESS * size:  # So few directions may be this far off.
            best = point.slopes(family, best.step, 2 * _CONFIRMING, "borderline")
        return (self._is_suspect(best, family) and self._agreeing_elsewhere(family, best)) or best

    def _agreeing_elsewhere(self, family: Directions, suspect: Slopes) -> Slopes | None:
        """Returns slopes at another step size that clearly lack the gap, if there are any.

        A forward such as sin(1000 x) needs a far shorter step. One that rounds inside may be flat over a short one.
        """
        steps = [min(16 * suspect.step, _LONGEST_STEP), *(suspect.step / 8**power for power in range(1, 5))]
        shortest = self.point.shortest_step(family)
        for step in dict.fromkeys(max(step, shortest) for step in steps):
            tried = self.point.slopes(family, step, _TRYING, "other step")
            if SUSPECT * max(tried.gap, tried.noise) < suspect.gap:
                tried = self.point.slopes(family, step, _JUDGING, "agreeing step")
                if SUSPECT * tried.noise < suspect.gap and not self._is_suspect(tried, family):
                    return tried
            if step < suspect.step and SUSPECT * tried.rounding > suspect.gap:
                break
        return None

    def _uphill(self, point: Point, family: Directions, step: float) -> Slopes:
        """All elements pull one way here, so curvature comes sooner, and a shorter step is often better."""
        best = point.slopes(family, step / 2, _TRYING, "uphill")
        while constants.PASS * best.noise > constants.FAIL_ERROR * rms(best.claimed) and best.step > _SHORTEST_STEP:
            tried = point.slopes(family, best.step / _STEP_FACTOR, _TRYING, "uphill")
            if math.isfinite(best.noise) and not (tried.noise < best.noise and all(tried.claimed)):
                break
            best = tried
        return best

    def _parts(self, name: str, slopes: Slopes) -> Iterator[tuple[str, Tensor]]:
        """Yields the parts of an input that are worth moving alone, each with a phrase for it."""
        gradient = self.point.gradients[name]
        if overlaps(self.point.call.inputs[name]) or gradient.numel() < constants.SLOPE_ELEMENTS:
            return
        if (zeros := gradient == 0).any() and not zeros.all():
            yield "where it is zero", zeros
        if slopes.row_excess is not None:
            top = slopes.row_excess.topk(min(_MOST_SUSPECT_ROWS, max(len(slopes.row_excess) // 8, 1)))
            if len(suspects := top.indices[top.values > max(SUSPECT, float(top.values[0]) / 2)].sort().values):
                chosen = torch.zeros_like(slopes.row_excess, dtype=torch.bool).index_fill_(0, suspects, True)
                where = chosen.to(gradient.device)[:, None].expand(-1, gradient.numel() // len(chosen))
                rows = f"row {suspects[0]}" + (f" and {len(suspects) - 1} more" if len(suspects) > 1 else "")
                yield f"in {rows} of {len(chosen):,}", where.reshape(gradient.shape)
        # A kernel that works in blocks is likeliest to go wrong in the last, which is masked.
        edges = torch.zeros_like(gradient, dtype=torch.bool)
        edges[..., -1] = True
        if gradient.dim() > 1:
            edges[(-1,) * (gradient.dim() - 1)] = True
        if not edges.all():
            yield "in its last row or column" if gradient.dim() > 1 else "in its last element", edges

    def _estimate(self, family: Directions, slopes: Slopes, part: str) -> Disagrees:
        excess, true, claimed = self._excess(slopes, family), rms(slopes.measured), rms(slopes.claimed)
        if true <= slopes.noise:
            return Disagrees(None, None, excess, Cause.DISAGREES_WITH_ITS_FORWARD, part)
        if not claimed:
            return Disagrees(0.0, 1.0, excess, Cause.ZEROED_OR_DROPPED, part)
        return Disagrees(claimed / true, slopes.gap / true, excess, Cause.DISAGREES_WITH_ITS_FORWARD, part)

    def _confirmed(self, family: Directions, slopes: Slopes, part: str = "") -> Outcome | None:
        """Follows up a measurement of one input. Returns None if it gives no lasting ground for suspicion."""
        point = self.point
        if not self._is_suspect(slopes, family):
            return None
        slopes = point.slopes(family, slopes.step, _CONFIRMING, "confirmation")
        if not self._is_suspect(slopes, family) or self._agreeing_elsewhere(family, slopes):
            return None
        back, here, on = point.claimed_by_new_runs(family, slopes.step, _CONFIRMING, "confirmation")
        repeated = slopes.claiming(here)
        at_ends = slopes.claiming([(first + last) / 2 for first, last in zip(back, on, strict=True)])
        if SUSPECT * repeated.gap < slopes.gap:
            return replace(self._estimate(family, slopes, part), cause=Cause.VARIES_BETWEEN_RUNS)
        # A difference is the mean of the true slopes along the step, so sound gradients vary by as much as the gap.
        variation = rms(ends - middle for ends, middle in zip(at_ends.claimed, here, strict=True))
        if slopes.gap > 2 * variation:
            # A jump in the forward leaves no trace in its gradients, and weighs twice as much over half the step.
            is_jump = slopes.is_rough and SUSPECT * slopes.noise > rms(slopes.measured)
            return Unsure(_TOO_ROUGH) if is_jump else self._estimate(family, slopes, part)
        if self._is_suspect(at_ends, family) or SUSPECT * slopes.noise > rms(slopes.measured) + slopes.kink:
            return Unsure(_TOO_ROUGH)
        if constants.PASS * slopes.kink > slopes.gap:
            return Agrees(None, 0.0, None, on_kink=True)
        return Unsure("it differs from the slope of the forward at these very inputs, and not near them")

    def _vanishes(self, name: str, slopes: Slopes) -> bool:
        """Returns whether a gradient is zero, as that of a bias before a norm is, and the forward is flat to match."""
        point, size, largest = self.point, self.sizes[name], max(self.sizes.values())
        flat = max(self._good_enough * largest, _VANISHING * point.magnitude)
        roundoff = max(constants.PASS * constants.floor(point.unit) * largest, _VANISHING * point.magnitude)
        if constants.PASS * slopes.noise > flat or size > roundoff or self._is_resolved(slopes, size):
            return False
        if not size:
            return True
        # What is left of terms that cancel changes at random with the inputs. A gradient that is only small does not.
        step = first_step(point.unit)
        back, _, on = point.claimed_by_new_runs(Directions((name,)), step, _TRYING, "vanishing")
        return rms(last - first for first, last in zip(back, on, strict=True)) > rms(back + on) / 2

    def _is_resolved(self, slopes: Slopes, size: float) -> bool:
        return bool(size) and constants.PASS * slopes.noise <= USELESS * size

    def _cleared(self, name: str, slopes: Slopes, family: Directions) -> Outcome:
        """Returns the outcome for an input whose slopes gave no ground for suspicion."""
        if not math.isfinite(slopes.noise):
            return Unsure("its forward is not finite, or raises, near these inputs")
        size, hidden = self.sizes[name], constants.PASS * slopes.noise
        excess = min(self._excess(slopes, family), constants.PASS)
        if self._is_resolved(slopes, size):
            resolution = max(hidden / size, constants.PASS * constants.floor(self.point.unit), FINEST)
            return Agrees(resolution, excess, min(slopes.gap / size, resolution) if len(family.names) == 1 else None)
        if self._vanishes(name, slopes):
            return Agrees(None, excess, None)
        least = f"an error under {hidden / size:.0%}" if hidden < 10 * size else "an error of its own size"
        return Unsure(f"its forward is too coarse or too rough to show {least}")

    def _alone(self, name: str) -> Outcome:
        point, size = self.point, self.sizes[name]
        anywhere, uphill = Directions((name,)), Directions((name,), uphill=True)
        slopes = self._at_best_step(point, anywhere, size)
        along = self._uphill(point, uphill, slopes.step) if size else None

        def measurements() -> Iterator[tuple[Directions, Slopes, str]]:
            yield anywhere, slopes, ""
            if along:
                yield uphill, along, ""
            for part, where in self._parts(name, slopes) if math.isfinite(slopes.noise) else ():
                family = Directions((name,), where=where)
                yield family, point.slopes(family, slopes.step, _JUDGING, "part"), part

        doubts: list[Outcome] = []
        for family, measured, part in measurements():
            outcome = self._confirmed(family, measured, part)
            if isinstance(outcome, Disagrees) and _jumps_may_explain(outcome, slopes, size):
                outcome = Unsure(_TOO_ROUGH)
            if isinstance(outcome, Disagrees):
                return _with_scale(outcome, along) if family is anywhere and along else outcome
            doubts += [outcome] if outcome else []
        outcome = self._cleared(name, slopes, anywhere)
        if not (isinstance(outcome, Agrees) and outcome.resolution):
            return outcome if size else next(iter(doubts), outcome)
        if doubts:
            on_kink = replace(outcome, error=None, on_kink=True)
            return next((doubt for doubt in doubts if isinstance(doubt, Unsure)), on_kink)
        return replace(outcome, ratio=_ratio(along) if along else None)

    def _together(self, names: Sequence[str]) -> None:
        """Clears these inputs at once if it can, and otherwise halves them."""
        if sum(isinstance(outcome, Disagrees) for outcome in self.outcomes.values()) >= _MOST_FINDINGS:
            reason = "it was left unmeasured after other gradients disagreed with the forward"
            self.outcomes |= dict.fromkeys(names, Unsure(reason))
        elif self.point.forwards > _MOST_FORWARDS:
            self.outcomes |= dict.fromkeys(names, Unsure(f"it was not reached in {_MOST_FORWARDS:,} forward passes"))
        elif len(names) == 1:
            self.outcomes[names[0]] = self._alone(names[0])
        else:
            family, uphill = Directions(tuple(names)), Directions(tuple(names), uphill=True)
            slopes = self._at_best_step(self.point, family, min(self.sizes[name] for name in names))
            along = self._uphill(self.point, uphill, slopes.step)
            # What a sound gradient may be off by is a share of each input, and not of their sum.
            least = FINEST * min(self.sizes[name] for name in names)
            if slopes.gap > SUSPECT * slopes.noise + least or self._is_suspect(along, uphill):
                self._together(names[: len(names) // 2])
                self._together(names[len(names) // 2 :])
            else:
                self.outcomes |= {name: self._cleared(name, slopes, family) for name in names}
                # The noise of the strong inputs may have hidden the weak ones.
                left = [name for name in names if isinstance(self.outcomes[name], Unsure)]
                if 0 < len(left) < len(names):
                    self._together(left)

    def _bands(self) -> Iterator[list[str]]:
        band: list[str] = []
        for name in sorted(self.sizes, key=self.sizes.__getitem__, reverse=True):
            # Moving an input takes a direction and a copy.
            size = sum(8 * self.point.gradients[member].numel() for member in (*band, name))
            is_apart = len(self.sizes) <= _MOST_ALONE or size > self._memory
            if band and (is_apart or self.sizes[name] * _BAND < self.sizes[band[0]]):
                yield band
                band = []
            band.append(name)
        if band:
            yield band

    def run(self) -> dict[str, Outcome]:
        for band in self._bands():
            self._together(band)
        return self.outcomes


def _jumps_may_explain(found: Disagrees, anywhere: Slopes, size: float) -> bool:
    """Many jumps, as of a top-k gate, add up to a slope that is no part of the derivative.

    Along random directions they cancel, and leave a noise whose square bounds that slope.
    """
    roughness = anywhere.noise / (max(size, rms(anywhere.measured)) or math.inf)
    return anywhere.is_rough and found.error is not None and not found.error > SUSPECT * roughness**2


def _ratio(uphill: Slopes) -> float | None:
    """Returns the claimed slope along the gradient over the measured one, if the noise lets that mean anything."""
    claimed, measured = fmean(uphill.claimed), fmean(uphill.claimed) + fmean(uphill.gaps)
    return claimed / measured if abs(measured) > constants.PASS * uphill.noise else None


def _with_scale(found: Disagrees, uphill: Slopes) -> Disagrees:
    """Takes the figures from the slope along the gradient, which has less noise, if one factor explains the error."""
    ratio = _ratio(uphill)
    if ratio is None or found.error is None or abs(ratio - 1) < 0.8 * found.error:
        return found
    return replace(found, ratio=abs(ratio), error=abs(ratio - 1))
