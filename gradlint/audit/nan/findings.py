"""Decides which NaN or Inf is a finding.

One that reaches the weights is a `fail`, and so is one in the gradients of a program that takes no step after it. One
that is shown to have spared the model is a `warn`. A run reports the first of each, since once a NaN is in the weights
every later step has one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradlint.audit.coverage.call_site import CallSite, Job
from gradlint.audit.coverage.queue import CheckQueue
from gradlint.audit.nan.divergence import Divergence
from gradlint.audit.nan.explanation import Explanation
from gradlint.audit.nan.origin import Origin
from gradlint.audit.nan.saved_values import GraphReader
from gradlint.audit.nan.steps import History, Row, Step
from gradlint.audit.nan.weights import TrainedWeights
from gradlint.audit.settings import Settings
from gradlint.call.source_location import Locator
from gradlint.results import HistoryRecord, Status


def _start_of_harm(step: Step, bad: Sequence[Step], steps: Sequence[Step]) -> Step:
    """Goes back over the bad updates just before this step, since one may have spoiled an unmeasured weight."""
    for earlier in reversed(steps[: steps.index(step)]):
        if earlier not in bad or earlier.was_skipped:
            break
        step = earlier
    return step


class NanFindings:
    def __init__(self, queue: CheckQueue, settings: Settings, locator: Locator) -> None:
        self.queue, self.settings, self.locator = queue, settings, locator
        self.history, self.graphs, self.weights = History(), GraphReader(), TrainedWeights(locator)
        self.failed = self._warned = False
        # Under a GradScaler, gradients are meant to overflow now and then.
        self.scaler: Any = None
        # This is the step that is running.
        self.step = Step()

    @property
    def loss_is_scaled(self) -> bool:
        return self.scaler is not None

    def reached_loss(self, origin: Origin) -> None:
        if not self.failed:
            self.step.loss_origin = self.step.loss_origin or origin

    def reached_gradient(self, origin: Origin) -> None:
        if not self.failed:
            self.step.gradient_origin = self.step.gradient_origin or origin

    def history_record(self, rows: Sequence[Row], divergence: Divergence | None) -> HistoryRecord | None:
        if not any(row.loss is not None or row.gradient_norm is not None for row in rows):
            return None
        share = self.weights.share_of(self.weights.sampled())
        onset = divergence.step if divergence else None
        return HistoryRecord(steps=tuple(row.record() for row in rows), gradient_share=share, onset=onset)

    def settle(self, steps: Sequence[Step]) -> None:
        """Takes steps that are over and have been read. It reports the first bad one, and the first that did harm."""
        bad: dict[Step, list[Row]] = {}
        for step in steps:
            self.history.add_step(step)
            if (
                step.has_bad_loss
                or step.applied_bad_gradient
                or (step.has_bad_gradient and not self._is_overflow(step))
            ):
                bad[step] = list(self.history.rows)
        if not bad or self.failed:
            return
        first, (harmful, effect) = next(iter(bad)), self._harm(list(bad), steps)
        if first is not harmful and not self._warned:
            self._warned = True
            self._report("warn", first, bad[first], self._why_harmless(first, harmful))
        if harmful:
            self.failed = True
            self._report("fail", harmful, bad[harmful], effect)

    def _is_overflow(self, step: Step) -> bool:
        """A loss scale excuses bad gradients, unless the step was also the first with bad data or an op at an edge."""
        if not self.loss_is_scaled:
            return False
        is_comparable = step.gradient_origin is None and self.history.has_sound_pass
        return not (is_comparable and step.bad_gradient and step.bad_gradient.causes() - self.history.usual)

    def _harm(self, bad: Sequence[Step], steps: Sequence[Step]) -> tuple[Step | None, str]:
        """Returns the first of the bad steps that did harm, with words for that harm if it is not the usual one."""
        for step in bad:
            took_no_step = not (step.rates or self.loss_is_scaled)
            if step.applied_bad_gradient or (took_no_step and step.has_bad_gradient):
                return _start_of_harm(step, bad, steps), ""
        # Only a few gradients were measured, and they are gone. But a NaN that reached the model is still there.
        weights, statistics = self.weights.spoiled()
        if weights:
            return _start_of_harm(bad[-1], bad, steps), ""
        with_bad_loss = [step for step in bad if step.has_bad_loss]
        if statistics and with_bad_loss:
            name = self.weights.name(statistics[0])
            effect = f"the weights are still finite, but {name} is not, which spoils the model in eval mode"
            return with_bad_loss[0], effect
        return None, ""

    @staticmethod
    def _why_harmless(step: Step, later: Step | None) -> str:
        if step.was_skipped:
            return "the GradScaler skipped that step, so it reached no weight"
        if not step.rates:
            was_measured = step.gradient_norm is not None
            return "no NaN or Inf was found in the gradients" if was_measured else "no gradient was measured after it"
        if later:
            return "the gradients that were measured at the optimizer's step were finite"
        return "it reached no weight: all were still finite afterwards"

    def _report(self, status: Status, step: Step, rows: list[Row], effect: str) -> None:
        of_gradient = status == "fail" and not self.loss_is_scaled
        explanation = Explanation(step, of_gradient, rows, self.history, self.weights)
        if explanation.bad_pass and explanation.bad_pass.graph:
            self.graphs.locate(explanation.bad_pass.graph.outline)
        if origin := explanation.origin:
            site, location = origin.site, origin.location
            if status == "fail":  # The explanation of the NaN replaces whatever an ordinary check found at that site.
                site.fields = None
        else:
            assert explanation.blame
            op, dtype, location = explanation.blame.place
            site = self.queue.sites["non-finite", status] = CallSite(op, dtype)
        history = self.history_record(rows, explanation.divergence)

        def explain() -> dict[str, Any]:
            fields = explanation.fields(self.settings, effect)
            return fields | {"status": "fail" if "status" in fields else status, "history": history}

        self.queue.add(Job(site, location, step.number, explain, urgent=True))
