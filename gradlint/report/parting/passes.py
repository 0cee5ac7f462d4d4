"""Compares the forward and backward passes of one step, place by place, and then the gradients of its weights."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from dataclasses import replace

from gradlint.report.parting import gaps, noise, sentences
from gradlint.report.parting.gaps import Gap
from gradlint.report.parting.noise import Noise
from gradlint.report.parting.outcome import Parting, PartingKind, Point, RunComparison
from gradlint.report.parting.pairing import WeightPair, weight_gaps
from gradlint.report.trace.records import GRADIENT_ROLES, Place, Step, Trace

# A difference has no effect if the loss and the weights' gradients are explained, and closer than this share of it.
_NO_EFFECT = 0.25


def _is_inside(place: Place, other: Place) -> bool:
    return place.role == other.role == "grad_output" and place.caller == other.module


class Passes:
    def __init__(self, traces: tuple[Trace, Trace], old: Step, new: Step, weights: list[WeightPair]) -> None:
        self.step, self._weights = old.number, [pair for pair in weights if pair.is_trained]
        self._ranks = len(traces[0].ranks), len(traces[1].ranks)
        self._is_cut = old.is_cut or new.is_cut
        theirs = {place.key: place for place in new.places}
        self.places = [(place, theirs[place.key]) for place in old.places if place.key in theirs]
        self._is_split_alike = (traces[0].ranks, old.passes) == (traces[1].ranks, new.passes)
        # Batches that were split in other ways can be compared only if all of both are there.
        if not self._is_split_alike and (self._is_cut or any(len(t.ranks) < t.world_size for t in traces)):
            self.places = []
        self._is_pooled = not self._is_split_alike or self._is_reordered()
        # Code that only one run shows, as when the other is compiled, may have kinks anywhere.
        self._has_hidden_code = len(self.places) < max(len(old.places), len(new.places))
        self.noise = Noise(max((pair.roundoff for pair in weights), default=noise.FLOAT32_ROUNDOFF))

    def _is_reordered(self) -> bool:
        """Returns whether the step has the same samples in both runs, in another order."""
        data = [(old, new) for old, new in self.places if old.role == "data"]
        for old, new in data[:1]:
            ordered, pooled = gaps.in_order(old.sketch, new.sketch), gaps.pooled(old.sketch, new.sketch, None)
            allowed = Noise(max(old.roundoff, new.roundoff)).allowed()
            return bool(ordered and pooled and pooled.distance <= allowed < ordered.distance / 10)
        return False

    def _gap(self, old: Place, new: Place) -> Gap | None:
        if not self._is_pooled:
            return gaps.in_order(old.sketch, new.sketch)
        adds_up = old.role in GRADIENT_ROLES or old.role == "loss"
        # A single number may be a mean or a sum over its samples. The loss itself is known to add up.
        if not (old.sketch.shape or old.role == "loss"):
            return None
        return gaps.pooled(old.sketch, new.sketch, self._ranks if adds_up else None)

    def _first_data(self) -> Iterator[tuple[Place, Place]]:
        """Yields the inputs that come before any module has run, and so owe nothing to the weights."""
        for old, new in self.places:
            if old.role != "data":
                return
            yield old, new

    def compare_data(self) -> Parting | None:
        for old, new in self._first_data():
            found, allowed = self._gap(old, new), Noise(max(old.roundoff, new.roundoff)).allowed()
            has_other_shape = not self._is_pooled and old.sketch.elements != new.sketch.elements
            if has_other_shape or (found and noise.excess(found, allowed) > 1):
                return sentences.at_place(self.step, old, new, found, allowed)
        return None

    def _blamed(self, index: int, found: Gap, allowed: float | None) -> Parting:
        """A module's output is its last child's too, and the child's hook runs first. The outermost caller made it."""
        while index + 1 < len(self.places) and _is_inside(self.places[index][0], self.places[index + 1][0]):
            outer = self._gap(*self.places[index + 1])
            if outer is None or not math.isclose(outer.distance, found.distance, rel_tol=1e-3):
                break
            index += 1
        parting = sentences.at_place(self.step, *self.places[index], found, allowed)
        if self._is_cut:
            return replace(parting, message=f"{parting.message} It may stem from a call that was not traced.")
        return parting

    def compare_values(self, result: RunComparison) -> Parting | None:
        """Returns the first place whose gap is not explained by those before it, unless nothing comes of that gap."""
        drift = weight_gaps(self._weights, lambda weight: weight.value)
        self.noise.accept(max(drift.values(), default=Gap(0.0)), is_forward=True)
        suspect: tuple[int, Gap, float] | None = None
        effect = 0.0
        for index, (old, new) in enumerate(self.places):
            if (found := self._gap(old, new)) is None:
                continue
            self.noise.roundoff = max(self.noise.roundoff, old.roundoff, new.roundoff)
            allowed = self.noise.allowed(old.follows_branch or new.follows_branch, old.sketch.elements)
            is_forward = old.role not in GRADIENT_ROLES
            part = "forward" if is_forward else "backward"
            result.points.append(Point(self.step, part, sentences.tensor_name(old), found.distance, allowed))
            is_explained = noise.excess(found, allowed) <= 1
            if is_explained:
                self.noise.accept(found, is_forward)
            suspect = suspect or (None if is_explained else (index, found, allowed))
            if old.role == "loss":
                effect = max(effect, found.distance if is_explained else math.inf)
        of_gradients, largest = self._compare_gradients(result)
        if suspect is None:
            return of_gradients
        if of_gradients or max(effect, largest) > _NO_EFFECT * suspect[1].distance:
            return self._blamed(*suspect)
        name = sentences.tensor_name(self.places[suspect[0]][0])
        result.note(f"{name} differs, as padding may, but that changes neither the loss nor any weight's gradient")
        return None

    def _gradient_gaps(self, factor: float = 1.0) -> dict[WeightPair, Gap]:
        return weight_gaps(self._weights, lambda weight: weight.gradient, factor)

    def _gradient_excess(self, pair: WeightPair, found: Gap) -> tuple[float, float]:
        """Returns how many times too large a gap is, and the gap that is allowed."""
        allowed = self.noise.allowed(self._has_hidden_code or self._has_kinks, self._smallest_activation)
        return noise.excess(found, allowed), allowed

    @property
    def _has_kinks(self) -> bool:
        return not self.places

    @property
    def _smallest_activation(self) -> int:
        return 1 << 16

    def _compare_gradients(self, result: RunComparison) -> tuple[Parting | None, float]:
        """Also returns the largest gap of a weight's gradient, which is infinite if none could be compared."""
        if missing := self._missing_gradient():
            return missing, math.inf
        found = self._gradient_gaps()
        judged = {pair: self._gradient_excess(pair, gap) for pair, gap in found.items()}
        result.points += [Point(self.step, "weight gradient", p.name, found[p].distance, judged[p][1]) for p in found]
        largest = max((gap.distance for gap in found.values()), default=math.inf)
        if all(excess <= 1 for excess, _ in judged.values()):
            return None, largest
        # Clipping spreads an error in one gradient over all of them, as a common factor.
        ratios = [gap.ratio for gap in found.values() if 0 < gap.ratio < math.inf]
        factor = statistics.median(ratios) if len(ratios) > 2 else 1.0
        rest = {pair: self._gradient_excess(pair, gap) for pair, gap in self._gradient_gaps(factor).items()}
        worst = max(rest, key=lambda pair: rest[pair][0])
        if rest[worst][0] <= 1:
            message = (
                f"Every gradient is {factor:.4g} times as large in NEW when the optimizer steps. Look at clipping, loss"
                " scaling, and how micro-batches or ranks are averaged."
            )
            return Parting(PartingKind.OPTIMIZER, self.step, message), largest
        return self._at_gradient(worst, sentences.how(found[worst], judged[worst][1])), largest

    def _at_gradient(self, pair: WeightPair, how: str) -> Parting:
        module = pair.name.rpartition(".")[0] or None
        message = f"The gradient of {pair.name} {how}."
        if not self.places:
            message += " The step's modules were not compared, so the cause may lie in its data or its forward pass."
        return Parting(PartingKind.BACKWARD, self.step, message, module if self.places else None)

    def _missing_gradient(self) -> Parting | None:
        """A weight that goes unused has no gradient in one process, and one of zeros under DDP or a compiler."""
        for pair in reversed(self._weights):
            present = [weight for weight in pair if weight.has_gradient]
            if len(present) == 1 and present[0].gradient and present[0].gradient.norm != 0:
                return self._at_gradient(pair, f"is missing in {'NEW' if pair.old.has_gradient else 'OLD'}")
        return None

    def compare_sizes(self) -> Parting | None:
        """Returns the first place at which the ratio of the two runs' sizes jumps."""
        largest = 1.0
        for index, (old, new) in enumerate(self.places):
            is_telling = old.sketch.elements >= noise.FEWEST_ELEMENTS and not gaps.is_integer(old.sketch)
            if is_telling and (found := self._gap(old, new)):
                if noise.size_factor(found) > noise.SIZE_FACTOR * largest:
                    return replace(self._blamed(index, found, None), is_like_chance=False)
                largest = max(largest, noise.size_factor(found))
        large = {pair: gap for pair, gap in self._gradient_gaps().items() if pair.elements >= noise.FEWEST_ELEMENTS}
        worst = max(large, key=lambda pair: large[pair].size_change, default=None)
        if self.places and worst and noise.size_factor(large[worst]) > noise.SIZE_FACTOR**2 * largest:
            return self._at_gradient(worst, sentences.how(large[worst]))
        return None
