"""The records that a comparison of two runs gives."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple


class PartingKind(str, Enum):
    INITIAL_WEIGHTS = "initial weights"
    DATA = "data"
    RANDOM_DRAWS = "random draws"
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"
    # The weights differ, and the step on which they began to was not traced.
    BETWEEN_STEPS = "between traced steps"


@dataclass(frozen=True)
class Parting:
    """A place where two runs differ by more than their precision explains."""

    kind: PartingKind
    # This is the step's number in the old run.
    step: int
    # This says what differs, as one or more sentences.
    message: str
    # This is the module whose own code is at fault, if one is.
    module: str | None = None
    # The two runs are alike in size there, as two samples of one distribution are, so sizes can still be compared.
    is_like_chance: bool = False


class Point(NamedTuple):
    """One tensor that was compared by its values."""

    step: int
    # This is "forward", "backward" or "weight gradient".
    part: str
    name: str
    gap: float
    allowed: float


@dataclass
class RunComparison:
    # The first is where the runs part. The others are further differences, which it does not explain.
    partings: list[Parting] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
    # For each step, this has the distance between all trained weights of the two runs, over their norm.
    weight_gaps: dict[int, float] = field(default_factory=dict)
    # These steps had their modules compared, or at least their gradients and updates.
    whole_steps: list[int] = field(default_factory=list)
    # These say what could not be compared, and what differs without effect.
    notes: list[str] = field(default_factory=list)
    # Both runs have a trace, but some trained weights or some steps could not be compared.
    is_incomplete: bool = False

    def note(self, text: str, leaves_gap: bool = False) -> None:
        self.is_incomplete |= leaves_gap
        if text not in self.notes:
            self.notes.append(text)
