"""What an optimizer reads is the sum of that step's backward passes: none from an earlier step, and none lost."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from gradlint.audit.dataflow.events import BackwardPass, OptimizerStep
from gradlint.audit.dataflow.measurements import Measurements
from gradlint.audit.dataflow.weights import Norms, Weight, total_norm
from gradlint.audit.rules.rule import Finding, Rule
from gradlint.call.source_location import Line
from gradlint.report.wording import percent
from gradlint.results import RuleName, Status

# An old gradient under this share of what the optimizer reads is too small to matter.
SMALLEST_SHARE = 0.01
# Passes are thrown away now and then on purpose, to warm up or to skip a bad batch. On this many steps it is a habit.
_HABIT = 2


@dataclass(eq=False)
class _Pass:
    line: Line
    stack: int
    # This is the norm of all gradients after it.
    size: float
    # The program read its gradients, or had good reason to drop them. These optimizers have stepped on it.
    is_used: bool
    optimizers: set[int] = field(default_factory=set)
    # The program took the norm of its gradients, and may have found them too large.
    is_inspected: bool = False
    cleared_at: Line | None = None


@dataclass
class _Gradient:
    """The passes that one weight's `.grad` is the sum of, each with the norm of that sum after it."""

    passes: dict[_Pass, float] = field(default_factory=dict)
    norm: float = 0.0
    # These passes were cleared from it since the weight's last step.
    cleared: list[_Pass] = field(default_factory=list)


