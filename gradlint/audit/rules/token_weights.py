"""Each token weighs the same, over the micro-batches of a step and over ranks.

Any loss ends in sums or means. The gradient that reaches one says what each of its elements weighs, whatever the
program has divided by before or after.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradlint.audit.capture.tensors import node_of
from gradlint.audit.dataflow.events import BackwardPass, Op, OptimizerStep
from gradlint.audit.dataflow.measurements import Measurements
from gradlint.audit.dataflow.ranks import world_size
from gradlint.audit.dataflow.weights import readable
from gradlint.audit.rules.rule import Finding, Rule, percent
from gradlint.call.source_location import Line, own_line, stack_digest
from gradlint.op_rules.dataflow import CLASS_LOSSES, MEANS, SUMS, is_loss
from gradlint.results import RuleName, Status

# Weights that differ by less than this factor, or that misplace less than this share of the total, do not matter.
SMALLEST_RATIO, SMALLEST_SHARE = 1.5, 0.05
# From this factor on, it is no mere noise in the counts.
FAILING_RATIO = 2.0
# A reduction that gives less than this share of what the largest gives to the loss is an auxiliary term.
_MAIN_SHARE = 0.25
# Half precision rounds a gradient by up to this share.
_ROUNDING = 0.02
_KEPT_STEPS = 6


class _Batch(NamedTuple):
    """One micro-batch at one reduction: how many tokens it has, and what each weighs in the loss."""

    tokens: int
    weight: float


class _Reduction(NamedTuple):
    key: str
    line: Line
    tokens: Tensor | int
    # A token weighs the gradient of the result, over this.
    divisor: Tensor | int
    result: Tensor


def _tokens_and_divisor(op: Op) -> tuple[Tensor | int, Tensor | int] | None:
    values, result = op.inputs[0], op.outputs[0]
    if op.name in SUMS:  # A mask has made the other elements zeros.
        return values.count_nonzero(), 1
    if op.name in MEANS:
        return values.numel(), values.numel() // result.numel()
    if op.kwargs.get("reduction") == "none" or result.dim():
        return None
    tokens: Tensor | int = values.numel()
    if op.name in CLASS_LOSSES and not op.inputs[1].is_floating_point():
        tokens = (op.inputs[1] != op.kwargs.get("ignore_index", -100)).sum()
    return tokens, 1 if op.kwargs.get("reduction") == "sum" else tokens


def _unevenness(batches: list[_Batch]) -> tuple[float, float] | None:
    """Returns the ratio of the weights and the share that is misplaced, if each batch as a whole weighs the same."""
    totals = [batch.tokens * batch.weight for batch in batches]
    if len(batches) < 2 or max(totals) > (1 + _ROUNDING) * min(totals):
        return None
    tokens = [batch.tokens for batch in batches]
    misplaced = sum(abs(1 / len(batches) - count / sum(tokens)) for count in tokens) / 2
    ratio = max(tokens) / min(tokens)
    return (ratio, misplaced) if ratio >= SMALLEST_RATIO and misplaced >= SMALLEST_SHARE else None


class TokenWeights(Rule):
    name = RuleName.TOKEN_WEIGHTS

    def __init__(self, measured: Measurements) -> None:
        super().__init__(measured)
        self._lines: dict[str, Line] = {}
        self._names: list[str] = []
        self._before_node = measured.in_backward(self._on_gradient)
        # This has the batches of the latest rounds, by step and reduction, for rank 0.
        self._rounds: dict[int, dict[str, list[_Batch]]] = {}
        self.forget()

    def forget(self) -> None:
        self._batches: dict[str, list[_Batch]] = defaultdict(list)
        self._uses: Counter[int] = Counter()
        self._passes = 0
        # During a pass, this has the reductions that a gradient has reached.
        self._reached: list[tuple[_Reduction, Tensor]] | None = None

    def after_op(self, op: Op) -> None:
        if op.is_opaque or not (op.name in SUMS or op.name in MEANS or is_loss(op.name)):
            return
        node, result = node_of(op.outputs[0]), readable(op.outputs[0])
        if node is None or result is None or not result.numel() or readable(op.inputs[0]) is None:
            return
        # A loss has a value for each token at most, and so is no image or hidden state.
        if result.dim() <= 2 and (counts := _tokens_and_divisor(op)):
            stack = stack_digest()
            self._uses[stack] += 1
            reduction = _Reduction(f"{op.name} {stack} {self._uses[stack]}", own_line(), *counts, result.clone())
            node.register_prehook(partial(self._before_node, reduction))

    def _on_gradient(self, reduction: _Reduction, gradients: tuple[Tensor | None, ...]) -> None:
        if self._reached is not None and gradients[0] is not None:
            self._reached.append((reduction, gradients[0]))

    def before_backward(self, backward: BackwardPass) -> None:
        self._reached = []

    def after_backward(self, backward: BackwardPass) -> None:
        reached, self._reached = self._reached or [], None
        self._uses.clear()
        self._passes += backward.is_followed
        if self._passes and not backward.is_followed:
            self.note = f"of a step's backward passes, only the first {self._passes} were compared"
            self._judge_micro_batches([weight.name for weight in backward.after])
        found = []
        for reduction, given in reached:
            gradient = readable(given)
            sizes = torch.zeros(0) if gradient is None else gradient[gradient != 0].abs().float()
            if sizes.numel() and int(reduction.tokens) and sizes.max() <= (1 + _ROUNDING) * sizes.min() < math.inf:
                size = float(sizes.max())
                found.append((size * float(reduction.result.float().abs().sum()), reduction, size))
        largest = max((part for part, _, _ in found), default=0.0)
        for part, reduction, size in found:
            if part >= _MAIN_SHARE * largest:
                self._lines[reduction.key] = reduction.line
                self._batches[reduction.key].append(_Batch(int(reduction.tokens), size / int(reduction.divisor)))

    def before_step(self, step: OptimizerStep) -> None:
        self._judge_micro_batches([weight.name for weight in step.weights if weight in step.norms])
        if self._passes and not self._batches and (self._passes > 1 or world_size() > 1):
            self.obstacle = "the loss is reduced inside compiled or custom code, where its tokens cannot be counted"
        if self.measured.is_round:
            self._rounds.setdefault(self.measured.step, {}).update(self._batches)
            self._rounds = dict(list(self._rounds.items())[-_KEPT_STEPS:])
        self.forget()

    def _judge_micro_batches(self, weights: list[str]) -> None:
        self._names = weights
        for key, batches in self._batches.items():
            self._judge(key, batches, "micro-batch", self.measured.step, ranks=1)

    def _judge(self, key: str, batches: list[_Batch], unit: str, step: int, ranks: int) -> None:
        self.has_examined |= len(batches) > 1
        if not (uneven := _unevenness(batches)):
            return
        (ratio, misplaced), tokens = uneven, [batch.tokens for batch in batches]
        message = (
            f"tokens of one {unit} weigh {ratio:.3g} times those of another, because each {unit} is averaged by "
            f"itself, over {min(tokens):,} to {max(tokens):,} tokens. That misplaces {percent(misplaced)} of the weight"
        )
        fix = "sum the loss over tokens, and divide by the number of tokens in the whole step"
        fix += ", on all ranks" if ranks > 1 else ""
        status: Status = "fail" if ratio >= FAILING_RATIO else "warn"
        self.report(Finding(status, "mean-of-means", self._lines[key], self._names, message, fix, step, ranks))

    def published(self) -> Any:
        return list(self._rounds.items())

    def compare_ranks(self, published: dict[int, Any]) -> None:
        by_rank = [dict(rounds) for rounds in published.values()]
        for step, reductions in self._rounds.items():
            for key in reductions:
                # A rank's micro-batches count as one, with the mean weight of their tokens.
                own = [[_Batch(*batch) for batch in rounds.get(step, {}).get(key, ())] for rounds in by_rank]
                totals = [(sum(b.tokens for b in each), sum(b.tokens * b.weight for b in each)) for each in own if each]
                self._judge(key, [_Batch(n, total / n) for n, total in totals], "rank", step, len(published))
