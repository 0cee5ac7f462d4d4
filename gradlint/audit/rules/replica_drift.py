"""Replicas stay equal. Each rank makes digests of its weights, and rank 0 compares them when training ends."""

from __future__ import annotations

import math
from collections import deque
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.optim import Optimizer

from gradlint.audit.capture.tensors import is_dtensor
from gradlint.audit.dataflow.events import BackwardPass, OptimizerStep
from gradlint.audit.dataflow.measurements import Measurements
from gradlint.audit.dataflow.ranks import world_size
from gradlint.audit.dataflow.replicas import (
    Digest,
    GradientNorms,
    RankWeights,
    ddp_groups,
    differ,
    digest,
    model_averagers,
)
from gradlint.audit.dataflow.weights import Norms, Weight, readable
from gradlint.audit.rules.rule import Finding, Rule
from gradlint.call.source_location import Line
from gradlint.report.wording import count, percent
from gradlint.results import RuleName, Status

# Replicas have drifted once they are apart by this share of the way that they have moved.
SMALLEST_SHARE = 0.01
# One small weight is measured on every step, to see whether the ranks come together again, as in local SGD.
_RECENT_STEPS = 2048
_KEPT_DIGESTS, _FIRST_STEPS = 3, 4


def _latest(by_step: dict[int, Any]) -> dict[int, Any]:
    return dict(list(by_step.items())[-_KEPT_DIGESTS:])


