"""Finds updates and weight decay that are too small for the weights' dtype, so that rounding takes them away.

A warm-up and the tail of a decay lose theirs by design, so only steps near the run's highest learning rate count.
"""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from gradlint.audit.coverage.call_site import CallSite
from gradlint.op_rules.optimizers import learning_rate
from gradlint.results import Cause

# An update is lost when this share of it, by size, leaves its weights as they were.
LOST = 0.5
# Learning rates within this factor of the run's highest are those that it trains at.
NEAR = 2.0
# A lost weight decay is reported if it should shrink the weights by this share: over the run, or over this many steps
# if the run is shorter. float32 loses a decay only below 3e-8 a step, which takes 300,000 steps to come to as much.
LOST_SHRINKAGE, SHORTEST_RUN = 0.01, 1000
# An optimizer may hold its updates back on this many first steps, with no sign of that in its learning rate.
_OWN_WARM_UP = 5
_HALF = ("float16", "bfloat16")
_FLOAT32_COPY = "keep a copy of the weights in float32"


class Rounding(NamedTuple):
    """What rounding did to one parameter in one step."""

    # These are the mean size of the exact update, and of the part of it which changed no weight.
    size: float
    lost: float
    # A weight decay that is rounded by itself should shrink the weights by the first share, and did so by the second.
    decay: float = 0.0
    kept_decay: float = 0.0
    # The optimizer rounds at random, or trains a finer copy of the weights, so that nothing is lost in the long run.
    compensates: bool = False


class MeasuredParam(NamedTuple):
    name: str
    elements: int
    # This share of the weights that have a gradient did not change.
    unchanged: float
    # This is None if the exact update is not known.
    rounding: Rounding | None


class LearningRate:
    """Follows an optimizer's learning rate, summed over its groups, from step to step."""

    def __init__(self) -> None:
        self.now = self.peak = self.highest_measured = 0.0
        # This is the sum of the rates of all steps so far.
        self.total = 0.0
        self._rising = self._has_fallen = self._below_base_rate = False

    @property
    def warming_up(self) -> bool:
        return self._rising or (self._below_base_rate and not self._has_fallen)

    def follow(self, optimizer: Optimizer, may_synchronize: bool) -> bool:
        """Reads the rate, and returns whether a warm-up has just ended, well above the rate of any measured step.

        A rate that is a tensor on an accelerator is read only if `may_synchronize`.
        """
        rates = list(map(learning_rate, optimizer.param_groups))
        if not may_synchronize and any(isinstance(rate, Tensor) and not rate.is_cpu for rate in rates):
            self.total += self.now
            return False
        before, self.now = self.now, float(sum(rates))
        self.total += self.now
        was_rising, self._rising = self._rising, self.now > before and self.now >= self.peak > 0
        if self.now != before:
            self._has_fallen |= self.now < before
            # A scheduler keeps the rate that it works towards in "initial_lr".
            base_rate = sum(group.get("initial_lr") or 0 for group in optimizer.param_groups)
            self._below_base_rate = NEAR * self.now < base_rate
        # The peak is above 0 once any step has been seen, so that a first step is never taken for a rise.
        self.peak = max(self.peak, self.now, math.ulp(0))
        return was_rising and not self._rising and self.now > NEAR * self.highest_measured


def _lost_part(known: list[tuple[MeasuredParam, Rounding]], dtype: str) -> str:
    """Returns a phrase for what was lost, or an empty string if the loss is small enough."""
    total = sum(rounding.size * param.elements for param, rounding in known)
    lost = sum(rounding.lost * param.elements for param, rounding in known)
    if lost > LOST * total:
        return f"{lost / total:.0%} of the update to the weights"
    # In float32 some parameter always has next to no gradient. In half, even ordinary ones such as a norm's gain stop.
    least = total / sum(param.elements for param, _ in known) / 10
    shares = [(rounding.lost / rounding.size, param.name) for param, rounding in known if rounding.size > least]
    share, name = max(shares, default=(0.0, ""))
    return f"{share:.0%} of the update to {name}" if share > LOST and dtype in _HALF else ""


def _mean_decay(known: list[tuple[MeasuredParam, Rounding]]) -> tuple[float, float]:
    """Returns the exact and the real shrinkage of the weights that have a decay."""
    decayed = [(param.elements, rounding) for param, rounding in known if rounding.decay > 0]
    count = sum(elements for elements, _ in decayed) or 1
    exact = sum(elements * rounding.decay for elements, rounding in decayed)
    return exact / count, sum(elements * rounding.kept_decay for elements, rounding in decayed) / count


