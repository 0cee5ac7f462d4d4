"""What is still noticed between checked steps: a loss or gradients that are not finite, and a collapsing loss scale."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.audit.capture.invocation import is_capturing, is_plain, local
from gradlint.audit.coverage.call_site import Entry, Job
from gradlint.audit.coverage.queue import Ledger
from gradlint.audit.nan.origin import Origin, Trail
from gradlint.call.source_location import Place

# A NaN spreads to every earlier layer, so a few small gradients are enough to show it.
SENTRIES, SENTRY_ELEMENTS = 4, 1 << 16
# Reading a value makes the host wait for an accelerator.
ACCELERATOR_LAG, MOST_READINGS = 16, 256
# A scaler that grows its scale overflows once. One that overflows twice in a row is worth watching.
SUSPICIOUS_OVERFLOWS = 2
# Under this, scaling no longer protects small gradients, and the overflow is the model's own.
COLLAPSED_SCALE = 1.0


def _sentries(optimizer: Optimizer) -> list[Tensor]:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    trained = [param for param in params if param.grad is not None and is_plain(local(param.grad))]
    small = [param for param in trained if param.numel() <= SENTRY_ELEMENTS] or trained[:1]
    return small[:: len(small) // SENTRIES + 1]


class _Reading(NamedTuple):
    step: int
    of_loss: bool
    value: Tensor
    advice: str


class Lookout:
    def __init__(self, ledger: Ledger, trail: Trail) -> None:
        self.ledger, self.trail = ledger, trail
        self._readings: list[_Reading] = []
        self._sentries = WeakIdKeyDictionary()
        self._stepped = False
        self._overflows = 0
        self._culprits: Counter[tuple[Entry, Place, str]] = Counter()
        self.collapsed = False

    def before_backward(self, roots: list[Tensor]) -> None:
        if self.trail.reported_on is None and not self.collapsed:
            self._note([root.detach() for root in map(local, roots) if root.numel() == 1 and is_plain(root)], True)

    def before_step(self, optimizer: Optimizer) -> None:
        self._stepped = True
        if self.trail.reported_on is not None or self.collapsed:
            return
        if (found_inf := getattr(optimizer, "found_inf", None)) is not None:
            self.trail.scaled = True
            self._note([found_inf.masked_fill(found_inf != 0, torch.inf)], False)
        else:
            if optimizer not in self._sentries:
                self._sentries[optimizer] = _sentries(optimizer)
            gradients = [param.grad for param in self._sentries[optimizer]]
            self._note([local(g).sum(dtype=torch.float32) for g in gradients if g is not None], False)

    def _note(self, values: list[Tensor], of_loss: bool) -> None:
        if not values or is_capturing(values[0].device):
            return
        self._readings += [_Reading(self.ledger.step, of_loss, value, self.ledger.advice) for value in values]
        if values[0].is_cpu or self._lag >= ACCELERATOR_LAG or len(self._readings) >= MOST_READINGS or self.alarmed:
            self.read()

    @property
    def _lag(self) -> int:
        return self.ledger.step - self._readings[0].step if self._readings else 0

    def read(self) -> None:
        late = self._lag > 0
        readings, self._readings = self._readings, []
        for reading in readings:
            if math.isfinite(value := reading.value.item()):
                continue
            # A scale can turn a finite loss into Inf, but not into NaN.
            if not self.trail.scaled or (reading.of_loss and math.isnan(value)):
                self._report_reading(reading)
            elif not reading.of_loss:
                self._stepped = False
                self._overflows = max(self._overflows, SUSPICIOUS_OVERFLOWS * late)

    def _report_reading(self, reading: _Reading) -> None:
        if self.trail.reported_on is None:
            self.trail.reported_on = reading.step
            message = f"the {'loss' if reading.of_loss else 'gradients'} stopped being finite on step {reading.step}"
            message += f", where no op was seen to cause it; {reading.advice}"
            entry = self.ledger.meet("non-finite", lambda: Entry("training step", "", "", Place(), due=0))
            entry.record({"status": "fail", "cause": "non-finite value", "message": message}, Place(), reading.step)

    @property
    def alarmed(self) -> bool:
        return self._overflows >= SUSPICIOUS_OVERFLOWS and not self.collapsed

    def scale_updated(self, scaler: Any) -> bool:
        """Returns whether the step was skipped."""
        origin, self.trail.overflow, self.trail.scaled = self.trail.overflow, None, True
        skipped, self._stepped = not self._stepped, False
        if not (skipped or origin):
            self._overflows = 0
            self._culprits.clear()
            return False
        self._overflows += 1
        if origin:
            self._culprits[origin.entry, origin.place, origin.what] += 1
        if self.alarmed and (scale := scaler.get_scale()) < COLLAPSED_SCALE and self._overflows > SUSPICIOUS_OVERFLOWS:
            self.collapsed = True
            self._report_collapse(origin, scale)
        return skipped

    def _report_collapse(self, origin: Origin | None, scale: float) -> None:
        found = f"the loss scale fell to {scale:.3g} after {self._overflows} overflows in a row"
        entry, place = Entry("GradScaler", "", "", Place(), due=0), Place()
        if origin:
            entry, place = Entry(origin.entry.op, origin.entry.dtype, origin.entry.shapes, origin.place), origin.place
            found += f", and {self._culprits[origin.entry, origin.place, origin.what]} of them began in this op"

        def explain() -> dict[str, Any]:
            fields = origin.explain(self.trail.settings) if origin else {"status": "fail", "message": "no op was seen"}
            return fields | {"cause": "loss scale collapsed", "message": f"{found}: {fields['message']}"}

        self.ledger.entries["collapse"] = entry
        self.ledger.queue(Job(entry, place, self.ledger.step, explain, urgent=True))
