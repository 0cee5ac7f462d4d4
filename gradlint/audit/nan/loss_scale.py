"""Follows a GradScaler's overflows, and reports a scale that collapses."""

from __future__ import annotations

from collections import Counter
from typing import Any

from gradlint.audit.coverage.call_site import CallSite, Job
from gradlint.audit.nan.advice import sentences
from gradlint.audit.nan.divergence import find_divergence
from gradlint.audit.nan.findings import NanFindings
from gradlint.audit.nan.origin import Origin
from gradlint.call.source_location import Location
from gradlint.results import Cause

# A scaler that grows its scale overflows once. One that overflows twice in a row is worth watching.
SUSPICIOUS_OVERFLOWS = 2
# Under this, scaling no longer protects small gradients, and the overflow is the model's own.
COLLAPSED_SCALE = 1.0


class Overflows:
    def __init__(self, findings: NanFindings) -> None:
        self.findings = findings
        # These count the overflows in a row, and how many of them began at each origin.
        self._count = 0
        self._origins: Counter[tuple[CallSite, Location, str]] = Counter()
        self.collapsed = False

    @property
    def scale_is_falling(self) -> bool:
        return self._count >= SUSPICIOUS_OVERFLOWS and not self.collapsed

    def suspect(self) -> None:
        """Takes an overflow that was read late, after which there may have been more."""
        self._count = max(self._count, SUSPICIOUS_OVERFLOWS)

    def follow(self, scaler: Any, overflowed: bool, origin: Origin | None) -> None:
        """Takes an update of the scale, with the call that first made a NaN or Inf if the step was checked."""
        if not overflowed:
            self._count = 0
            self._origins.clear()
            return
        self._count += 1
        if origin:
            self._origins[origin.site, origin.location, origin.tensor] += 1
        if self.scale_is_falling and self._count > SUSPICIOUS_OVERFLOWS and scaler.get_scale() < COLLAPSED_SCALE:
            self.collapsed = True
            self._report_collapse(origin, scaler.get_scale())

    def _report_collapse(self, origin: Origin | None, scale: float) -> None:
        findings, rows = self.findings, list(self.findings.history.rows)
        found = f"the loss scale fell to {scale:.3g} after {self._count} overflows in a row"
        site = CallSite("GradScaler")
        if origin:
            site = CallSite(origin.site.op, origin.site.dtype, origin.site.shapes, origin.location)
            found += f", and {self._origins[origin.site, origin.location, origin.tensor]} of them began in this op"
        until_first_overflow = rows[: max(len(rows) - self._count, 0) + 1]
        divergence = find_divergence(until_first_overflow, may_be_sudden=True) if rows else None
        history = findings.history_record(rows, divergence)

        def explain() -> dict[str, Any]:
            fields = origin.explain(findings.settings) if origin else {"message": "no op was seen"}
            advice = origin.advice_for(fields["cause"]) if origin else ""
            ending = (divergence.text, divergence.advice) if divergence else (advice,)
            message = sentences(f"{found}: {fields['message']}", *ending)
            return fields | {
                "status": "fail",
                "cause": Cause.LOSS_SCALE_COLLAPSED,
                "message": message,
                "history": history,
            }

        findings.queue.sites["collapse"] = site
        findings.queue.add(Job(site, site.location, findings.queue.step, explain, urgent=True))