class GradientAccumulation(Rule):
    name = RuleName.GRADIENT_ACCUMULATION

    def __init__(self, measured: Measurements) -> None:
        super().__init__(measured)
        self._losses: Counter[Line] = Counter()
        self.forget()

    def forget(self) -> None:
        self._gradients: dict[Weight, _Gradient] = defaultdict(_Gradient)
        self._latest: _Pass | None = None

    def _catch_up(self, norms: Norms) -> None:
        """Accounts for what the program has done to the gradients since they were last measured."""
        uses = self.measured.gradient_uses
        for weight, gradient in self._gradients.items():
            norm = norms.get(weight, 0.0)
            # The program may have kept a gradient that it has cleared, as PCGrad does.
            for each in (*gradient.passes, *gradient.cleared):
                each.is_used |= uses.were_read
            for each in gradient.passes:
                each.is_inspected |= uses.were_inspected
            if not norm:
                for each in gradient.passes:
                    each.cleared_at = each.cleared_at or uses.cleared_at
                gradient.cleared += gradient.passes
                gradient.passes = {}
            elif norm != gradient.norm and any(each.optimizers for each in gradient.passes):
                gradient.passes = {}  # It was scaled or replaced after a step, and so is carried over on purpose.
            gradient.norm = norm

    def before_backward(self, backward: BackwardPass) -> None:
        self._catch_up(backward.before)

    def after_backward(self, backward: BackwardPass) -> None:
        may_be_dropped = not backward.is_followed or math.inf in backward.after.values()
        self._latest = _Pass(
            backward.line, backward.stack, total_norm(backward.after, backward.after), is_used=may_be_dropped
        )
        for weight in backward.reached():
            gradient = self._gradients[weight]
            gradient.passes[self._latest] = gradient.norm = backward.after[weight]

    def before_unscale(self, step: OptimizerStep) -> None:
        """A scaler may now skip the step, for an overflow here or on another rank."""
        for weight in step.weights:
            for each in self._gradients[weight].passes:
                each.is_used = True

    def before_step(self, step: OptimizerStep) -> None:
        gradients = {weight: self._gradients[weight] for weight in step.weights}
        # Clipping before this step is no sign that an old gradient is meant, so only clearing counts here.
        for weight, gradient in self._gradients.items():
            gradient.norm = step.norms.get(weight, 0.0) or gradient.norm
        self._catch_up(step.norms)
        self.has_examined |= any(self._latest in gradient.passes for gradient in gradients.values())
        self._find_old_passes(step, gradients)
        self._find_lost_passes(step, gradients)
        for gradient in gradients.values():
            gradient.cleared = []
            for each in gradient.passes:
                each.optimizers.add(step.optimizer_number)

    def after_step(self, step: OptimizerStep) -> None:
        """`step` has the norms from after the step, which some optimizers change."""
        for weight in step.weights:
            gradient = self._gradients[weight]
            gradient.norm = step.norms.get(weight, 0.0)
            if gradient.norm and not gradient.passes and self._latest is None:
                # The step that has just ended was not checked.
                gradient.passes = {_Pass(step.line, 0, 0.0, True, {step.optimizer_number}): gradient.norm}
            gradient.passes = dict.fromkeys(gradient.passes, gradient.norm) if gradient.norm else {}

    def _find_old_passes(self, step: OptimizerStep, gradients: dict[Weight, _Gradient]) -> None:
        # By the line of a backward pass, these have the norm of the old part of each gradient.
        own: dict[Line, Norms] = defaultdict(dict)
        others: dict[Line, Norms] = defaultdict(dict)
        whole: Norms = {}
        for weight, gradient in gradients.items():
            passes = list(gradient.passes)
            if not passes or passes[-1].optimizers:
                continue
            whole[weight] = gradient.passes[passes[-1]]
            for each in passes[:-1]:
                if step.optimizer_number in each.optimizers:
                    own[passes[-1].line][weight] = gradient.passes[each]
                elif each.optimizers and each.stack != passes[-1].stack:
                    others[each.line][weight] = gradient.passes[each]
        for line, old in own.items():
            message = f"the gradients are not cleared before the backward pass at {line}, so this step reads those of "
            self._report_old("fail", "stale", step, old, whole, f"{message}the last step again")
        for line, old in () if own else others.items():
            message = f"this step also reads what the backward pass at {line} left, which was for another optimizer"
            self._report_old("warn", "foreign", step, old, whole, message)

    def _report_old(self, status: Status, kind: str, step: OptimizerStep, old: Norms, whole: Norms, what: str) -> None:
        share = total_norm(old, old) / total_norm(whole, old)
        if share >= SMALLEST_SHARE:
            message = f"{what}. The old part is {percent(share)} the size of the whole"
            fix = "call this optimizer's zero_grad() before the first backward pass of each of its steps"
            names = [weight.name for weight in old]
            self.report(Finding(status, kind, step.line, names, message, fix, self.measured.step))

    def _find_lost_passes(self, step: OptimizerStep, gradients: dict[Weight, _Gradient]) -> None:
        """A pass is lost if nothing used it, and yet the step was made on no pass, or on others from the same line."""
        kept = {each for gradient in gradients.values() for each in gradient.passes}
        stacks = {each.stack for each in kept}
        lost: dict[_Pass, list[Weight]] = defaultdict(list)
        for weight, gradient in gradients.items():
            for each in gradient.cleared:
                if not (each.is_used or each.optimizers or each in kept) and (each.stack in stacks or not kept):
                    lost[each].append(weight)
        if not lost or (not kept and total_norm(step.norms, step.weights)):
            return
        if kept and all(each.is_inspected and each.size > min(other.size for other in kept) for each in lost):
            return  # The program skips spikes.
        first, weights = next(iter(lost.items()))
        line = first.cleared_at or first.line
        self._losses[line] += 1
        if self._losses[line] >= _HABIT or not (kept or first.is_inspected):
            message = (
                f"gradients are cleared before the optimizer has read them, so the step at {step.line} sees "
                f"{len(kept)} of its {len(kept) + len(lost)} backward passes"
            )
            fix = "call zero_grad() once for each step: after step(), or before its first backward pass"
            names = [weight.name for weight in weights]
            self.report(Finding("fail", "lost", line, names, message, fix, self.measured.step))
