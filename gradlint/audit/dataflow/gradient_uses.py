"""Notices what the program itself does with `.grad`, between a backward pass and an optimizer's step."""

from __future__ import annotations

from numbers import Real

from torch.utils.weak import WeakIdKeyDictionary

from gradlint.audit.dataflow.events import Op
from gradlint.audit.dataflow.values import memory_of
from gradlint.call.source_location import Line, own_line


class GradientUses:
    """Each field is about the time since the last backward pass."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._gradients = WeakIdKeyDictionary()
        # A gradient's elements went into another tensor, or else only into a single number, such as its norm.
        self.were_read = self.were_inspected = False
        self.cleared_at: Line | None = None
        # They were first changed on this line, with these numbers as operands.
        self.changed_at: Line | None = None
        self.changed_by: list[float] = []
        # They were clipped on this line, to this threshold.
        self.clipped_at: Line | None = None
        self.threshold: float | None = None

    def note_clipping(self, threshold: float) -> None:
        self.clipped_at, self.threshold = own_line(), float(threshold)
        self.were_inspected = True

    def follow(self, op: Op) -> None:
        if op.name == "grad":
            self._gradients.update(dict.fromkeys(map(memory_of, op.outputs)))
            return
        if op.name in ("zero_", "_foreach_zero_") or (op.name == "grad=" and op.args[1] is None):
            self.cleared_at = self.cleared_at or own_line()
        elif self._gradients and any(memory_of(tensor) in self._gradients for tensor in op.inputs):
            made = [tensor for tensor in op.outputs if memory_of(tensor) not in self._gradients]
            self.were_read |= any(tensor.numel() > 1 for tensor in made) or op.name in (
                "numpy",
                "tolist",
                "grad=",
                "data=",
            )
            self.were_inspected |= bool(made)
            bound = op.kwargs.get("max", op.args[-1]) if op.name in ("clamp_", "clip_") else None
            if isinstance(bound, int | float):
                self.note_clipping(abs(bound))
            elif op.is_in_place and not made and not self.changed_at:
                numbers = [arg for arg in op.args[1:] if isinstance(arg, Real) or getattr(arg, "ndim", None) == 0]
                self.changed_at, self.changed_by = own_line(), list(map(float, numbers))
