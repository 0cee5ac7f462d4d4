"""A weight that is used and meant to train gets a gradient, and an optimizer moves it.

One step settles nothing, since a GAN's networks take turns and a factor may start at zero. So a weight is a suspect
until it gets a gradient or moves, and only those that are left at the end are findings.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradlint.audit.capture.sampling import sample
from gradlint.audit.capture.tensors import node_of
from gradlint.audit.dataflow.events import BackwardPass, Op, OptimizerStep
from gradlint.audit.dataflow.measurements import Measurements
from gradlint.audit.dataflow.values import Cut, How, joined
from gradlint.audit.dataflow.weights import Weight, live_instances, parameters_of, readable
from gradlint.audit.rules.rule import Finding, Rule, percent
from gradlint.call.source_location import Line
from gradlint.report.wording import count
from gradlint.results import RuleName

_SAMPLE = 64
# An optimizer has had its chance to step after this many backward passes, and to move a weight after this many steps.
_PASSES_TO_STEP, _STEPS_TO_MOVE = 8, 5
_FREEZE = "if they are meant to stay as they are, call requires_grad_(False) on them"


@dataclass(eq=False)
class _History:
    weight: Weight
    first_values: Tensor | None = None
    has_moved: bool = False
    has_had_gradient: bool = False
    # Its optimizer has stepped it, though perhaps on a gradient of zeros, which still lets weight decay move it.
    has_been_stepped: bool = False
    # The loss depends on its value, or if not that, then a value that left torch does.
    reaches_loss: bool = False
    leaves_torch: bool = False
    # A gradient that reached it might be zero only for now. Otherwise this is where its way back is cut.
    is_connected: bool = False
    cut: Cut | None = None
    # The gradients of these weights pass through an op that uses this one.
    upstream: int = 0
    # An optimizer holds it. If that one has stepped, this has its number and its line.
    is_held: bool = False
    stepped_by: tuple[int, Line] | None = None


class UntrainedWeights(Rule):
    name = RuleName.UNTRAINED_WEIGHTS

    def __init__(self, measured: Measurements) -> None:
        super().__init__(measured)
        self._histories: dict[Weight, _History] = {}
        self._passes = self._looked_on_step = 0
        # An optimizer has had gradients that no backward pass gave it, as one with master weights does.
        self._has_stand_ins = False
        # A GradScaler may keep an optimizer from stepping.
        self._has_scaler = False

    def before_unscale(self, step: OptimizerStep) -> None:
        self._has_scaler = True

    def _history(self, weight: Weight) -> _History:
        return self._histories.get(weight) or self._histories.setdefault(weight, _History(weight))

    def after_op(self, op: Op) -> None:
        if leaves := [tensor for tensor in op.inputs if tensor.requires_grad and node_of(tensor) is None]:
            upstream = joined(self.measured.values.flow_of(t) for t in op.inputs if node_of(t) is not None).connected
            for weight in filter(None, map(self.measured.weights.find, leaves)):
                self._history(weight).upstream |= upstream

    def after_backward(self, backward: BackwardPass) -> None:
        values = self.measured.values
        self._passes += 1
        for weight in backward.reached():
            self._history(weight).has_had_gradient = True
        loss = joined(map(values.flow_of, backward.roots))
        # Beside another cut, a pass under no_grad is most likely there to make a target.
        cuts = sorted(values.cuts_in(loss), key=lambda cut: cut.how is How.NO_GRAD) + values.cuts_in(values.left_torch)
        for weight in self.measured.weights.among(loss.weights | values.left_torch.weights):
            history = self._history(weight)
            history.reaches_loss |= bool(weight.bit & loss.weights)
            history.leaves_torch |= bool(weight.bit & values.left_torch.weights)
            history.is_connected |= bool(weight.bit & loss.connected) and self._has_grad(weight)
            history.cut = history.cut or next((cut for cut in cuts if cut.weights & weight.bit), None)
        self.has_examined |= bool(loss.weights)
        if self._passes in (1, _PASSES_TO_STEP):
            self._look()
        if self._passes == _PASSES_TO_STEP:
            self._find_idle_optimizers()

    @staticmethod
    def _has_grad(weight: Weight) -> bool:
        return weight.tensor is not None and weight.tensor.grad is not None

    def before_step(self, step: OptimizerStep) -> None:
        is_first = not any(self._history(weight).stepped_by for weight in step.weights)
        has_overflowed = math.inf in step.norms.values()
        for weight in step.weights:
            history = self._history(weight)
            history.is_held, history.stepped_by = True, (step.optimizer_number, step.line)
            self._has_stand_ins |= weight in step.norms and weight.used_at is None
            history.has_had_gradient |= weight in step.norms
            history.has_been_stepped |= self._has_grad(weight) and not has_overflowed
        self._look()
        if is_first and step.optimizer_number == 0:
            self._find_idle_optimizers()

    def _find_idle_optimizers(self) -> None:
        if any(history.has_had_gradient and not history.is_held for history in self._histories.values()):
            for optimizer in live_instances(Optimizer):
                for param in parameters_of(optimizer) if hasattr(optimizer, "param_groups") else ():
                    self._history(self.measured.weights.of(param)).is_held |= param.requires_grad

    def every_step(self, optimizer: Optimizer) -> None:
        step = self.measured.step
        if step.bit_count() == 1 and step > self._looked_on_step:
            suspects = [h.weight for h in self._histories.values() if h.cut and not h.has_had_gradient]
            for weight in self.measured.weights.gradient_norms(suspects):
                self._history(weight).has_had_gradient = True
            self._look()

    def finish(self, may_wait: bool) -> None:
        self._look()

    def _look(self) -> None:
        """Notes which weights have moved. Those that are gone, and can be no finding, are forgotten."""
        for weight, history in list(self._histories.items()):
            if weight.tensor is None and not (history.reaches_loss or history.is_held):
                del self._histories[weight]
            elif not history.has_moved and (values := readable(weight.tensor)) is not None:
                self._looked_on_step, now = self.measured.step, sample(values, _SAMPLE)
                history.first_values = now if history.first_values is None else history.first_values
                history.has_moved = not torch.equal(now, history.first_values.to(now.dtype))

    def findings(self) -> Iterator[Finding]:
        histories = list(self._histories.values())
        yield from self._without_gradient(histories)
        yield from self._without_optimizer(histories)
        yield from self._never_moved(histories)

    def _finding(self, is_sure: bool, kind: str, line: Line, found: list[_History], message: str, fix: str) -> Finding:
        names = [history.weight.name for history in found]
        return Finding("fail" if is_sure else "warn", kind, line, names, message, fix, self._looked_on_step)

    def _share(self, found: list[_History]) -> str:
        used = sum(weight.elements for weight in self._histories if weight.used_at)
        return percent(sum(history.weight.elements for history in found) / max(used, 1))

    def _are_copies(self, found: list[_History]) -> bool:
        """Returns whether these began as copies of weights that train, as a target network's do."""
        trained = [
            h.first_values for h in self._histories.values() if h.has_had_gradient and h.first_values is not None
        ]
        originals = {tuple(values.flatten().tolist()) for values in trained}
        copies = [tuple(h.first_values.flatten().tolist()) for h in found if h.first_values is not None]
        return originals.issuperset(copies) and any(len(set(values)) > 1 for values in copies)

    def _without_gradient(self, histories: list[_History]) -> Iterator[Finding]:
        groups: dict[tuple[How | None, Line], list[_History]] = defaultdict(list)
        for history in histories:
            weight, cut = history.weight, history.cut
            is_used = history.reaches_loss or history.leaves_torch
            is_updated = history.has_moved and not history.has_been_stepped
            if not (history.stepped_by and is_used) or history.has_had_gradient or history.is_connected or is_updated:
                continue
            if cut and (history.reaches_loss or cut.is_of_activation):
                groups[cut.how, cut.line].append(history)
            elif history.reaches_loss and weight.used_at and not weight.bit & self.measured.values.unseen:
                groups[None, weight.used_at].append(history)
        nothing_trains = not any(history.has_had_gradient for history in histories)
        for (how, line), found in groups.items():
            if self._are_copies(found) or (how is None and any(each and at == line for each, at in groups)):
                continue
            message = f"{how.phrase if how else 'autograd has no way back to weights that are used here'}, so "
            message += f"{self._share(found)} of the weights in use got no gradient in {count(self._steps, 'step')}"
            message += ", although an optimizer holds them"
            if (used_at := found[0].weight.used_at) and used_at.source != line.source:
                message += f" and they are used at {used_at.source}"
            fix = f"{how.fix if how else 'look for an autocast block with a no_grad pass in it'}; {_FREEZE}"
            is_sure = nothing_trains or any(history.reaches_loss for history in found)
            yield self._finding(is_sure, "no-gradient", line, found, message, fix)

    @property
    def _steps(self) -> int:
        return max(self._looked_on_step - 1, 1)

    def _without_optimizer(self, histories: list[_History]) -> Iterator[Finding]:
        """Leaving a backbone out of the optimizer is a way to freeze it, so more than that must be amiss."""
        left_out = [h for h in histories if h.has_had_gradient and not (h.is_held or h.has_moved)]
        left_out = [h for h in left_out if h.weight.is_training and h.first_values is not None and h.weight.used_at]
        held = [history for history in histories if history.stepped_by]
        if not (left_out and held) or self._has_stand_ins:
            return
        # These were replaced in the model, or the model was copied, after the optimizer was made.
        orphans = [h for h in held if not (h.has_had_gradient or h.weight.used_at or h.weight.is_in_model)]
        if not orphans:
            trained = sum(history.weight.bit for history in held)
            is_minority = sum(h.weight.elements for h in left_out) < sum(h.weight.elements for h in held)
            left_out = [h for h in left_out if h.weight.is_unregistered or (is_minority and h.upstream & trained)]
        if left_out:
            first, stepped_by = left_out[0].weight, held[0].stepped_by
            assert stepped_by and first.used_at
            message = (
                f"{self._share(left_out)} of the weights in use get a gradient at {first.used_at}, but no optimizer "
                f"holds them, and they did not move in {count(self._steps, 'step')}"
            )
            if orphans:
                message += f". The optimizer at {stepped_by[1]} holds {count(len(orphans), 'tensor')} that no model has"
            fix = "make the optimizer once the model has its final layers"
            fix = (
                "register them, as with nn.ModuleList"
                if first.is_unregistered
                else fix
                if orphans
                else "add them to it"
            )
            line = first.made_at or first.used_at
            yield self._finding(bool(orphans), "no-optimizer", line, left_out, message, f"{fix}; {_FREEZE}")

    def _never_moved(self, histories: list[_History]) -> Iterator[Finding]:
        by_optimizer: dict[tuple[int, Line] | None, list[_History]] = defaultdict(list)
        for history in histories:
            if history.is_held and history.has_had_gradient and history.first_values is not None:
                by_optimizer[history.stepped_by].append(history)
        for stepped_by, found in by_optimizer.items():
            if any(history.has_moved for history in found):
                continue
            if stepped_by and found[0].has_been_stepped and self._steps >= _STEPS_TO_MOVE:
                message = f"the optimizer had gradients, and moved none of its weights in {count(self._steps, 'step')}"
                yield self._finding(False, "not-moved", stepped_by[1], found, message, "check its learning rate")
            elif (
                not (stepped_by or self._has_scaler)
                and max(self._passes, self._steps) >= _PASSES_TO_STEP
                and found[0].weight.used_at
            ):
                message = "weights that are used here get a gradient, but the optimizer that holds them never stepped"
                yield self._finding(False, "no-step", found[0].weight.used_at, found, message, "call its step()")
