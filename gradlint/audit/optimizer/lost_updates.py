"""Updates that rounding takes away. A warm-up and the tail of a decay lose theirs by design, so they do not count."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from gradlint.audit.coverage.call_site import Entry

# An update is lost when this share of it, by size, leaves its weights as they were.
LOST = 0.5
# Learning rates within this factor of the run's highest are those that it trains at.
NEAR = 2.0
_HALF = ("float16", "bfloat16")
_CURES = {True: "keep a copy of the weights in float32", False: "unless this is a warm-up, raise the learning rate"}


class Movement(NamedTuple):
    """Of one parameter: the mean size of its exact update, and of the part of that which did not move a weight."""

    name: str
    elements: int
    size: float
    lost: float


class Rate:
    """An optimizer's learning rate, summed over its groups, from step to step."""

    def __init__(self) -> None:
        self.now = self.peak = self.measured = 0.0
        self._rising = self._has_fallen = self._held_down = False

    @property
    def warming_up(self) -> bool:
        return self._rising or (self._held_down and not self._has_fallen)

    def follow(self, optimizer: Optimizer, may_wait: bool) -> bool:
        """Whether it has stopped rising, well above any at which a step was measured. `may_wait` for an accelerator."""
        rates = [0 if group.get("lr") is None else group["lr"] for group in optimizer.param_groups]
        if not may_wait and any(isinstance(rate, Tensor) and not rate.is_cpu for rate in rates):
            return False
        before, self.now = self.now, float(sum(rates))
        was_rising, self._rising = self._rising, self.now > before and self.now >= self.peak > 0
        if self.now != before:
            self._has_fallen |= self.now < before
            # A scheduler keeps the rate that it works towards.
            self._held_down = NEAR * self.now < sum(group.get("initial_lr", 0) for group in optimizer.param_groups)
        self.peak = max(self.peak, self.now, math.ulp(0))
        return was_rising and not self._rising and self.now > NEAR * self.measured


def _loss(movements: list[Movement], dtype: str) -> str:
    """What was lost, if that is too much."""
    total = sum(movement.size * movement.elements for movement in movements)
    lost = sum(movement.lost * movement.elements for movement in movements)
    if lost > LOST * total:
        return f"{lost / total:.0%} of the update to the weights"
    # In float32 some parameter always has next to no gradient. In half, ordinary ones such as a norm's gain stall.
    least = total / sum(movement.elements for movement in movements) / 10
    share, name = max(((m.lost / m.size, m.name) for m in movements if m.size > least), default=(0.0, ""))
    return f"{share:.0%} of the update to {name}" if share > LOST and dtype in _HALF else ""


class _Measurement(NamedTuple):
    rate: float
    step: int
    loss: str


class Stalls:
    """Of one optimizer. `settle` gives the verdict when it or the run ends, since only then is its peak rate known."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.rate = Rate()
        # For each dtype's entry, the measurement at the highest rate that lost its update, and that did not.
        self._measured: dict[Entry, dict[bool, _Measurement]] = defaultdict(dict)
        self.settle = weakref.finalize(optimizer, self._settle)

    def measure(self, entry: Entry, movements: list[Movement], step: int) -> None:
        entry.reason, entry.due = "its updates were all zero", 0
        if any(movement.size for movement in movements):
            new, kept = _Measurement(self.rate.now, step, _loss(movements, entry.dtype)), self._measured[entry]
            kept[bool(new.loss)] = max(kept.get(bool(new.loss), new), new, key=lambda measured: measured.rate)
            self.rate.measured = max(self.rate.measured, new.rate)

    def _settle(self) -> None:
        for entry, kept in self._measured.items():
            lost, moved, half = kept.get(True), kept.get(False), entry.dtype in _HALF
            in_earnest = lost is not None and NEAR * lost.rate >= self.rate.peak and not self.rate.warming_up
            # Weights in float32 that once moved, and no longer do, have converged.
            if moved and not (half and in_earnest):
                entry.record({"status": "pass"}, entry.place, moved.step)
            elif lost:
                message = f"{lost.loss} is too small for {entry.dtype} to hold, and changes nothing"
                if in_earnest:
                    cure = _CURES[half]
                    fields = {"status": "warn", "cause": "lost updates", "message": f"{message}; {cure}"}
                else:
                    low = "it was measured only below the learning rate that the run aims for, as in a warm-up"
                    fields = {"status": "skip", "message": f"{message}, but {low}"}
                entry.record(fields, entry.place, lost.step)
