"""Follows each NaN and Inf back to the call that made it. Only one that reaches a loss or a weight is a finding."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from gradlint.audit.advice import advice
from gradlint.audit.capture.copies import Capture
from gradlint.audit.capture.gradient_hooks import Edge
from gradlint.audit.coverage.call_site import Entry, Job
from gradlint.audit.coverage.queue import Ledger
from gradlint.audit.judging import verdict_on
from gradlint.audit.references import reference_of
from gradlint.audit.settings import Settings
from gradlint.call.isolation import apart
from gradlint.call.source_location import Place

FINITE, INF, NAN = range(3)


def level(tensor: Tensor | None) -> int:
    if tensor is None or not tensor.is_floating_point() or tensor.element_size() < 2:
        return FINITE
    values = tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach()
    if math.isfinite(values.sum()):
        return FINITE
    return NAN if values.isnan().any() else INF if values.isinf().any() else FINITE


def address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


@dataclass(eq=False)
class Origin:
    entry: Entry
    place: Place
    step: int
    # "its result", or the gradient of which input.
    what: str
    level: int
    # The worst that went into it: the Inf of a mask, or a NaN that came from outside.
    given: int
    capture: Capture | None

    def _blame(self, settings: Settings) -> dict[str, Any]:
        """Whose doing it is, by the exact result at the same inputs."""
        unknown = "whether the exact result is finite is not known"
        if self.capture is None or self.capture.pieces[0].cut:
            return {"cause": "non-finite value", "message": f"{unknown}, since its inputs could not be kept"}
        whole = self.capture.pieces[0]
        verdict = verdict_on(self.capture, settings.half_memory, screen=False)
        if any(tensor.nan or tensor.inf for tensor in (*verdict.gradients, *verdict.outputs)):
            message = f"{verdict.message}, so the kernel is at fault"
            return verdict.fields() | {"message": message} | advice(self.capture, settings.save_tensors)
        if not verdict.route:
            return {"cause": "non-finite value", "message": f"{unknown}, since {verdict.message}"}
        exact = reference_of(self.capture, whole).exact
        tensors = (exact.gradients if whole.gradients else exact.outputs).values()
        if any(map(level, tensors)):
            message = "the exact result is not finite either, so it comes from the model's maths, not from the kernel"
            return {"cause": "non-finite maths", "message": message}
        peak = max(float(tensor.abs().max()) for tensor in tensors if tensor.numel())
        message = (
            f"the exact result reaches {peak:.3g}, past the range of {self.entry.dtype}, so the kernel is not at fault"
        )
        return {"cause": "out of range", "message": message}

    def explain(self, settings: Settings) -> dict[str, Any]:
        if self.given == NAN:
            message = f"on step {self.step} it is the first op to be given a NaN, which came with the data or weights"
            return {"status": "fail", "cause": "non-finite input", "message": message}
        with apart(self.capture.call.device if self.capture else None):
            fields = self._blame(settings)
        made = f"{'NaN' if self.level == NAN else 'Inf'} in {self.what}"
        made += " from inputs that hold Inf" if self.given else " from finite inputs"
        return fields | {
            "status": "fail",
            "message": f"on step {self.step} it made the first {made}; {fields['message']}",
        }


class Trail:
    """The origin of each tensor that is not finite, in one forward and backward pass. A mask has None."""

    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self.ledger, self.settings = ledger, settings
        self.values: dict[int, Origin | None] = {}
        self.gradients: dict[Edge, Origin] = {}
        # Of the latest result that needs a gradient, and of the latest gradient that was not finite.
        self.last_value: Origin | None = None
        self.last_gradient: Origin | None = None
        # A GradScaler is at work, so gradients may overflow. `overflow` is where they last did.
        self.scaled = False
        self.overflow: Origin | None = None
        self.reported_on: int | None = None

    def of_values(self, tensors: Iterable[Tensor]) -> Origin | None:
        return next(filter(None, (self.values.get(address(tensor)) for tensor in tensors)), None)

    def report(self, origin: Origin) -> None:
        # Once a NaN is in the weights, every later step has one. Only the first says where it came from.
        if self.reported_on is None:
            self.reported_on = origin.step
            origin.entry.fields = None
            explain = partial(origin.explain, self.settings)
            self.ledger.queue(Job(origin.entry, origin.place, origin.step, explain, urgent=True))

    def reached_weight(self, origin: Origin) -> None:
        if not self.scaled:
            self.report(origin)
        elif self.overflow is None:
            self.overflow = origin

    def end_pass(self) -> None:
        self.values, self.gradients, self.last_value, self.last_gradient = {}, {}, None, None
