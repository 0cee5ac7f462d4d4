"""What is known about one distinct call, and a check of it that waits to run."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from gradlint.audit.coverage.shares import Shares
from gradlint.call.source_location import Location
from gradlint.errors import first_line
from gradlint.oracle import constants
from gradlint.results import FINDINGS, Result, Status, worst

# In each round, a call whose gradient keeps being unusable is tried this often.
ATTEMPTS = 3
WAITING = "its turn did not come within the time and memory limits"
OTHER_SHAPE = "the same line of the same module had its turn on a batch of another shape"
IGNORED = "it was ignored on request"


@dataclass(eq=False)
class CallSite:
    """All calls with the same function, shapes, strides, dtypes and options. It gives one result in the report.

    Identical layers share a site. Each of their calls is a *use*, numbered from 0 in the order of the forward pass.
    """

    op: str
    dtype: str = ""
    shapes: str = ""
    location: Location = field(default_factory=Location)
    # A backward pass went through it, and gave gradients to these inputs.
    has_backward: bool = False
    gradients: set[str] = field(default_factory=set)
    judged_gradients: set[str] = field(default_factory=set)
    shares: Shares = field(default_factory=Shares)
    # This many backward passes had run when it was first met.
    first_pass: int = 0
    # It cannot be judged on any values.
    is_hopeless: bool = False
    # It was due in this round, and there was no room to copy it.
    lacked_room: bool = False
    # These are the fields of its worst result so far.
    fields: dict[str, Any] | None = None
    checked: bool = False
    backward_checked: bool = False
    # The report gives this reason if the site is never checked.
    skip_reason: str = WAITING
    uses_so_far: int = 0
    uses_per_pass: int = 1
    # This counts the copies that were made. The uses take turns to be copied, so it also says which is next.
    turn: int = 0
    queued_uses: set[int] = field(default_factory=set)
    judged_uses: set[int] = field(default_factory=set)
    # Its last check took this long.
    seconds: float = 0.0
    _attempts_left: int = field(default=ATTEMPTS, init=False)

    @classmethod
    def of_call(cls, op: str, inputs: Iterable[Tensor], outputs: Iterable[Tensor], location: Location) -> CallSite:
        inputs = [tensor for tensor in inputs if not tensor.is_nested]
        dtype = str(constants.coarsest(tensor.dtype for tensor in (*inputs, *outputs))).removeprefix("torch.")
        shapes = ["x".join(map(str, tensor.shape)) or "scalar" for tensor in inputs[:4]]
        if len(inputs) > 4:
            shapes.append("...")
        return cls(op, dtype, ", ".join(shapes), location)

    @property
    def is_due(self) -> bool:
        """Whether the site still needs a check in this round."""
        return self._attempts_left > 0

    def make_due(self) -> None:
        self._attempts_left, self.lacked_room = ATTEMPTS, False

    @property
    def is_last_attempt(self) -> bool:
        return self._attempts_left <= 1

    def leave_to_others(self) -> None:
        """Passes the site over in this round, since the same code has had its turn on a batch of another shape."""
        self.skip_reason, self._attempts_left = OTHER_SHAPE, 0

    def give_up(self, reason: str) -> None:
        """Stops trying to check the site until the next round."""
        self.skip_reason, self._attempts_left, self.is_hopeless = reason, 0, True

    def try_again(self, reason: str, *, uses_attempt: bool) -> None:
        """Notes that a copy was of no use. The site stays due while it has attempts left."""
        self.skip_reason = reason
        if uses_attempt and self.is_due:
            self._attempts_left -= 1

    @property
    def covered(self) -> bool:
        """Whether the site was checked, including its backward if it has one."""
        if self.is_finding:
            return True
        has_all = self.shares.have_all_passed and self.gradients <= self.judged_gradients
        return has_all and (self.backward_checked if self.has_backward else self.checked)

    @property
    def is_ignored(self) -> bool:
        return self.skip_reason == IGNORED

    @cached_property
    def place(self) -> Hashable:
        """What the site has in common with those that the same code makes on batches of other shapes."""
        return (self.op, self.dtype, self.location) if self.dtype else (self.op, self.skip_reason)

    @property
    def unjudged_uses(self) -> int:
        """How many uses of a covered site were not judged on their own values."""
        if not (self.covered and self.judged_uses):
            return 0
        return sum(use not in self.judged_uses for use in range(self.uses_per_pass))

    @property
    def is_finding(self) -> bool:
        return self.fields is not None and self.fields["status"] in FINDINGS

    def record(self, fields: dict[str, Any], location: Location, step: int, share: int = 0) -> None:
        """Takes the outcome of a check. A finding is replaced only by a worse one."""
        if fields["status"] == "skip":
            # Where there was a reference, other values may be judged.
            if fields.get("route"):
                self.try_again(fields["message"], uses_attempt=True)
            else:
                self.give_up(fields["message"])
            return
        self.checked = True
        self.backward_checked |= bool(fields.get("gradients"))
        if fields["status"] == "pass":
            fields = self.shares.note_pass(share, fields)
        earlier: Status = self.fields["status"] if self.fields else "pass"
        if not self.is_finding or worst([earlier, fields["status"]]) != earlier:
            self.fields, self.location = fields | {"params": {"shapes": self.shapes, "step": step}}, location
        if self.covered:
            self._attempts_left = 0
        elif not self.shares.have_all_passed:
            self.skip_reason = (
                f"the run ended when {len(self.shares.passed)} of its {self.shares.count} shares had passed"
            )
        else:
            missing = ", ".join(sorted(self.gradients - self.judged_gradients)) or "its inputs"
            self.try_again(f"no pass that was checked gave the gradient of {missing}", uses_attempt=True)

    def result(self, *, unjudged: bool = False) -> Result:
        fields = self.fields if self.covered else None
        where = self.location.module or self.location.source
        condition = f"shapes {self.shapes}"
        if fields and self.uses_per_pass > 1:
            condition += f" ({self.uses_per_pass - self.unjudged_uses:,} of {self.uses_per_pass:,} such calls judged)"
        return Result(
            id="/".join(filter(None, ("run", self.op, self.dtype, where, self.shapes.replace(" ", "")))),
            probe="run",
            dtype=self.dtype,
            conditions=(condition,) if self.shapes else (),
            op=self.op,
            unjudged=unjudged,
            **self.location._asdict(),
            **fields or {"status": "skip", "message": self.skip_reason, "params": {"shapes": self.shapes}},
        )


@dataclass
class Job:
    """A check that waits in the queue. `check` returns the fields of a result."""

    site: CallSite
    location: Location
    step: int
    check: Callable[[], dict[str, Any]]
    use: int | None = None
    # An urgent job explains a NaN, so it goes first and never waits for time.
    urgent: bool = False
    # It is for this share of the call, in a pass that gave gradients to these inputs.
    share: int = 0
    gradients: frozenset[str] = frozenset()

    def run(self) -> None:
        started = time.perf_counter()
        try:
            fields = self.check()
        except Exception as error:
            fields = {"status": "skip", "message": internal_failure(error)}
        site = self.site
        site.seconds = time.perf_counter() - started
        if fields["status"] != "skip":
            site.judged_gradients |= self.gradients
        site.record(fields | {"seconds": site.seconds}, self.location, self.step, self.share)
        if self.use is not None:
            site.queued_uses.discard(self.use)
            if fields["status"] != "skip":
                site.judged_uses.add(self.use)


def internal_failure(error: Exception) -> str:
    return f"gradlint itself failed on it ({first_line(error)})"
