"""Gradients that a GradScaler has scaled are unscaled once, before they are clipped or used."""

from __future__ import annotations

import math

from torch import Tensor

from gradlint.audit.dataflow.events import BackwardPass, OptimizerStep
from gradlint.audit.dataflow.measurements import Measurements
from gradlint.audit.dataflow.weights import Norms, Weight, total_norm
from gradlint.audit.rules.rule import Finding, Rule
from gradlint.call.source_location import Line
from gradlint.call.tensors import node_of
from gradlint.results import RuleName
from gradlint.torch_private import leaf_of, scaler_state

_SCALED = "gradlint scaled"
# A scale under this changes too little to tell from what else a program does to its gradients.
SMALLEST_SCALE = 8.0


class Unscaling(Rule):
    name = RuleName.UNSCALING

    def __init__(self, measured: Measurements) -> None:
        super().__init__(measured)
        self.forget()

    def forget(self) -> None:
        self._scale = 1.0
        # A scaled pass has stopped at an activation, from whose gradient later passes of the step may go on.
        self._is_split = False
        # These weights hold a scaled gradient, which had this norm after the last pass.
        self._scaled: Norms = {}
        # These hold the gradient of a loss that was not scaled, from this line.
        self._plain: dict[Weight, Line] = {}
        # The scaler has unscaled the gradients of these. A scaled pass on this line came after that.
        self._unscaled: set[Weight] = set()
        self._too_late: dict[Weight, Line] = {}

    def after_scale(self, scaled: list[Tensor], scale: float) -> None:
        self._scale = scale
        for tensor in scaled:
            if (node := node_of(tensor)) is not None:
                node.metadata[_SCALED] = True

    def after_backward(self, backward: BackwardPass) -> None:
        is_scaled = self._scale > 1 and (self._is_split or any(_SCALED in node.metadata for node in backward.nodes))
        if is_scaled:
            leaves = (leaf for leaf in map(leaf_of, backward.nodes) if leaf is not None)
            self._is_split |= not all(map(self.measured.weights.find, leaves))
        for weight in backward.reached():
            if weight not in backward.before:
                self._drop(weight)
            if is_scaled and weight in self._unscaled:
                self._too_late[weight] = backward.line
            if is_scaled or weight in self._scaled:
                self._scaled[weight] = backward.after[weight]
            if not is_scaled:
                self._plain[weight] = backward.line

    def _drop(self, weight: Weight) -> None:
        for known in (self._scaled, self._plain, self._too_late):
            known.pop(weight, None)
        self._unscaled.discard(weight)

    def _report(self, kind: str, line: Line, weights: list[Weight], message: str, fix: str) -> None:
        names = [weight.name for weight in weights]
        self.report(Finding("fail", kind, line, names, message, fix, self.measured.step))

    def _kept_share(self, step: OptimizerStep, weights: list[Weight]) -> float | None:
        """Returns the gradients' size now over that after the last pass, or None if they have overflowed."""
        before = total_norm(self._scaled, weights)
        return total_norm(step.norms, weights) / before if 0 < before < math.inf else None

    def before_unscale(self, step: OptimizerStep) -> None:
        scale, uses = self._scale, self.measured.gradient_uses
        weights = [weight for weight in step.weights if weight in self._scaled and weight in step.norms]
        if scale >= SMALLEST_SCALE and (plain := [w for w in step.weights if w in self._plain and w in step.norms]):
            message = f"this loss is not scaled, but its gradients are divided by the scale of {scale:g} with the rest"
            self._report("not-scaled", self._plain[plain[0]], plain, message, "pass every loss through scaler.scale()")
        kept = self._kept_share(step, weights)
        self._unscaled.update(weights)
        if kept is None or scale < SMALLEST_SCALE:
            return
        self.has_examined = True
        fix = "call scaler.unscale_(optimizer) before anything reads or changes the gradients"
        effect = f"The optimizer gets {kept:.2g} times the gradient"
        knows_scale = self.measured.program_knows_scale
        size = total_norm(step.norms, weights) if uses.threshold is None else uses.threshold
        was_clipped = uses.were_inspected and kept < (0.01 if uses.threshold is None else 0.9)
        # A threshold that was multiplied by the scale is of the scale's size. One that was not is near 1.
        largest = min(math.sqrt(scale), scale / 500) if knows_scale or uses.threshold is None else scale / 20
        # After unscaling by hand, a clipping function may have shrunk them further.
        if knows_scale and uses.changed_at and (0.99 if uses.threshold is None else 0) < kept * scale < 1.01:
            message = f"the gradients are divided by the scale of {scale:g} here, and by the scaler again. {effect}"
            self._report("twice", uses.changed_at, weights, message, fix)
        elif was_clipped and size < largest:
            message = f"the gradients are clipped while they are still scaled by {scale:g}, so the real threshold is "
            message += f"{size / scale:.2g} and not {size:.3g}. {effect}"
            self._report("clipped", uses.clipped_at or uses.changed_at or step.line, weights, message, fix)

    def before_step(self, step: OptimizerStep) -> None:
        if scaler_state(step.optimizer)[1] is not None:  # A fused optimizer unscales by itself.
            self.before_unscale(step)
        scale = self._scale
        scaled = [weight for weight in step.weights if weight in self._scaled and weight not in self._unscaled]
        # The program may have unscaled by hand, and then clipped too.
        if scale >= SMALLEST_SCALE and (kept := self._kept_share(step, scaled)) is not None:
            self.has_examined = True
            if kept * scale >= SMALLEST_SCALE / 2:
                message = (
                    f"the optimizer steps on gradients that were never unscaled, and are {kept * scale:.5g} times "
                )
                message += "too large"
                self._report("never", step.line, scaled, message, "call scaler.step(optimizer), and scaler.update()")
        if late := [weight for weight in step.weights if weight in self._too_late]:
            message = f"this pass adds gradients that are scaled by {scale:g} to ones that were already unscaled"
            fix = "call scaler.unscale_(optimizer) once, after the last backward pass of the step"
            self._report("too-early", self._too_late[late[0]], late, message, fix)
        for weight in step.weights:
            self._drop(weight)
        self._is_split = False