def _why_unmeasured(params: list[MeasuredParam]) -> str:
    unknown = [param for param in params if param.rounding is None]
    if not unknown:
        return "its updates were all zero"
    share = sum(param.unchanged * param.elements for param in unknown) / sum(param.elements for param in unknown)
    return (
        f"{share:.0%} of the weights that have a gradient did not change in a step; whether that loses updates is not "
        "known, since the step is out of sight, and may round at random or keep the remainder"
    )


class _Measurement(NamedTuple):
    rate: float
    step: int
    lost_part: str
    decay: float
    kept_decay: float


class LostUpdates:
    """Measures one optimizer. `settle` judges it when it or the run ends, since only then is its peak rate known."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.rate = LearningRate()
        # Each dtype has a site. Of the steps that lost their update (True), and of those that did not (False), it keeps
        # the one with the highest rate, and the latest among equals.
        self._measured: dict[CallSite, dict[bool, _Measurement]] = defaultdict(dict)
        # The optimizer was seen to make up for rounding in these.
        self._compensated: set[CallSite] = set()
        self.settle = weakref.finalize(optimizer, self._settle)

    def measure(self, site: CallSite, params: list[MeasuredParam], step: int) -> None:
        # This reason is shown only if no step is ever measured.
        site.give_up(_why_unmeasured(params))
        known = [(param, param.rounding) for param in params if param.rounding is not None]
        if known and all(rounding.compensates for _, rounding in known):
            self._compensated.add(site)
            site.record({"status": "pass"}, site.location, step)
        elif any(rounding.size for _, rounding in known):
            new = _Measurement(self.rate.now, step, _lost_part(known, site.dtype), *_mean_decay(known))
            is_lost, kept = bool(new.lost_part), self._measured[site]
            kept[is_lost] = max(new, kept.get(is_lost, new), key=lambda measurement: measurement.rate)
            self.rate.highest_measured = max(self.rate.highest_measured, new.rate)

    def _is_at_full_rate(self, measurement: _Measurement) -> bool:
        return NEAR * measurement.rate >= self.rate.peak and not self.rate.warming_up

    def _outweighs(self, lost: _Measurement, moved: _Measurement, dtype: str) -> bool:
        """Returns whether a step that lost its update counts, though another step did not lose its own."""
        # Weights in float32 that once moved, and no longer do, have converged.
        if dtype not in _HALF:
            return False
        # Some optimizers warm up by themselves, at a steady rate, as RAdam does.
        was_warm_up = lost.step <= _OWN_WARM_UP < moved.step and NEAR * moved.rate >= lost.rate
        return self._is_at_full_rate(lost) and not was_warm_up

    def _settle(self) -> None:
        for site, kept in self._measured.items():
            if site in self._compensated:
                continue
            lost, moved = kept.get(True), kept.get(False)
            if moved and not (lost and self._outweighs(lost, moved, site.dtype)):
                site.record(self._judge_decay(moved, site.dtype), site.location, moved.step)
            elif lost:
                site.record(self._judge_loss(lost, site.dtype), site.location, lost.step)

    def _judge_loss(self, lost: _Measurement, dtype: str) -> dict[str, Any]:
        message = f"{lost.lost_part} is too small for {dtype} to hold, and changes nothing"
        if not self._is_at_full_rate(lost):
            low = "it was measured only below the learning rate that the run aims for, as in a warm-up"
            return {"status": "skip", "message": f"{message}, but {low}"}
        cure = _FLOAT32_COPY if dtype in _HALF else "unless this is a warm-up, raise the learning rate"
        return {"status": "warn", "cause": Cause.LOST_UPDATES, "message": f"{message}; {cure}"}

    def _judge_decay(self, measured: _Measurement, dtype: str) -> dict[str, Any]:
        lost = measured.decay - measured.kept_decay
        if lost <= LOST * measured.decay or not self._is_at_full_rate(measured):
            return {"status": "pass"}
        # The run counts as this many steps at the measured rate.
        steps = max(round(self.rate.total / measured.rate), SHORTEST_RUN)
        if (shrinkage := 1 - (1 - min(lost, 1)) ** steps) < LOST_SHRINKAGE:
            return {"status": "pass"}
        message = (
            f"{lost / measured.decay:.0%} of the weight decay is too small for {dtype} to hold, and changes nothing, "
            f"though it should shrink the weights by {shrinkage:.0%} in {steps:,} such steps; "
            f"{_FLOAT32_COPY if dtype in _HALF else 'apply it less often, and more strongly'}"
        )
        return {"status": "warn", "cause": Cause.LOST_UPDATES, "message": message}
