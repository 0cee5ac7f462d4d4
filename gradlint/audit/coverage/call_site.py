"""One distinct call: what is known of it, and a check of it that waits."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gradlint.call.source_location import Place
from gradlint.errors import first_line
from gradlint.oracle import limits
from gradlint.results import FINDINGS, STATUSES, Result

# In each round, a call whose gradient keeps being unusable is tried this often.
ATTEMPTS = 3
WAITING = "its turn did not come within the time and memory limits"


@dataclass(eq=False)
class Entry:
    op: str
    dtype: str
    shapes: str
    place: Place
    # A backward pass went through it.
    backward: bool = False
    # The fields of its worst result.
    fields: dict[str, Any] | None = None
    checked: bool = False
    backward_checked: bool = False
    reason: str = WAITING
    # Tries left in this round.
    due: int = ATTEMPTS
    # Layers share a call, and take turns: `met` counts them in this pass, and `layers` in the last.
    met: int = 0
    layers: int = 1
    turn: int = 0
    # Its uses, by their place in a pass: those whose copies wait, and those that have been judged.
    taken: set[int] = field(default_factory=set)
    judged: set[int] = field(default_factory=set)
    # What its last check took.
    seconds: float = 0.0

    @property
    def unjudged(self) -> int:
        """How many other uses of a call that was checked were not."""
        return sum(use not in self.judged for use in range(self.layers)) if self.covered and self.judged else 0

    @property
    def covered(self) -> bool:
        return self.backward_checked if self.backward else self.checked

    @property
    def is_finding(self) -> bool:
        return self.fields is not None and self.fields["status"] in FINDINGS

    def record(self, fields: dict[str, Any], place: Place, step: int) -> None:
        self.due = 0
        if fields["status"] == "skip":
            self.reason = fields["message"]
            return
        self.checked = True
        self.backward_checked |= bool(fields.get("gradients"))
        if (
            self.is_finding
            and self.fields
            and STATUSES.index(self.fields["status"]) <= STATUSES.index(fields["status"])
        ):
            return
        self.fields, self.place = fields | {"params": {"shapes": self.shapes, "step": step}}, place

    def result(self) -> Result:
        fields = self.fields if self.fields and (self.covered or self.is_finding) else None
        where = self.place.module or self.place.source
        judged = self.layers - self.unjudged
        alike = f" ({judged:,} of {self.layers:,} such calls judged)" if fields and self.layers > 1 else ""
        return Result(
            id="/".join(filter(None, ("run", self.op, self.dtype, where, self.shapes.replace(" ", "")))),
            probe="run",
            dtype=self.dtype,
            conditions=(f"shapes {self.shapes}{alike}",) if self.shapes else (),
            op=self.op,
            **self.place._asdict(),
            **fields or {"status": "skip", "message": self.reason, "params": {"shapes": self.shapes}},
        )


def new_entry(op: str, inputs: Iterable[Tensor], outputs: Iterable[Tensor], place: Place) -> Entry:
    inputs = [tensor for tensor in inputs if not tensor.is_nested]
    dtype = str(limits.coarsest(tensor.dtype for tensor in (*inputs, *outputs))).removeprefix("torch.")
    shapes = ["x".join(map(str, tensor.shape)) or "scalar" for tensor in inputs[:4]] + ["..."] * (len(inputs) > 4)
    return Entry(op, dtype, ", ".join(shapes), place)


@dataclass
class Job:
    """`work` gives the fields of a result."""

    entry: Entry
    place: Place
    step: int
    work: Callable[[], dict[str, Any]]
    # Which of the entry's uses it is of.
    use: int | None = None
    # It explains a NaN, so it goes first and never waits.
    urgent: bool = False

    def do(self) -> None:
        started = time.perf_counter()
        try:
            fields = self.work()
        except Exception as error:
            fields = {"status": "skip", "message": trouble(error)}
        entry = self.entry
        entry.seconds = time.perf_counter() - started
        entry.record(fields | {"seconds": entry.seconds}, self.place, self.step)
        if self.use is not None:
            entry.taken.discard(self.use)
            if fields["status"] != "skip":
                entry.judged.add(self.use)


def trouble(error: Exception) -> str:
    return f"gradlint itself failed on it ({first_line(error)})"
