"""What every step rule has: the events that it may listen to, and the results that it gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer

from gradlint.audit.coverage.queue import MOST_NAMED, with_distinct_ids
from gradlint.audit.dataflow.events import BackwardPass, Op, OptimizerStep
from gradlint.audit.dataflow.measurements import Measurements
from gradlint.call.source_location import Line
from gradlint.report.wording import count, listed
from gradlint.results import STEP_RULES, Result, RuleName, Status


@dataclass(frozen=True)
class Finding:
    """`message` gives what was measured, and `fix` the usual cure. `kind` tells a rule's findings apart."""

    status: Status
    kind: str
    line: Line
    weights: Sequence[str]
    message: str
    fix: str
    step: int
    # It was found by comparing this many ranks.
    ranks: int = 1

    def result(self, rule: str) -> Result:
        message = f"inside {self.line.library}, {self.message}" if self.line.library else self.message
        if self.weights:
            message += f". It affects {count(len(self.weights), 'weight tensor')}: {listed(self.weights, 3)}"
        # An id has no line, so that a baseline outlives an edit of the script.
        return Result(
            id="/".join([STEP_RULES, rule, self.kind, *self.weights[:1]]).replace(" ", "_"),
            probe=STEP_RULES,
            op=rule,
            dtype="",
            params={"step": self.step},
            ranks=self.ranks,
            status=self.status,
            source=self.line.source,
            weights=tuple(self.weights[:MOST_NAMED]),
            message=f"{message}. To fix it, {self.fix}",
        )


class Rule:
    """A rule that has had nothing to examine, as one about ranks in a lone process, gives no result.

    Events come only on checked steps, except for `every_step`, `when_idle` and `finish`.
    """

    name: ClassVar[RuleName]

    def __init__(self, measured: Measurements) -> None:
        self.measured = measured
        self.has_examined = False
        # This says why something that the rule is about could not be examined.
        self.obstacle = ""
        # This gives a limit on what a pass has examined.
        self.note = ""
        self.found: dict[tuple[str, Line], Finding] = {}

    def after_op(self, op: Op) -> None: ...

    def after_gather(self, given: Tensor, gathered: list[Tensor], group: Any) -> None: ...

    def after_scale(self, scaled: list[Tensor], scale: float) -> None: ...

    def before_unscale(self, step: OptimizerStep) -> None: ...

    def before_backward(self, backward: BackwardPass) -> None: ...

    def after_backward(self, backward: BackwardPass) -> None: ...

    def after_any_pass(self) -> None:
        """Comes after a pass of `torch.autograd.grad` too, and before `saved_tensors.changes` is cleared."""

    def before_step(self, step: OptimizerStep) -> None: ...

    def after_step(self, step: OptimizerStep) -> None: ...

    def every_step(self, optimizer: Optimizer) -> None:
        """Comes before each optimizer's step, checked or not, and so must cost next to nothing."""

    def forget(self) -> None:
        """Drops what is known of the steps so far, because the next will not be checked."""

    @property
    def has_work(self) -> bool:
        """Whether it waits for `when_idle`."""
        return False

    def when_idle(self) -> None:
        """Comes at the end of a step that has had no other checks, if the rule has work."""

    def finish(self, may_wait: bool) -> None:
        """Comes when training is over, before the last exchange with other ranks. After Ctrl-C it must not wait."""

    def published(self) -> Any:
        """Returns what rank 0 needs from this rank, in a form that JSON can hold."""

    def compare_ranks(self, published: dict[int, Any]) -> None:
        """Comes once, on rank 0, with what each rank has published."""

    def report(self, finding: Finding) -> None:
        """Keeps the first finding of each kind on a line, unless a later one is worse."""
        earlier = self.found.get((finding.kind, finding.line))
        if earlier is None or (earlier.status, finding.status) == ("warn", "fail"):
            self.found[finding.kind, finding.line] = finding

    def results(self) -> list[Result]:
        results = with_distinct_ids(finding.result(str(self.name)) for finding in self.found.values())
        if self.obstacle or (self.has_examined and not results):
            summary = Result(
                id=f"{STEP_RULES}/{self.name}",
                probe=STEP_RULES,
                op=str(self.name),
                dtype="",
                status="skip" if self.obstacle else "pass",
                message=self.obstacle,
                note=self.note,
            )
            results.append(summary)
        return results