class ReplicaDrift(Rule):
    """A weight is a replica if DDP holds it, or if it gets the same gradient on every rank.

    One that only starts equal may be a replica, unless a custom Function could be exchanging its inputs or results.
    """

    name = RuleName.REPLICA_DRIFT

    def __init__(self, measured: Measurements) -> None:
        super().__init__(measured)
        self._groups: dict[Weight, list[int] | None] = {}
        self._optimizers: set[int] = set()
        self._first: dict[Weight, Digest] = {}
        self._digests: dict[int, list[Digest | None]] = {}
        self._gradients: dict[int, GradientNorms] = {}
        self._sentinel: Weight | None = None
        self._sentinel_norms: deque[tuple[int, Tensor]] = deque(maxlen=_RECENT_STEPS)
        self._last_pass: tuple[Norms, Line] | None = None
        self._has_functions = False
        self._averagers: WeakSet[Any] = WeakSet()
        # The program calls a ModelAverager, and so means its ranks to part between averages.
        self._is_local_sgd = False

    def after_backward(self, backward: BackwardPass) -> None:
        if world_size() > 1:
            self._last_pass = backward.after, backward.line
            self._has_functions |= any(isinstance(node, BackwardCFunction) for node in backward.nodes)

    def before_step(self, step: OptimizerStep) -> None:
        if self._last_pass is None:
            return
        if step.optimizer_number not in self._optimizers:
            self._optimizers.add(step.optimizer_number)
            self._averagers.update(model_averagers())
            declared = ddp_groups(self.measured.weights)
            whole = [weight for weight in step.weights if not is_dtensor(weight.tensor)]
            self._groups |= {weight: ranks for weight, ranks in declared.items() if ranks}
            self._groups |= {weight: None for weight in whole if weight not in declared and weight.used_at}
            trained = [weight for weight in self._groups if weight in step.norms]
            self._sentinel = self._sentinel or min(trained, key=lambda weight: weight.elements, default=None)
            self._take_digests()
        if self.measured.is_round:
            (after_backward, line), uses = self._last_pass, self.measured.gradient_uses
            norms = GradientNorms(
                after_backward=[after_backward.get(weight, 0.0) for weight in self._groups],
                at_step=[step.norms.get(weight, 0.0) for weight in self._groups],
                backward_line=line,
                step_line=step.line,
                changed_at=uses.clipped_at or uses.changed_at,
            )
            self._gradients = _latest(self._gradients | {self.measured.step: norms})

    def every_step(self, optimizer: Optimizer) -> None:
        step = self.measured.step
        if not self._sentinel or (self._sentinel_norms and self._sentinel_norms[-1][0] == step):
            return
        self._measure_sentinel()
        self._is_local_sgd |= any(averager.step for averager in self._averagers)
        if step not in self._digests and (self.measured.is_round or step <= _FIRST_STEPS or step.bit_count() == 1):
            self._take_digests()

    def finish(self, may_wait: bool) -> None:
        """A program may end by averaging, or by loading other weights on one rank, so this takes no digests."""
        self._measure_sentinel()

    def _measure_sentinel(self) -> None:
        if self._sentinel and (values := readable(self._sentinel.tensor)) is not None:
            self._sentinel_norms.append((self.measured.step, torch.linalg.vector_norm(values.float())))

    def _take_digests(self) -> None:
        values = {weight: readable(weight.tensor) for weight in self._groups}
        if sums := {weight: digest(tensor) for weight, tensor in values.items() if tensor is not None}:
            device = next(iter(sums.values())).device
            found = dict(zip(sums, torch.stack([each.to(device) for each in sums.values()]).tolist(), strict=True))
            self._first = found | self._first
            self._digests = _latest(self._digests | {self.measured.step: [found.get(w) for w in self._groups]})

    def published(self) -> Any:
        by_step = dict(self._sentinel_norms)
        norms = torch.stack(list(by_step.values())).tolist() if by_step else []
        return RankWeights(
            elements=[weight.elements for weight in self._groups],
            groups=list(self._groups.values()),
            first=[self._first.get(weight) for weight in self._groups],
            digests=self._digests,
            gradients=self._gradients,
            sentinel=dict(zip(by_step, norms, strict=True)),
        ).model_dump()

    def compare_ranks(self, published: dict[int, Any]) -> None:
        """Holds each rank against the first rank of its own DDP group."""
        ranks = {rank: RankWeights.model_validate(each) for rank, each in published.items()}
        for rank, theirs in ranks.items():
            leader = min((group[0] for group in theirs.groups if group), default=0)
            ours = ranks.get(leader)
            is_same_model = ours and ours.elements == theirs.elements and len(ours.elements) == len(self._groups)
            if not (ours and is_same_model) or rank == leader:
                continue
            if ours.comes_back_to(theirs):
                self.has_examined, self.note = True, "the ranks part and come together again, as in local SGD"
            else:
                self._compare(ours, theirs, f"ranks {leader} and {rank}", len(ranks))
        if not self.has_examined and any(self._groups.values()):
            self.obstacle = "no other rank's weights arrived to compare with; every rank must be audited"

    def _compare(self, ours: RankWeights, theirs: RankWeights, pair: str, ranks: int) -> None:
        step = max(ours.digests.keys() & theirs.digests.keys(), default=0)
        rows = zip(ours.first, theirs.first, ours.digests.get(step, ()), theirs.digests.get(step, ()), strict=False)
        # For each status, this has the weights that drifted, with how far they are apart and how far they moved.
        drifted: dict[Status, dict[int, tuple[float, float]]] = {"fail": {}, "warn": {}}
        undeclared_start_equal = True
        for index, (our_first, their_first, our_last, their_last) in enumerate(rows):
            if not (our_first and their_first and our_last and their_last):
                continue
            is_replica = bool(ours.groups[index]) or ours.has_gradient_of(theirs, index, at_step=True)
            self.has_examined |= is_replica
            undeclared_start_equal &= is_replica or not differ(our_first, their_first)
            apart = math.dist(our_last, their_last)
            moved = max(math.dist(our_first, our_last), math.dist(their_first, their_last))
            if differ(our_last, their_last) and apart > SMALLEST_SHARE * moved:
                drifted["fail" if is_replica else "warn"][index] = apart, moved
        status: Status = "fail" if drifted["fail"] else "warn"
        if not drifted[status] or (status == "warn" and (self._has_functions or not undeclared_start_equal)):
            return
        if self._is_local_sgd:
            self.obstacle = "the ranks part, as local SGD lets them, and no later step showed them averaged again"
            return
        apart, moved = (math.hypot(*sizes) for sizes in zip(*drifted[status].values(), strict=True))
        size = (
            f"by about {percent(apart / moved)} of the way that they have moved" if moved else "though none has moved"
        )
        line, why, fix = self._diagnosis(ours, theirs, next(iter(drifted[status])))
        message = f"after {count(step - 1, 'step')} the weights on {pair} differ {size}: {why}"
        names = [weight.name for index, weight in enumerate(self._groups) if index in drifted[status]]
        self.report(Finding(status, "drift", line, names, message, fix, step, ranks))

    def _diagnosis(self, ours: RankWeights, theirs: RankWeights, index: int) -> tuple[Line, str, str]:
        """Returns the line, the reason and the fix, by where this weight's gradients first differ."""
        both = [*ours.gradients.values(), *theirs.gradients.values()]
        if ours.has_gradient_of(theirs, index, at_step=True):
            why = "their gradients were equal on the checked steps, so their first weights or their steps differ"
            return both[0].step_line, why, "give every rank the same first weights, steps and learning rate"
        if ours.has_gradient_of(theirs, index, at_step=False):
            line = next((each.changed_at for each in both if each.changed_at), both[0].step_line)
            why = "their gradients are equal after the backward pass, but not at the step"
            return line, why, "clip and change gradients in the same way on every rank"
        weight = list(self._groups)[index]
        why = f"the backward pass at {both[0].backward_line} leaves each rank with a gradient of its own"
        if ours.groups[index]:
            fix = "call the DistributedDataParallel wrapper itself, and end each step with a pass outside no_sync()"
            return weight.model_called_at or both[0].backward_line, why, fix
        fix = "put them inside DistributedDataParallel, unless each rank is meant to train its own"
        return weight.used_at or both[0].backward_line, why, fix
