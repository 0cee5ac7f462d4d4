"""One step of both runs: which of its tensors can be compared, and in what way."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile

from gradlint.report.parting import gaps, noise, sentences
from gradlint.report.parting.conditions import Conditions, RunConditions
from gradlint.report.parting.gaps import Gap
from gradlint.report.parting.outcome import Parting, PartingKind
from gradlint.report.parting.pairing import WeightPair, place_pairs, weight_gaps, weight_pairs
from gradlint.report.trace.records import Place, Step, Trace


def _rounding_of_data(old: Place, new: Place) -> float:
    return noise.Noise(max(noise.roundoff(old.sketch.dtype), noise.roundoff(new.sketch.dtype))).allowed()


class Unseen:
    """Counts the layers whose tensors cannot be compared in one pass, as in compiled code or a reentrant checkpoint."""

    def __init__(self, seen: set[str], weights: Iterable[WeightPair]) -> None:
        self.seen = seen
        self._counts = Counter(map(self.nearest_seen, {pair.module or pair.name for pair in weights} - seen))

    def nearest_seen(self, module: str) -> str:
        """Returns this module or the innermost around it whose tensors are compared, or "" if there is none."""
        while module and module not in self.seen:
            module = module.rpartition(".")[0]
        return module

    def within(self, module: str | None) -> int:
        return self._counts[self.nearest_seen(module or "")]

    @property
    def most(self) -> int:
        return max(self._counts.values(), default=0)


class StepPair:
    def __init__(self, traces: tuple[Trace, Trace], old: Step, new: Step) -> None:
        self.number, self.old, self.new = old.number, old, new
        self.weights = weight_pairs(old, new)
        self.trained = [pair for pair in self.weights if pair.is_trained]
        self._ranks = len(traces[0].ranks), len(traces[1].ranks)
        self.conditions = Conditions(RunConditions(old, self._ranks[0]), RunConditions(new, self._ranks[1]))
        is_split_alike = (traces[0].ranks, old.passes) == (traces[1].ranks, new.passes)
        # Batches that were split in other ways can be compared only if all of both are there.
        is_whole = not (old.is_cut or new.is_cut or any(len(trace.ranks) < trace.world_size for trace in traces))
        places = place_pairs(old, new) if is_split_alike or is_whole else []
        # These inputs come before any module has run, and so owe nothing to the weights.
        self._data = list(takewhile(lambda pair: pair[0].role == "data", places))
        self.is_pooled = not is_split_alike or self._is_reordered()
        self.places = [pair for pair in places if self.gap(*pair) is not None]
        seen_forward = {place.module for place, _ in self.places if place.role == "output"}
        seen_backward = {place.module for place, _ in self.places if place.role == "grad_output"}
        self.unseen_forward = Unseen(seen_forward, self.weights)
        self.unseen_backward = Unseen(seen_backward, self.trained)
        self.modules_with_jumps = {old.maker for old, new in self.places if old.may_jump and new.may_jump}
        # This is the largest gap between two weights as the step begins.
        self.drift = max((gap.distance for gap in weight_gaps(self.trained, lambda w: w.value).values()), default=0.0)

    def _is_reordered(self) -> bool:
        """Returns whether the step has the same samples in both runs, in another order."""
        if not self._data:
            return False
        old, new = self._data[0]
        ordered, pooled = gaps.in_order(old.sketch, new.sketch), self.pooled_gap(old, new)
        return bool(ordered and pooled and pooled.distance <= _rounding_of_data(old, new) < ordered.distance / 10)

    def pooled_gap(self, old: Place, new: Place) -> Gap | None:
        # A single number may be a mean or a sum over its samples. The loss itself is known to add up.
        if not (old.sketch.shape or old.role == "loss"):
            return None
        return gaps.pooled(old.sketch, new.sketch, self._ranks if old.is_gradient or old.role == "loss" else None)

    def gap(self, old: Place, new: Place) -> Gap | None:
        """Returns None if the two tensors cannot be compared."""
        return self.pooled_gap(old, new) if self.is_pooled else gaps.in_order(old.sketch, new.sketch)

    def gradient_gaps(self, factor: float = 1.0) -> dict[WeightPair, Gap]:
        return weight_gaps(self.trained, lambda weight: weight.gradient, factor)

    def other_data(self) -> Parting | None:
        for old, new in self._data:
            found, allowed = self.gap(old, new), _rounding_of_data(old, new)
            has_other_shape = not self.is_pooled and old.sketch.elements != new.sketch.elements
            if has_other_shape or (found and found.distance > allowed):
                return sentences.at_place(self.number, old, new, found, allowed)
        return None

    def parting_at_place(self, index: int, found: Gap, allowed: float | None) -> Parting:
        """A module's output is often its last child's, whose hook runs first. The outermost one's caller made it."""
        old, new = self.places[index]
        first = self.gap(old, new) or found
        for outer, other in self.places[index + 1 :]:
            is_around = old.role == outer.role == "grad_output" and old.caller == outer.module
            gap = self.gap(outer, other)
            if not (is_around and gap and math.isclose(gap.distance, first.distance, rel_tol=1e-3)):
                break
            old, new = outer, other
        parting = sentences.at_place(self.number, old, new, found, allowed)
        if self.old.is_cut or self.new.is_cut:
            return replace(parting, message=f"{parting.message} It may stem from a call that was not traced.")
        return parting

    def parting_at_gradient(self, pair: WeightPair, how: str) -> Parting:
        message, module = f"The gradient of {pair.name} {how}.", self.unseen_backward.nearest_seen(pair.module)
        if not self.places:
            message += " No module of this step could be compared, so the cause may lie in its data or forward pass."
        elif module != pair.module:
            message += " Its module could not be compared, as in compiled code, so the cause may lie in a later one."
        return Parting(PartingKind.BACKWARD, self.number, message, module or None)
