"""What is measured of each backward pass and each training step, and the bounded history that is kept of them."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor

from gradlint.audit.nan.batch import Batch, Input
from gradlint.audit.nan.origin import Origin
from gradlint.audit.nan.readings import Readings
from gradlint.audit.nan.saved_values import SavedValues
from gradlint.results import HistoryStep

# The history holds this many steps.
HISTORY_STEPS = 256
# A sample stands out if its norm is this many times that of any before it.
OUTLIER = 100.0
_MOST_USUAL = 1024


@dataclass(eq=False)
class Pass:
    """One backward pass, counted from 1 over the whole run."""

    number: int
    batch: Batch | None = None
    graph: SavedValues | None = None
    losses: Readings[None] = field(default_factory=Readings)
    # This is a GradScaler's scale, by which the losses and the gradients have been multiplied.
    scale: Readings[None] = field(default_factory=Readings)
    # These are the largest magnitudes of a few weights before the pass, and the norms of their gradients after it.
    weights: Readings[Tensor] = field(default_factory=Readings)
    gradients: Readings[Tensor] = field(default_factory=Readings)
    # After a loss that is known not to be finite, this has the largest magnitude of every gradient.
    all_gradients: Readings[Tensor] = field(default_factory=Readings)

    def readings(self) -> list[Readings]:
        graph = (self.graph.margins, self.graph.results, self.graph.data) if self.graph else ()
        batch = (self.batch,) if self.batch else ()
        return [self.losses, self.scale, self.weights, self.gradients, self.all_gradients, *batch, *graph]

    @property
    def has_bad_loss(self) -> bool:
        """A scale can turn a finite loss into Inf, but not into NaN."""
        return any(math.isnan(loss) or (math.isinf(loss) and not self.scale.keys) for loss in self.losses.values)

    @property
    def has_bad_gradient(self) -> bool:
        return not math.isfinite(sum(self.gradients.values) + sum(self.all_gradients.values))

    def causes(self) -> set[Hashable]:
        """Returns the inputs that are not finite, and the ops that are at the edge of their domain."""
        found: set[Hashable] = {*self.batch.not_finite()} if self.batch else set()
        if graph := self.graph:
            found |= {graph.outline.key(index) for index, margin in graph.margins.items() if not margin > 0}
        return found

    def oddities(self) -> set[Hashable]:
        """Returns the possible causes, and the nodes whose saved tensors are not finite."""
        found = self.causes()
        if graph := self.graph:
            holders = (saved.holder for saved in graph.data.not_finite())
            found |= set(map(graph.outline.key, (*graph.results.not_finite(), *holders)))
        return found


@dataclass(eq=False)
class Step:
    """The passes up to an optimizer's step, or up to one that a GradScaler skipped, and the steps of the optimizers."""

    number: int = 0
    # These passes have not been read yet.
    passes: list[Pass] = field(default_factory=list)
    # For each optimizer's step, these have the learning rate of each group, and the largest magnitude of a few of the
    # gradients that it was given. A fused optimizer under a GradScaler has instead the flag that makes it skip.
    rates: list[Readings[Hashable]] = field(default_factory=list)
    applied: list[Readings[Tensor]] = field(default_factory=list)
    skip_flags: list[Readings[None]] = field(default_factory=list)
    # A GradScaler did not call the optimizer.
    was_withheld: bool = False
    # On a checked step, these calls made the first NaN or Inf that reached a loss, and that reached a gradient.
    loss_origin: Origin | None = None
    gradient_origin: Origin | None = None
    # The rest comes from the passes that have been read.
    loss: float | None = None
    gradient_norm: float | None = None
    scale: float | None = None
    bad_loss: Pass | None = None
    bad_gradient: Pass | None = None
    outlier: str = ""

    def readings(self) -> list[Readings]:
        return [*self.rates, *self.applied, *self.skip_flags, *(r for each in self.passes for r in each.readings())]

    @property
    def was_skipped(self) -> bool:
        return self.was_withheld or any(any(flag.values) for flag in self.skip_flags)

    @property
    def has_bad_loss(self) -> bool:
        return bool(self.bad_loss or self.loss_origin)

    @property
    def has_bad_gradient(self) -> bool:
        """A norm of Inf is not enough, since the squares of finite gradients can overflow."""
        found = self.bad_gradient
        is_proven = found and (found.all_gradients.not_finite() or math.isnan(sum(found.gradients.values)))
        return bool(is_proven or self.gradient_origin)

    @property
    def applied_bad_gradient(self) -> bool:
        return any(gradients.not_finite() for gradients in self.applied)


class Row(NamedTuple):
    """What the history keeps of a step."""

    step: int
    loss: float | None
    gradient_norm: float | None
    rates: dict[Hashable, float]
    scale: float | None
    skipped: bool
    # This describes a sample that was far larger than any before it.
    outlier: str = ""

    def record(self) -> HistoryStep:
        return HistoryStep(
            step=self.step,
            loss=_figure(self.loss),
            gradient_norm=_figure(self.gradient_norm),
            learning_rate=_figure(max(self.rates.values(), default=None)),
            loss_scale=_figure(self.scale),
            skipped=self.skipped,
        )


def _figure(value: float | None) -> float | Literal["NaN", "Inf"] | None:
    if value is None or math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Inf"


class History:
    def __init__(self) -> None:
        self.rows: deque[Row] = deque(maxlen=HISTORY_STEPS)
        # These oddities came on passes that were sound, as a mask's Inf does, so they explain nothing.
        self.usual: set[Hashable] = set()
        self.has_sound_pass = False
        self._largest_samples: dict[Input, float] = {}

    def add_passes(self, step: Step) -> None:
        """Sums up the passes of a step, which must have been read. Only the first bad ones are kept."""
        for each in step.passes:
            step.scale = each.scale.values[0] if each.scale.values else None
            if each.losses.values:
                step.loss = (step.loss or 0.0) + sum(each.losses.values) / (step.scale or 1.0)
            # A later pass adds to a gradient that is not finite, unless the script has dropped that batch.
            if each.gradients.values and not step.bad_gradient:
                step.gradient_norm = math.hypot(*each.gradients.values) / (step.scale or 1.0)
            if has_bad_loss := each.has_bad_loss:
                step.bad_loss = step.bad_loss or each
            if each.has_bad_gradient:
                step.bad_gradient = step.bad_gradient or each
            elif not has_bad_loss and len(self.usual) < _MOST_USUAL:
                self.usual |= each.oddities()
                self.has_sound_pass = True
            if each.batch:
                step.outlier = self._outlier(each.batch) or step.outlier
        step.passes = []

    def _outlier(self, batch: Batch) -> str:
        found = ""
        for key, norm in batch.items():
            largest = self._largest_samples.get(key, 0.0)
            if 0 < OUTLIER * largest < norm < math.inf:
                sample = int(batch.by_sample[key].argmax())
                found = f"sample {sample} in {key} had a norm of {norm:.3g}, against at most {largest:.3g} before"
            if largest < norm < math.inf and len(self._largest_samples) < _MOST_USUAL:
                self._largest_samples[key] = norm
        return found

    def add_step(self, step: Step) -> None:
        rates = {key: rate for readings in step.rates for key, rate in readings.items()}
        self.rows.append(
            Row(step.number, step.loss, step.gradient_norm, rates, step.scale, step.was_skipped, step.outlier)
        )
