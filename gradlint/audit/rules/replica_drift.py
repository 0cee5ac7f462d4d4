"""Replicas stay equal. Each rank makes digests of its weights, and rank 0 compares them when training ends."""

from __future__ import annotations

import math
from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.optim import Optimizer

from gradlint.audit.dataflow.events import BackwardPass, OptimizerStep
from gradlint.audit.dataflow.measurements import Measurements
from gradlint.audit.dataflow.ranks import world_size
from gradlint.audit.dataflow.replicas import ddp_groups, digest
from gradlint.audit.dataflow.weights import Norms, Weight, readable
from gradlint.audit.rules.rule import Finding, Rule, percent
from gradlint.call.source_location import Line
from gradlint.results import RuleName

# Replicas have drifted once they are apart by this share of the way that they have moved, and by more than rounding.
SMALLEST_SHARE, _ROUNDING = 0.01, 1e-5
# One small weight is summed on every step, to see whether the ranks come together again, as in local SGD.
_RECENT_STEPS = 2048


def _differ(first: list[float], second: list[float]) -> bool:
    return math.dist(first, second) > _ROUNDING * math.hypot(*first)


class ReplicaDrift(Rule):
    """DDP says which weights are replicas. Without it, those are that get equal gradients, or that all start equal."""

    name = RuleName.REPLICA_DRIFT

    def __init__(self, measured: Measurements) -> None:
        super().__init__(measured)
        # A weight has the ranks of its DDP group, or None.
        self._groups: dict[Weight, list[int] | None] = {}
        self._optimizers: set[int] = set()
        self._first: dict[Weight, list[float]] = {}
        self._digests: dict[int, list[list[float] | None]] = {}
        self._sentinel: Weight | None = None
        self._sums: deque[tuple[int, Tensor]] = deque(maxlen=_RECENT_STEPS)
        self._after_backward: Norms = {}
        # By step, this has the norms of the gradients after the backward pass and at the step, and the lines.
        self._gradients: dict[int, dict[str, Any]] = {}
        self._has_functions = False

    def after_backward(self, backward: BackwardPass) -> None:
        if world_size() > 1:
            self._after_backward, self._backward_line = backward.after, backward.line
            self._has_functions |= any(isinstance(node, BackwardCFunction) for node in backward.nodes)

    def before_step(self, step: OptimizerStep) -> None:
        if world_size() == 1:
            return
        if step.optimizer_number not in self._optimizers:
            self._optimizers.add(step.optimizer_number)
            declared = ddp_groups(self.measured.weights)
            own = [weight for weight in step.weights if not hasattr(weight.tensor, "placements")]
            self._groups |= {weight: declared.get(weight) for weight in own if weight in declared or not declared}
            trained = [weight for weight in self._groups if weight in step.norms]
            self._sentinel = self._sentinel or min(trained, key=lambda weight: weight.elements, default=None)
            self._take_digests()
        if self.measured.is_round and len(self._gradients) < 4 and self._after_backward:
            self._gradients[self.measured.step] = {
                "after backward": [self._after_backward.get(weight, 0.0) for weight in self._groups],
                "at step": [step.norms.get(weight, 0.0) for weight in self._groups],
                "changed at": self.measured.gradient_uses.changed_at,
                "lines": [self._backward_line, step.line],
            }

    def every_step(self, optimizer: Optimizer) -> None:
        step = self.measured.step
        if not self._sentinel or (self._sums and self._sums[-1][0] == step):
            return
        if (values := readable(self._sentinel.tensor)) is not None:
            self._sums.append((step, torch.linalg.vector_norm(values, 1)))
        if self.measured.is_round or step.bit_count() == 1:
            self._take_digests()

    def finish(self) -> None:
        self._take_digests()

    def _take_digests(self) -> None:
        values = {weight: readable(weight.tensor) for weight in self._groups}
        found = {weight: digest(tensor) for weight, tensor in values.items() if tensor is not None}
        if found:
            numbers = dict(zip(found, (each.tolist() for each in found.values()), strict=True))
            self._first = numbers | self._first
            self._digests[self.measured.step] = [numbers.get(weight) for weight in self._groups]
            self._digests = dict(list(self._digests.items())[-3:])

    def published(self) -> Any:
        sums = torch.stack([value.float().cpu() for _, value in self._sums]).tolist() if self._sums else []
        return {
            "weights": [(weight.elements, ranks) for weight, ranks in self._groups.items()],
            "first": [self._first.get(weight) for weight in self._groups],
            "digests": list(self._digests.items()),
            "sums": list(zip((step for step, _ in self._sums), sums, strict=True)),
            "gradients": list(self._gradients.items()),
        }

    def compare_ranks(self, published: dict[int, Any]) -> None:
        if not self._groups:
            return
        # Each rank is held against the first rank of its own group.
        pairs = 0
        for rank, theirs in published.items():
            leader = min((ranks[0] for _, ranks in theirs["weights"] if ranks), default=0)
            if rank != leader and leader in published and published[leader]["weights"] == theirs["weights"]:
                pairs += self._compare(published[leader], theirs, (leader, rank), len(published))
        if not pairs and any(self._groups.values()):
            self.obstacle = "no other rank's weights arrived to compare with; every rank must be audited"

    def _compare(self, ours: Any, theirs: Any, pair: tuple[int, int], ranks: int) -> bool:
        """Returns False if the two ranks have no digests of the same step."""
        our_digests, their_digests = dict(ours["digests"]), dict(theirs["digests"])
        if not (step := max(our_digests.keys() & their_digests.keys(), default=0)):
            return False
        rows = zip(ours["first"], theirs["first"], our_digests[step], their_digests[step], strict=False)
        known = {index: row for index, row in enumerate(rows) if all(row)}
        moved = {index: max(math.dist(row[0], row[2]), math.dist(row[1], row[3])) for index, row in known.items()}
        apart = {index: math.dist(row[2], row[3]) for index, row in known.items() if _differ(row[2], row[3])}
        drifted = [index for index in apart if apart[index] > SMALLEST_SHARE * moved[index]]
        gradients = [
            (own, dict(theirs["gradients"])[at]) for at, own in ours["gradients"] if at in dict(theirs["gradients"])
        ]

        def have_equal_gradients(index: int, when: str) -> bool:
            norms = [(own[when][index], other[when][index]) for own, other in gradients if index < len(own[when])]
            return any(own for own, _ in norms) and not any(_differ([own], [other]) for own, other in norms)

        is_declared = any(group for _, group in ours["weights"])
        started_equal = not any(_differ(row[0], row[1]) for row in known.values())
        replicas = [index for index in known if is_declared or have_equal_gradients(index, "at step")]
        is_sure = bool(replicas)
        if not replicas and started_equal and not self._has_functions:
            replicas = list(known)
        self.has_examined |= bool(replicas)
        drifted = [index for index in drifted if index in replicas]
        if not drifted or not gradients or _come_together(ours["sums"], theirs["sums"]):
            return True

        weights, first = list(self._groups), drifted[0]
        backward_line, step_line = (Line(*line) for line in gradients[0][0]["lines"])
        changed_at = next(
            (Line(*each["changed at"]) for both in gradients for each in both if each["changed at"]), None
        )
        if have_equal_gradients(first, "at step"):
            line, why = step_line, "their gradients are equal, so their first weights or their optimizers differ"
            fix = "start every rank from the same weights, and give each the same steps and learning rate"
        elif have_equal_gradients(first, "after backward"):
            line, why = (
                changed_at or step_line,
                "their gradients are equal after the backward pass, but not at the step",
            )
            fix = "clip and change gradients in the same way on every rank"
        else:
            line = (weights[first].model_called_at if first < len(weights) else None) or backward_line
            why = f"the backward pass at {backward_line} leaves each rank with a gradient of its own"
            fix = "call the DistributedDataParallel wrapper itself, and end each step with a pass outside no_sync()"
        distance, way = (math.hypot(*(sizes[index] for index in drifted)) for sizes in (apart, moved))
        size = f"by about {percent(distance / way)} of the way that they have moved" if way else "though none has moved"
        message = f"after {step - 1:,} steps the weights on ranks {pair[0]} and {pair[1]} differ {size}: {why}"
        names = [weights[index].name for index in drifted if index < len(weights)]
        self.report(Finding("fail" if is_sure else "warn", "drift", line, names, message, fix, step, ranks))
        return True


def _come_together(ours: list[tuple[int, float]], theirs: list[tuple[int, float]]) -> bool:
    """Returns whether two ranks' weights were equal again after they had differed, which only averaging brings about."""
    other, have_differed = dict(theirs), False
    for step, value in ours:
        if step in other and have_differed and value == other[step]:
            return True
        have_differed |= step in other and _differ([value], [other[step]])
    return False
