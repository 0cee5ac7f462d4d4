"""Passes what the hooks see on to the step rules, and gathers their results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.audit.coverage.call_site import IGNORED, internal_failure
from gradlint.audit.dataflow.events import BackwardPass, Op, OptimizerStep
from gradlint.audit.dataflow.measurements import Measurements
from gradlint.audit.dataflow.ranks import RankExchange, world_size
from gradlint.audit.dataflow.weights import Norms
from gradlint.audit.rules.constant_loss_term import ConstantLossTerm
from gradlint.audit.rules.gather_backward import GatherBackward
from gradlint.audit.rules.gradient_accumulation import GradientAccumulation
from gradlint.audit.rules.information_leak import InformationLeak
from gradlint.audit.rules.replica_drift import ReplicaDrift
from gradlint.audit.rules.rule import Rule
from gradlint.audit.rules.saved_state import SavedState
from gradlint.audit.rules.token_weights import TokenWeights
from gradlint.audit.rules.unscaling import Unscaling
from gradlint.audit.rules.untrained_weights import UntrainedWeights
from gradlint.audit.settings import Settings
from gradlint.call.source_location import own_line, stack_digest
from gradlint.results import Result

RULES: tuple[type[Rule], ...] = (
    UntrainedWeights,
    ConstantLossTerm,
    GradientAccumulation,
    Unscaling,
    TokenWeights,
    ReplicaDrift,
    GatherBackward,
    SavedState,
    InformationLeak,
)
# The gradients are measured after this many backward passes of a step, and then only by its optimizer's step.
MOST_MEASURED_PASSES = 64
# Where every step is checked, what is known of earlier values is dropped after this many.
_LONGEST_MEMORY = 64


class StepRules:
    """Call its methods inside `guarded`. A rule that raises is a `skip`, and the others go on."""

    def __init__(self, settings: Settings, guarded: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        self.measured = Measurements(guarded, settings.half_memory)
        self._rules = [kind(self.measured) for kind in RULES]
        self._listening = list(self._rules)
        for rule in self._rules:
            if rule.name in settings.ignore:
                self._stop(rule, IGNORED)
        self._exchange = RankExchange()
        self._optimizers = WeakIdKeyDictionary()
        self._optimizer_count = self._passes = 0

    def _stop(self, rule: Rule, reason: str) -> None:
        rule.obstacle = reason
        self._listening = [other for other in self._listening if other is not rule]

    def tell(self, event: Callable[[Rule], object]) -> None:
        for rule in self._listening:
            try:
                event(rule)
            except Exception as error:
                self._stop(rule, internal_failure(error))

    @property
    def has_work(self) -> bool:
        return any(rule.has_work for rule in self._listening)

    def _norms(self) -> Norms:
        return self.measured.weights.gradient_norms(self.measured.weights) if self._listening else {}

    def begin_step(self, step: int, is_checked: bool, is_round: bool, is_thorough: bool, is_idle: bool) -> None:
        """`is_idle` says that the step which has just ended had no checks."""
        measured = self.measured
        if measured.is_round and step > 1:
            self._publish(is_last=False)
        if is_idle and self.has_work:
            self.tell(lambda rule: rule.when_idle() if rule.has_work else None)
        measured.step, measured.is_round, measured.is_thorough, self._passes = step, is_round, is_thorough, 0
        if measured.has_followed and not (is_checked and step % _LONGEST_MEMORY):
            measured.forget()
            self.tell(lambda rule: rule.forget())

    def after_op(self, op: Op) -> None:
        if not self._listening:
            return
        try:
            self.measured.follow(op)
        except Exception as error:
            for rule in self._listening:
                self._stop(rule, internal_failure(error))
        self.tell(lambda rule: rule.after_op(op))

    def before_backward(self, roots: list[Tensor], is_followed: bool) -> BackwardPass | None:
        """Returns the pass, for `after_backward`, unless the step has had too many."""
        self._passes += 1
        if self._passes == MOST_MEASURED_PASSES + 1:
            self.tell(lambda rule: rule.forget())
        if self._passes > MOST_MEASURED_PASSES:
            return None
        backward = BackwardPass(roots, own_line(), stack_digest(), is_followed, self._norms())
        self.tell(lambda rule: rule.before_backward(backward))
        return backward

    def after_backward(self, backward: BackwardPass) -> None:
        self.measured.weights.follow_shards()
        backward.after = self._norms()
        self.tell(lambda rule: rule.after_backward(backward))
        self.measured.gradient_uses.forget()

    def after_any_pass(self) -> None:
        self.tell(lambda rule: rule.after_any_pass())
        self.measured.saved_tensors.changes.clear()

    def _step_of(self, optimizer: Optimizer) -> OptimizerStep:
        if optimizer not in self._optimizers:
            self._optimizers[optimizer] = self._optimizer_count
            self._optimizer_count += 1
        weights = self.measured.weights.held_by(optimizer)
        return OptimizerStep(optimizer, self._optimizers[optimizer], weights, own_line(), self._norms())

    def before_unscale(self, optimizer: Optimizer) -> None:
        step = self._step_of(optimizer)
        self.tell(lambda rule: rule.before_unscale(step))

    def before_step(self, optimizer: Optimizer) -> None:
        step = self._step_of(optimizer)
        self.tell(lambda rule: rule.before_step(step))

    def after_step(self, optimizer: Optimizer) -> None:
        step = self._step_of(optimizer)
        self.tell(lambda rule: rule.after_step(step))

    def _publish(self, is_last: bool) -> None:
        if world_size() > 1 and self._optimizer_count:
            self._exchange.publish({str(rule.name): rule.published() for rule in self._listening}, is_last)

    def finish(self, may_wait: bool) -> None:
        """Ends the rules that compare ranks. It must come while there is a process group, and may come again."""
        self.tell(lambda rule: rule.finish(may_wait))
        self._publish(is_last=True)
        if world_size() == 1 or dist.get_rank() or not self._optimizer_count:
            return
        published = self._exchange.collect(may_wait)
        self.tell(
            lambda rule: rule.compare_ranks(
                {rank: own[rule.name] for rank, own in published.items() if rule.name in own}
            )
        )

    def results(self) -> tuple[Result, ...]:
        return tuple(result for rule in self._rules for result in rule.results())
