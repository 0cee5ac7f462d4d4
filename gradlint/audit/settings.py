"""When an audit checks, and what it may spend."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from gradlint.audit.references import Formulas, References
from gradlint.errors import InputError

# The second step is checked too, since only then does an optimizer have state.
FIRST_STEPS = 2


class Stop(SystemExit):
    """Ends the program after its last step, with status 0. It is no Exception, so a training loop does not catch it."""


@dataclass(frozen=True)
class Settings:
    every: int = 500
    at: tuple[int, ...] = ()
    # The checks on one step may take this many times as long as a plain step.
    budget: float = 1.5
    # This is in MiB. Half is for copies that wait, and half for judging one of them.
    memory: int = 4096
    ignore: tuple[str, ...] = ()
    save_tensors: bool = False
    # The program is stopped after this many steps.
    steps: int | None = None
    # These are plain-torch formulas for custom Functions, and a Python file whose `REFERENCES` has more of them.
    references: Formulas = field(default_factory=dict)
    references_file: str | Path | None = None
    # The program is a test: it is all one step, and only calls that a backward pass goes through are judged.
    is_test: bool = False
    # This looks a formula up in both.
    formulas: References = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        given = [("every", self.every), ("budget", self.budget), ("memory", self.memory), ("steps", self.steps)]
        for name, value in [*given, *(("at", step) for step in self.at)]:
            if value is not None and not value > 0:
                raise InputError(f"{name} must be more than 0, not {value}")
        object.__setattr__(self, "formulas", References(self.references, self.references_file))

    @property
    def half_memory(self) -> int:
        """Half of `memory`, in bytes."""
        return int(self.memory * 2**19)
