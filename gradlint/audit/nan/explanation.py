"""Chooses the explanation of a bad step: its data, a weight, a divergence or an op."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from gradlint.audit.capture.tensors import NonFinite
from gradlint.audit.dataflow.ranks import world_size
from gradlint.audit.nan.advice import DATA_ADVICE, sentences, weight_advice
from gradlint.audit.nan.batch import bad_samples
from gradlint.audit.nan.divergence import Divergence, find_divergence
from gradlint.audit.nan.steps import History, Pass, Row, Step
from gradlint.audit.nan.tracing import Blame, bad_weights, trace_gradient, trace_loss
from gradlint.audit.nan.weights import TrainedWeights
from gradlint.audit.settings import Settings
from gradlint.results import Cause

# These causes name the op that was given a value at its edge.
_OF_ONE_OP = (Cause.NON_FINITE_MATHS, Cause.OUT_OF_RANGE)


class Explanation:
    """`rows` is the history up to the bad step. With `of_gradient`, the gradient is explained rather than the loss."""

    def __init__(
        self, step: Step, of_gradient: bool, rows: Sequence[Row], history: History, weights: TrainedWeights
    ) -> None:
        self.step, self._rows, self._usual, self._weights = step, rows, history.usual, weights
        if of_gradient:
            self.origin, self.bad_pass = step.gradient_origin or step.loss_origin, step.bad_gradient or step.bad_loss
        else:
            self.origin, self.bad_pass = step.loss_origin or step.gradient_origin, step.bad_loss or step.bad_gradient

    @property
    def _when(self) -> str:
        """With accumulation or skipped steps, it is the number of the pass that tells which batch it was."""
        number = self.bad_pass.number if self.bad_pass else self.step.number
        return f"on step {self.step.number}" + (f" (backward pass {number:,})" if number != self.step.number else "")

    def _from_batch(self, bad_pass: Pass) -> Blame | None:
        if (batch := bad_pass.batch) is None:
            return None
        for key, norm in batch.items():
            kind = NonFinite.NAN if math.isnan(norm) else NonFinite.INF
            # A checked step has shown what the first bad op was given.
            may_be_cause = key not in self._usual and (self.origin is None or self.origin.given == kind)
            if may_be_cause and not math.isfinite(norm):
                text = f"{key} came with {bad_samples(batch.by_sample[key])}"
                return Blame(Cause.NON_FINITE_INPUT, text, DATA_ADVICE)
        return None

    def _from_weight(self, bad_pass: Pass) -> Blame | None:
        ids = [*(bad_weights(bad_pass.graph) if bad_pass.graph else ()), *map(id, bad_pass.weights.not_finite())]
        weight = next((found for found in map(self._weights.with_id, ids) if found is not None), None)
        if weight is None:
            return None
        text = f"{self._weights.name(weight)} was not finite before the forward pass began"
        if len(self._rows) > 1:
            text += f", so the update of step {self._rows[-2].step}, or other code that writes the weights, spoiled it"
        return Blame(Cause.NON_FINITE_INPUT, text, weight_advice(weight, self.step.number))

    def _from_graph(self, bad_pass: Pass | None) -> Blame:
        if bad_pass is None:
            text = "the optimizer was given a gradient that is not finite, though those measured before it were finite"
            return Blame(Cause.NON_FINITE_VALUE, text, "check the code between the backward pass and the step")
        graph = bad_pass.graph if bad_pass.graph and bad_pass.graph.outline.roots else None
        if bad_pass.has_bad_loss:
            untraced = Blame(Cause.NON_FINITE_VALUE, "the loss was not finite, and could not be traced")
            return trace_loss(graph, self._usual) if graph else untraced
        norms = {id(weight): norm for weight, norm in bad_pass.gradients.items()}
        blame = trace_gradient(graph, norms, self._usual) if graph else None
        if blame and (blame.cause in _OF_ONE_OP or world_size() == 1):
            return blame
        weight = self._weights.name(bad_pass.gradients.not_finite()[-1])
        text = f"the loss was finite, and the gradient of {weight} is the last that was not"
        if world_size() == 1:
            return Blame(Cause.NON_FINITE_VALUE, text)
        return Blame(Cause.NON_FINITE_SHARED, f"{text}; ranks share their gradients, so any of them may have made it")

    @cached_property
    def _measured(self) -> Blame | None:
        """What the measurements of the bad step show. That is nothing where a recorded call shows more."""
        if self.bad_pass and (blame := self._from_batch(self.bad_pass)):
            return blame
        if self.origin:
            return None
        return (self.bad_pass and self._from_weight(self.bad_pass)) or self._from_graph(self.bad_pass)

    @cached_property
    def divergence(self) -> Divergence | None:
        """Growth explains whatever went wrong at its end. A mere jump of the learning rate explains no bad data."""
        found = self._measured
        is_data = any(each.advice == DATA_ADVICE for each in (found, self.origin) if each)
        has_other_cause = is_data or (found is not None and found.cause in _OF_ONE_OP)
        return find_divergence(self._rows, may_be_sudden=not has_other_cause)

    @cached_property
    def blame(self) -> Blame | None:
        """This is None where a recorded call is all the explanation there is."""
        if divergence := self.divergence:
            end = f"the {'loss' if self.step.has_bad_loss else 'gradients'} stopped being finite {self._when}"
            return Blame(Cause.DIVERGENCE, sentences(divergence.text, end), divergence.advice)
        if (found := self._measured) is None:
            return None
        again = f"if the run repeats, --at {self.step.number} follows every op of that step"
        # The first step is always checked.
        may_learn_more = found.cause in (Cause.NON_FINITE_VALUE, Cause.NON_FINITE_SHARED) and self.step.number > 1
        advice = sentences(found.advice, again) if may_learn_more else found.advice
        return found._replace(text=f"{self._when} {found.text}", advice=advice)

    def fields(self, settings: Settings, effect: str) -> dict[str, Any]:
        """Returns the fields of the finding. They have a status only if a kernel is at fault."""
        fields = self.origin.explain(settings) if self.origin else {}
        if self.origin and ("status" in fields or self.blame is None):
            return fields | {"message": sentences(fields["message"], effect, self.origin.advice_for(fields["cause"]))}
        assert self.blame
        return {"cause": self.blame.cause, "message": sentences(self.blame.text, effect, self.blame.advice)}
