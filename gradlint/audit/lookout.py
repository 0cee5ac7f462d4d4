"""What is still noticed between checked steps: gradients that stop being finite, and a loss scale that collapses."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradlint.audit.invocation import is_plain, local
from gradlint.audit.ledger import Entry, Job, Ledger
from gradlint.audit.nonfinite import Origin, Trail
from gradlint.audit.place import Place

# A NaN spreads to every earlier layer, so a few small gradients are enough to show it.
SENTRIES, SENTRY_ELEMENTS = 4, 1 << 16
# Reading a value makes the host wait for an accelerator.
ACCELERATOR_LAG = 16
# A scaler that grows its scale overflows once. One that overflows twice in a row is worth watching.
SUSPICIOUS_OVERFLOWS = 2
# Under this, scaling no longer protects small gradients, and the overflow is the model's own.
COLLAPSED_SCALE = 1.0


def _sentries(optimizer: Optimizer) -> list[Tensor]:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    trained = [param for param in params if param.grad is not None and is_plain(local(param.grad))]
    small = [param for param in trained if param.numel() <= SENTRY_ELEMENTS] or trained[:1]
    return small[:: len(small) // SENTRIES + 1]


class Lookout:
    def __init__(self, ledger: Ledger, trail: Trail) -> None:
        self.ledger, self.trail = ledger, trail
        self._sums: list[tuple[int, Tensor]] = []
        self._sentries: WeakKeyDictionary[Optimizer, list[Tensor]] = WeakKeyDictionary()
        self._stepped = False
        self._overflows = 0
        self._culprits: Counter[tuple[Entry, Place, str]] = Counter()
        self.collapsed = False

    def before_step(self, optimizer: Optimizer) -> None:
        self._stepped = True
        if self.trail.reported_on is not None or self.collapsed:
            return
        if (found_inf := getattr(optimizer, "found_inf", None)) is not None:
            self.trail.scaled = True
            self._sums.append((self.ledger.step, found_inf.masked_fill(found_inf != 0, torch.inf)))
        else:
            if optimizer not in self._sentries:
                self._sentries[optimizer] = _sentries(optimizer)
            gradients = [local(param.grad) for param in self._sentries[optimizer] if param.grad is not None]
            self._sums += [(self.ledger.step, gradient.sum(dtype=torch.float32)) for gradient in gradients]
        if self._sums and (self._sums[-1][1].is_cpu or self._lag >= ACCELERATOR_LAG or self.alarmed):
            self.read()

    @property
    def _lag(self) -> int:
        return self.ledger.step - self._sums[0][0] if self._sums else 0

    def read(self) -> None:
        late = self._lag > 0
        sums, self._sums = self._sums, []
        step = next((step for step, value in sums if not math.isfinite(value.item())), None)
        if step is None:
            return
        if self.trail.scaled:
            self._stepped = False
            self._overflows = max(self._overflows, SUSPICIOUS_OVERFLOWS * late)
        elif self.trail.reported_on is None:
            self.trail.reported_on = step
            message = f"the gradients stopped being finite on step {step}, where no op was seen to cause it"
            message += f"; to watch that step closely, run again with --at {step}"
            entry = self.ledger.meet("non-finite", lambda: Entry("training step", "", "", Place(), due=0))
            entry.record({"status": "fail", "cause": "non-finite value", "message": message}, Place(), step)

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
            self._report(origin, scale)
        return skipped

    def _report(self, origin: Origin | None, scale: float) -> None:
        found = f"the loss scale fell to {scale:.3g} after {self._overflows} overflows in a row"
        entry, place = Entry("GradScaler", "", "", Place(), due=0), Place()
        if origin:
            entry, place = Entry(origin.entry.op, origin.entry.dtype, origin.entry.shapes, origin.place), origin.place
            found += f", and {self._culprits[origin.entry, origin.place, origin.what]} of them began in this op"

        def explain() -> dict[str, Any]:
            fields = origin.explain(self.trail.settings) if origin else {"status": "fail", "message": "no op was seen"}
            return fields | {"cause": "loss scale collapsed", "message": f"{found}: {fields['message']}"}

        self.ledger.entries["collapse"] = entry
        self.ledger.jobs.append(Job(entry, place, self.ledger.step, explain, urgent=True))
