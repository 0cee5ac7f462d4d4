"""A weight that is used and meant to train gets a gradient, and an optimizer moves it.

One step settles nothing, since a GAN's networks take turns and a factor may start at zero. So a weight is a suspect
until it gets a gradient or moves, and only those that are left at the end are findings.
"""

from __future__ import annotations

from collections import defaultdict

from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.audit.dataflow.events import BackwardPass, Op, OptimizerStep
from gradlint.audit.dataflow.measurements import Measurements
from gradlint.audit.dataflow.values import How
from gradlint.audit.dataflow.weight_history import Histories, History
from gradlint.audit.rules.rule import Finding, Rule
from gradlint.call.source_location import Line
from gradlint.report.wording import count, percent
from gradlint.results import RuleName, Status

# An optimizer has had its chance to step after this many backward passes, and to move a weight after this many steps.
_PASSES_TO_STEP, _STEPS_TO_MOVE = 5, 3
_FREEZE = "if they are meant to stay as they are, call requires_grad_(False) on them"


def _elements(histories: list[History]) -> int:
    return sum(history.weight.elements for history in histories)


class UntrainedWeights(Rule):
    name = RuleName.UNTRAINED_WEIGHTS

    def __init__(self, measured: Measurements) -> None:
        super().__init__(measured)
        self._histories = Histories(measured.weights, measured.values)
        self._passes, self._has_stepped = 0, False
        self._optimizers = WeakIdKeyDictionary()

    def after_op(self, op: Op) -> None:
        self._histories.note_op(op)

    def after_backward(self, backward: BackwardPass) -> None:
        self._passes += 1
        self._histories.note_pass(backward)
        if self._passes in (1, _PASSES_TO_STEP):
            self._histories.look(self.measured.step - 1)
        if self._passes == _PASSES_TO_STEP:
            self._histories.find_other_optimizers()

    def before_unscale(self, step: OptimizerStep) -> None:
        for history in map(self._histories.of, step.weights):
            history.is_optimizer_used = True

    def before_step(self, step: OptimizerStep) -> None:
        self._histories.note_step(step, self.measured.step - 1)
        self._histories.look(self.measured.step - 1)
        if not self._has_stepped:
            self._has_stepped = True
            self._histories.find_other_optimizers()

    def every_step(self, optimizer: Optimizer) -> None:
        """The model may be gone when the run ends, so the suspects are looked at on steps 4, 8, 16 and so on."""
        if optimizer not in self._optimizers:
            self._optimizers[optimizer] = None
            for history in map(self._histories.of, self.measured.weights.held_by(optimizer)):
                history.is_held = history.is_optimizer_used = True
        if self.measured.step.bit_count() == 1:
            self._histories.look(self.measured.step - 1)

    def finish(self, may_wait: bool) -> None:
        self._histories.look(self.measured.step - 1)
        self.has_examined = any(history.reaches_loss and history.stepped_by for history in self._histories)
        self.found.clear()
        self._find_without_gradient()
        self._find_without_optimizer()
        self._find_never_moved()

    def _report(self, status: Status, kind: str, line: Line, found: list[History], message: str, fix: str) -> None:
        names = [history.weight.name for history in found]
        self.report(Finding(status, kind, line, names, message, fix, max(self._histories.steps, 1)))

    def _share(self, found: list[History]) -> str:
        used = _elements([history for history in self._histories if history.weight.used_at or history in found])
        return f"{percent(_elements(found) / used)} of the trainable weights"

    @property
    def _first_steps(self) -> str:
        return f"in the first {count(max(self._histories.steps, 1), 'step')}"

    def _find_without_gradient(self) -> None:
        groups: dict[tuple[How, Line], list[History]] = defaultdict(list)
        for history in self._histories:
            weight, cut = history.weight, history.cut
            is_updated = history.has_moved and not history.has_been_stepped
            if not history.stepped_by or history.has_had_gradient or history.is_connected or is_updated:
                continue
            # A weight that leaves torch as it is, is being saved or logged, unless it is a single number.
            is_used_outside = history.leaves_torch and cut and (cut.is_of_activation or weight.elements == 1)
            if cut and (history.reaches_loss or is_used_outside):
                groups[cut.how, cut.line].append(history)
            elif history.reaches_loss and weight.used_at and not weight.bit & self.measured.values.unseen:
                groups[How.UNKNOWN, weight.used_at].append(history)
        nothing_trains = not any(history.has_had_gradient for history in self._histories)
        for (how, line), found in groups.items():
            if self._histories.are_copies(found):
                continue
            message = f"{how.phrase}, so {self._share(found)} got no gradient {self._first_steps}"
            message += ", although an optimizer holds them"
            if (used_at := found[0].weight.used_at) and used_at.source != line.source:
                message += f" and they are used at {used_at.source}"
            is_sure = nothing_trains or any(history.reaches_loss for history in found)
            # Running a backbone under no_grad is also a common way to freeze it.
            may_be_meant = how is How.NO_GRAD and self._optimizers_train_others(found)
            status: Status = "fail" if is_sure and not may_be_meant else "warn"
            self._report(status, "no-gradient", line, found, message, f"{how.fix}; {_FREEZE}")

    def _optimizers_train_others(self, found: list[History]) -> bool:
        training = {history.stepped_by for history in self._histories if history.has_had_gradient}
        return all(history.stepped_by in training for history in found)

    def _find_without_optimizer(self) -> None:
        """Leaving a backbone out of the optimizer is a way to freeze it, so more than that must be amiss."""
        held = [history for history in self._histories if history.stepped_by]
        left_out = [h for h in self._histories if h.has_had_gradient and not (h.is_held or h.has_moved)]
        left_out = [h for h in left_out if h.weight.is_training and h.first_values is not None and h.weight.used_at]
        if not (left_out and held and self._histories.steps):
            return
        if any(history.has_had_gradient and not history.weight.used_at for history in held):
            self.note = (
                "the optimizer holds stand-ins, such as master weights, so weights left out of it would not show"
            )
            return
        # These were replaced in the model, or the model was copied, after the optimizer was made.
        orphans = [h for h in held if not (h.has_had_gradient or h.weight.used_at or h.weight.is_in_model)]
        fix = "make the optimizer once the model has its final layers"
        if not orphans:
            trained, is_minority = sum(h.weight.bit for h in held), _elements(left_out) < _elements(held)
            left_out = [h for h in left_out if h.weight.is_unregistered or (is_minority and h.upstream & trained)]
            is_unregistered = any(history.weight.is_unregistered for history in left_out)
            fix = "register them, as with nn.ModuleList" if is_unregistered else "give them to the optimizer"
        if left_out:
            first, stepped_by = left_out[0].weight, held[0].stepped_by
            assert stepped_by and first.used_at
            message = f"{self._share(left_out)} are used at {first.used_at} and get a gradient, but no optimizer "
            message += f"holds them, and they did not move {self._first_steps}"
            if orphans:
                message += f". The optimizer at {stepped_by[1]} holds {count(len(orphans), 'tensor')} that no model has"
            line = first.made_at or first.used_at
            self._report("fail" if orphans else "warn", "no-optimizer", line, left_out, message, f"{fix}; {_FREEZE}")

    def _find_never_moved(self) -> None:
        by_optimizer: dict[tuple[int, Line] | None, list[History]] = defaultdict(list)
        for history in self._histories:
            if history.is_held and history.has_had_gradient and history.first_values is not None:
                by_optimizer[history.stepped_by].append(history)
        for stepped_by, found in by_optimizer.items():
            first, steps = found[0], self._histories.steps
            if any(history.has_moved for history in found):
                continue
            if stepped_by and first.has_been_stepped and first.was_compared and steps >= _STEPS_TO_MOVE:
                message = f"the optimizer had gradients, and moved none of its weights {self._first_steps}"
                self._report("warn", "not-moved", stepped_by[1], found, message, "check its learning rate")
            is_overdue = not (stepped_by or first.is_optimizer_used) and max(self._passes, steps) >= _PASSES_TO_STEP
            if is_overdue and first.weight.used_at:
                message = "weights that are used here get a gradient, but the optimizer that holds them never stepped"
                self._report("warn", "no-step", first.weight.used_at, found, message, "call its step()")
