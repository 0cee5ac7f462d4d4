"""Finds updates that are too small for the weights' dtype, so that rounding takes them away.

A warm-up and the tail of a decay lose theirs by design, so only steps near the run's highest learning rate count.
"""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from gradlint.audit.coverage.call_site import CallSite
from gradlint.results import Cause

# An update is lost when this share of it, by size, leaves its weights as they were.
LOST = 0.5
# Learning rates within this factor of the run's highest are those that it trains at.
NEAR = 2.0
_HALF = ("float16", "bfloat16")


class UpdateSize(NamedTuple):
    """The mean size of one parameter's exact update, and of the part of that update which changed no weight."""

    name: str
    elements: int
    size: float
    lost: float


class LearningRate:
    """Follows an optimizer's learning rate, summed over its groups, from step to step."""

    def __init__(self) -> None:
        self.now = self.peak = self.highest_measured = 0.0
        self._rising = self._has_fallen = self._below_base_rate = False

    @property
    def warming_up(self) -> bool:
        return self._rising or (self._below_base_rate and not self._has_fallen)

    def follow(self, optimizer: Optimizer, may_synchronize: bool) -> bool:
        """Reads the rate, and returns whether a warm-up has just ended, well above the rate of any measured step.

        A rate that is a tensor on an accelerator is read only if `may_synchronize`.
        """
        rates = [0 if group.get("lr") is None else group["lr"] for group in optimizer.param_groups]
        if not may_synchronize and any(isinstance(rate, Tensor) and not rate.is_cpu for rate in rates):
            return False
        before, self.now = self.now, float(sum(rates))
        was_rising, self._rising = self._rising, self.now > before and self.now >= self.peak > 0
        if self.now != before:
            self._has_fallen |= self.now < before
            # A scheduler keeps the rate that it works towards in "initial_lr".
            base_rate = sum(group.get("initial_lr", 0) for group in optimizer.param_groups)
            self._below_base_rate = NEAR * self.now < base_rate
        # The peak is above 0 once any step has been seen, so that a first step is never taken for a rise.
        self.peak = max(self.peak, self.now, math.ulp(0))
        return was_rising and not self._rising and self.now > NEAR * self.highest_measured


def _lost_part(updates: list[UpdateSize], dtype: str) -> str:
    """Returns a phrase for what was lost, or an empty string if the loss is small enough."""
    total = sum(update.size * update.elements for update in updates)
    lost = sum(update.lost * update.elements for update in updates)
    if lost > LOST * total:
        return f"{lost / total:.0%} of the update to the weights"
    # In float32 some parameter always has next to no gradient. In half, even ordinary ones such as a norm's gain stop.
    least = total / sum(update.elements for update in updates) / 10
    share, name = max(((u.lost / u.size, u.name) for u in updates if u.size > least), default=(0.0, ""))
    return f"{share:.0%} of the update to {name}" if share > LOST and dtype in _HALF else ""


class _Measurement(NamedTuple):
    rate: float
    step: int
    lost_part: str


class LostUpdates:
    """Measures one optimizer. `settle` judges it when it or the run ends, since only then is its peak rate known."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.rate = LearningRate()
        # Each dtype has a site. It keeps the highest-rate step that lost its update (True), and that did not (False).
        self._measured: dict[CallSite, dict[bool, _Measurement]] = defaultdict(dict)
        self.settle = weakref.finalize(optimizer, self._settle)

    def measure(self, site: CallSite, updates: list[UpdateSize], step: int) -> None:
        # This reason is shown only if no step is ever measured.
        site.give_up("its updates were all zero")
        if any(update.size for update in updates):
            new, kept = _Measurement(self.rate.now, step, _lost_part(updates, site.dtype)), self._measured[site]
            is_lost = bool(new.lost_part)
            kept[is_lost] = max(kept.get(is_lost, new), new, key=lambda measurement: measurement.rate)
            self.rate.highest_measured = max(self.rate.highest_measured, new.rate)

    def _settle(self) -> None:
        for site, kept in self._measured.items():
            lost, moved, half = kept.get(True), kept.get(False), site.dtype in _HALF
            lost_at_full_rate = lost is not None and NEAR * lost.rate >= self.rate.peak and not self.rate.warming_up
            # Weights in float32 that once moved, and no longer do, have converged.
            if moved and not (half and lost_at_full_rate):
                site.record({"status": "pass"}, site.location, moved.step)
            elif lost:
                message = f"{lost.lost_part} is too small for {site.dtype} to hold, and changes nothing"
                if lost_at_full_rate:
                    cure = "unless this is a warm-up, raise the learning rate"
                    if half:
                        cure = "keep a copy of the weights in float32"
                    fields = {"status": "warn", "cause": Cause.LOST_UPDATES, "message": f"{message}; {cure}"}
                else:
                    low = "it was measured only below the learning rate that the run aims for, as in a warm-up"
                    fields = {"status": "skip", "message": f"{message}, but {low}"}
                site.record(fields, site.location, lost.step)
