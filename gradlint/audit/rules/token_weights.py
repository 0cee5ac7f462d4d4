"""Each token weighs the same, over the micro-batches of a step and over ranks.

Any loss ends in sums or means. The gradient that reaches one says what each of its elements weighs, whatever the
program has divided by before or after.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

from gradlint.audit.dataflow.events import BackwardPass, Op, OptimizerStep
from gradlint.audit.dataflow.measurements import Measurements
from gradlint.audit.dataflow.ranks import world_size
from gradlint.audit.dataflow.reductions import ROUNDING, Batch, Reductions
from gradlint.audit.rules.rule import Finding, Rule
from gradlint.call.source_location import Line
from gradlint.report.wording import percent
from gradlint.results import RuleName, Status

# Weights that differ by less than this factor, or that misplace less than this share of the total, do not matter.
SMALLEST_RATIO, SMALLEST_SHARE = 1.5, 0.05
# From this factor on, it is no mere noise in the counts.
FAILING_RATIO = 2.0
_KEPT_STEPS = 6
_CHUNK = "chunk"


class _Place(NamedTuple):
    line: Line
    has_sequences: bool
    # A message calls the reduction's tokens this.
    noun: str


def _averaged_over(batches: list[Batch]) -> list[float] | None:
    """Returns the counts that each batch was divided by, if that is all that makes their weights differ."""
    for counts in ([batch.tokens for batch in batches], [batch.elements for batch in batches]):
        totals = [count * batch.weight for count, batch in zip(counts, batches, strict=True)]
        if max(totals) <= (1 + ROUNDING) * min(totals):
            return counts
    return None


def _as_one(batches: list[Batch]) -> Batch:
    """A rank's micro-batches count as one, with the mean weight of their tokens."""
    tokens = sum(batch.tokens for batch in batches)
    weight = sum(batch.tokens * batch.weight for batch in batches) / tokens
    return Batch(tokens, sum(batch.elements for batch in batches), weight)


class TokenWeights(Rule):
    name = RuleName.TOKEN_WEIGHTS

    def __init__(self, measured: Measurements) -> None:
        super().__init__(measured)
        self._reductions = Reductions(measured.values, measured.in_backward)
        self._places: dict[str, _Place] = {}
        self._names: list[str] = []
        # For rank 0, this has the batches of the latest rounds by step and reduction.
        self._rounds: dict[int, dict[str, list[Batch]]] = {}
        # The program multiplied or divided its gradients by these, on those steps.
        self._factors: list[float] = []
        self.forget()

    def forget(self) -> None:
        self._batches: dict[str, list[Batch]] = defaultdict(list)
        self._passes = 0

    def after_op(self, op: Op) -> None:
        self._reductions.follow(op)

    def before_backward(self, backward: BackwardPass) -> None:
        self._reductions.begin_pass()
        if self._batches and self.measured.gradient_uses.changed_at:
            self.obstacle = "the program rescales its gradients between micro-batches"
            self.forget()

    def after_backward(self, backward: BackwardPass) -> None:
        chunks: dict[str, list[Batch]] = defaultdict(list)
        for reduction in self._reductions.end_pass():
            key, batch = f"{reduction.site} {reduction.use}", reduction.batch()
            place = _Place(reduction.line, reduction.has_sequences, "images" if reduction.images else "tokens")
            self._places[key] = self._places[reduction.site] = place
            self._batches[key].append(batch)
            # Other losses in a loop are mostly of scales or layers, which are meant to weigh the same.
            if reduction.has_classes:
                chunks[reduction.site].append(batch)
        self._names = [weight.name for weight in backward.after]
        for site, batches in chunks.items():
            self._judge(site, batches, _CHUNK, self.measured.step, ranks=1)
        self._passes += backward.is_followed
        if self._passes and not backward.is_followed:
            self.note = f"of a step's backward passes, only the first {self._passes} were compared"
            self._judge_micro_batches(self._names)

    def before_step(self, step: OptimizerStep) -> None:
        self._judge_micro_batches([weight.name for weight in step.weights if weight in step.norms])
        if self._passes and not self._batches and (self._passes > 1 or world_size() > 1):
            self.obstacle = "its tokens cannot be counted: the loss is reduced in compiled or custom code, or unevenly"
        if self.measured.is_round:
            self._rounds.setdefault(self.measured.step, {}).update(self._batches)
            self._rounds = dict(list(self._rounds.items())[-_KEPT_STEPS:])
            self._factors = (self._factors + self.measured.gradient_uses.changed_by)[-_KEPT_STEPS:]
        self.forget()

    def _judge_micro_batches(self, weights: list[str]) -> None:
        self._names = weights
        for key, batches in self._batches.items():
            self._judge(key, batches, "micro-batch", self.measured.step, ranks=1)

    def _judge(self, key: str, batches: list[Batch], unit: str, step: int, ranks: int) -> None:
        self.has_examined |= len(batches) > 1
        if len(batches) < 2 or not (counts := _averaged_over(batches)):
            return
        ratio, tokens = max(counts) / min(counts), sum(batch.tokens for batch in batches)
        total = sum(batch.tokens * batch.weight for batch in batches)
        misplaced = sum(batch.tokens * abs(batch.weight / total - 1 / tokens) for batch in batches) / 2
        if ratio < SMALLEST_RATIO or misplaced < SMALLEST_SHARE:
            return
        line, has_sequences, noun = self._places[key]
        least, most = (f"{round(count, 2):,.10g}" for count in (min(counts), max(counts)))
        message = (
            f"{noun} of one {unit} weigh {ratio:.3g} times those of another, because each {unit} is averaged by "
            f"itself, over {least} to {most} {noun}. That misplaces {percent(misplaced)} of the weight"
        )
        fix = f"sum the loss over {noun}, and divide by the number of {noun} in the whole step"
        fix += ", on all ranks" if ranks > 1 else ""
        # Chunks of one pass, or batches of different sizes, may be meant to weigh the same. Lengths are an accident.
        is_by_length = has_sequences or any(batch.tokens < batch.elements for batch in batches)
        status: Status = "fail" if is_by_length and unit != _CHUNK and ratio >= FAILING_RATIO else "warn"
        self.report(Finding(status, "mean-of-means", line, self._names, message, fix, step, ranks))

    def published(self) -> Any:
        return {"rounds": list(self._rounds.items()), "factors": self._factors}

    def compare_ranks(self, published: dict[int, Any]) -> None:
        if any(each["factors"] != self._factors for each in published.values()):
            self.obstacle = "each rank rescales its gradients by a factor of its own"
            return
        by_rank = [dict(each["rounds"]) for each in published.values()]
        for step, reductions in self._rounds.items():
            for key in reductions:
                own = [[Batch(*batch) for batch in rounds.get(step, {}).get(key, ())] for rounds in by_rank]
                self._judge(key, [_as_one(batches) for batches in own if batches], "rank", step, len(published))
