"""Decides which NaN or Inf is a finding.

One that reaches a weight or its gradient is a `fail`. One that reaches only a loss is a `warn`. A run reports the first
of each, since once a NaN is in the weights every later step has one.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from gradlint.audit.coverage.call_site import CallSite, Job
from gradlint.audit.coverage.queue import CheckQueue
from gradlint.audit.nan.origin import Origin
from gradlint.audit.settings import Settings
from gradlint.results import Cause, Status


@dataclass
class NonFiniteLoss:
    step: int
    # A loss has no origin if it was computed between checked steps, and then the advice says how to get one.
    origin: Origin | None
    advice: str
    # This says what has been measured of its effect so far.
    effect: str = "no gradient was measured after it"


class NanFindings:
    def __init__(self, queue: CheckQueue, settings: Settings) -> None:
        self.queue, self.settings = queue, settings
        self.failed = self._warned = False
        # A GradScaler is at work, under which gradients are meant to overflow now and then.
        self.loss_is_scaled = False
        # This loss waits for the end of the step, by when it is known whether it reached a gradient.
        self.loss: NonFiniteLoss | None = None
        self._overflow: Origin | None = None

    def note_scaler(self) -> None:
        self.loss_is_scaled = True

    def take_overflow(self) -> Origin | None:
        """Returns where scaled gradients first overflowed since the last call, if a recorded call was seen to."""
        origin, self._overflow = self._overflow, None
        return origin

    def reached_loss(self, loss: NonFiniteLoss) -> None:
        if self.loss is None and not self.failed:
            self.loss = loss

    def reached_gradient(self, origin: Origin) -> None:
        """Takes a NaN or Inf in a weight's gradient. A loss scale excuses it, unless the loss was not finite either."""
        if not self.loss_is_scaled:
            self._fail(origin)
        elif self.loss:
            self._fail(self.loss.origin or origin)
        elif self._overflow is None:
            self._overflow = origin

    def loss_spread(self, loss: NonFiniteLoss) -> None:
        """Fails the run, because a weight or its gradient was measured after this loss and is not finite."""
        if loss.origin:
            self._fail(loss.origin)
        else:
            self.fail_without_origin("loss", loss.step, loss.advice)

    def _fail(self, origin: Origin) -> None:
        if not self.failed:
            self.failed = True
            # The explanation of the NaN replaces whatever an ordinary check found at that site.
            origin.site.fields = None
            explain = partial(origin.explain, self.settings)
            self.queue.add(Job(origin.site, origin.location, origin.step, explain, urgent=True))

    def fail_without_origin(self, what: str, step: int, advice: str) -> None:
        if not self.failed:
            self.failed = True
            message = f"the {what} stopped being finite on step {step}, where no op was seen to cause it; {advice}"
            self._record_for_step("fail", message, step)

    def _record_for_step(self, status: Status, message: str, step: int) -> None:
        site = self.queue.sites["non-finite", status] = CallSite("training step")
        site.record({"status": status, "cause": Cause.NON_FINITE_VALUE, "message": message}, site.location, step)

    def settle_loss(self) -> None:
        """Warns of a loss that was not finite and has led to no `fail`. Its step must be over."""
        loss, self.loss = self.loss, None
        if loss is None or self.failed or self._warned:
            return
        self._warned = True
        if origin := loss.origin:
            explain = partial(self._explain_loss, origin, loss.effect)
            self.queue.add(Job(origin.site, origin.location, origin.step, explain, urgent=True))
        else:
            message = f"the loss was not finite on step {loss.step}, where no op was seen to cause it"
            self._record_for_step("warn", f"{message}; {loss.effect}; {loss.advice}", loss.step)

    def _explain_loss(self, origin: Origin, effect: str) -> dict[str, Any]:
        fields = origin.explain(self.settings, "warn")
        return fields | {"message": f"{fields['message']}; {effect}"}
