"""What has happened to each weight in a run: whether it was used, got a gradient, had an optimizer, and moved."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradlint.audit.capture.sampling import sample
from gradlint.audit.dataflow.events import BackwardPass, Op, OptimizerStep
from gradlint.audit.dataflow.values import Cut, How, ValueFlow, joined
from gradlint.audit.dataflow.weights import Weight, Weights, live_instances, readable
from gradlint.call.source_location import Line
from gradlint.call.tensors import node_of

_SAMPLE = 64


@dataclass(eq=False)
class History:
    weight: Weight
    first_values: Tensor | None = None
    has_moved: bool = False
    # Its optimizer was first seen to step after this many training steps. Only a later look shows whether it moved.
    first_stepped_after: float = math.inf
    was_compared: bool = False
    has_had_gradient: bool = False
    # Its optimizer has stepped it, though perhaps on a gradient of zeros, which still lets weight decay move it.
    has_been_stepped: bool = False
    # The loss depends on its value, or a value that left torch does.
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
    # Its optimizer has stepped, on a checked step or not, or was given to a GradScaler, which may keep it from that.
    is_optimizer_used: bool = False


def _has_grad(weight: Weight) -> bool:
    return weight.tensor is not None and weight.tensor.grad is not None


class Histories:
    def __init__(self, weights: Weights, values: ValueFlow) -> None:
        self._weights, self._values = weights, values
        self._by_weight: dict[Weight, History] = {}
        # The weights were last looked at after this many steps.
        self.steps = 0

    def __iter__(self) -> Iterator[History]:
        return iter(list(self._by_weight.values()))

    def of(self, weight: Weight) -> History:
        return self._by_weight.get(weight) or self._by_weight.setdefault(weight, History(weight))

    def note_op(self, op: Op) -> None:
        if used := list(filter(None, map(self._weights.find, op.inputs))):
            upstream = joined(self._values.flow_of(tensor) for tensor in op.inputs if node_of(tensor) is not None)
            for weight in used:
                self.of(weight).upstream |= upstream.connected

    def note_pass(self, backward: BackwardPass) -> None:
        values = self._values
        for weight in backward.reached():
            self.of(weight).has_had_gradient = True
        loss = joined(map(values.flow_of, backward.roots))
        # Beside another cut, a pass under no_grad is most likely there to make a target.
        cuts = sorted(values.cuts_in(loss), key=lambda cut: cut.how is How.NO_GRAD) + values.cuts_in(values.left_torch)
        for weight in self._weights.among(loss.weights | values.left_torch.weights):
            history = self.of(weight)
            history.reaches_loss |= bool(weight.bit & loss.weights)
            history.leaves_torch |= bool(weight.bit & values.left_torch.weights)
            history.is_connected |= bool(weight.bit & loss.connected) and _has_grad(weight)
            history.cut = history.cut or next((cut for cut in cuts if cut.weights & weight.bit), None)

    def note_step(self, step: OptimizerStep, steps: int) -> None:
        has_overflowed = math.inf in step.norms.values()
        for history in map(self.of, step.weights):
            history.is_held, history.stepped_by = True, (step.optimizer_number, step.line)
            history.has_had_gradient |= history.weight in step.norms
            history.first_stepped_after = min(history.first_stepped_after, steps)
            history.has_been_stepped |= _has_grad(history.weight) and not has_overflowed

    def find_other_optimizers(self) -> None:
        """Searches memory for optimizers that have not stepped yet, if a weight with a gradient seems to have none."""
        if any(history.has_had_gradient and not history.is_held for history in self):
            for optimizer in live_instances(Optimizer):
                for weight in self._weights.held_by(optimizer) if hasattr(optimizer, "param_groups") else ():
                    self.of(weight).is_held = True

    def look(self, steps: int) -> None:
        """Notes which weights have moved, and which that were cut off have a gradient now. It skips all others."""
        cut_off = [history.weight for history in self if history.cut and not history.has_had_gradient]
        for weight in self._weights.gradient_norms(cut_off):
            self.of(weight).has_had_gradient = True
        for history in self:
            weight = history.weight
            if weight.tensor is None and not (history.reaches_loss or history.is_held):
                del self._by_weight[weight]
            elif not history.has_moved and (values := readable(weight.tensor)) is not None:
                self.steps, now = steps, sample(values, _SAMPLE)
                history.was_compared = history.first_values is not None and steps > history.first_stepped_after
                history.first_values = now if history.first_values is None else history.first_values
                history.has_moved = not torch.equal(now, history.first_values.to(now.dtype))

    def are_copies(self, found: list[History]) -> bool:
        """Returns whether these began as copies of weights that train, as a target network's do."""

        def first_values(histories: list[History]) -> set[tuple[float, ...]]:
            return {tuple(h.first_values.flatten().tolist()) for h in histories if h.first_values is not None}

        copies, originals = first_values(found), first_values([h for h in self if h.has_had_gradient])
        return copies <= originals and any(len(set(values)) > 1 for values in copies)
