"""Compares the forward and backward passes of one step, place by place, and then the gradients of its weights."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from gradlint.report.parting import gaps, noise, sentences
from gradlint.report.parting.gaps import Gap
from gradlint.report.parting.noise import Noise
from gradlint.report.parting.outcome import Parting, PartingKind, Point, RunComparison
from gradlint.report.parting.pairing import WeightPair, place_pairs, weight_gaps
from gradlint.report.trace.records import GRADIENT_ROLES, Place, Step, Trace

# A difference has no effect if the loss and the weights' gradients are explained, and closer than this share of it.
_NO_EFFECT, _LIKE_PADDING = 0.01, 0.25
# Where an op with a kink was not seen, its input is taken to have this many elements.
_UNSEEN_ELEMENTS = 4096


def _rounding_of_data(old: Place, new: Place) -> float:
    return Noise(max(noise.roundoff(old.sketch.dtype), noise.roundoff(new.sketch.dtype))).allowed()


def _condition_of_loss(step: Step) -> float:
    """Returns how many times a loss and its gradient may magnify a gap in the model's output.

    A softmax turns an absolute error in its logits into a relative one. A squared error is only what is left of the
    output once the target is taken away.
    """
    judged = {place.module for place in step.places if place.role == "grad_output" and place.sketch.shape}
    outputs = [p.sketch for p in step.places if p.role == "output" and p.sketch.shape and p.module in judged]
    losses = [place.sketch.size for place in step.places if place.role == "loss"]
    if not (outputs and losses and min(losses) > 0):
        return 1.0
    return max(outputs[-1].size / math.sqrt(min(1, *losses)), 1.0)


def _is_inside(place: Place, other: Place) -> bool:
    return place.role == other.role == "grad_output" and place.caller == other.module


class Passes:
    def __init__(self, traces: tuple[Trace, Trace], old: Step, new: Step, weights: list[WeightPair]) -> None:
        self.step, self._weights = old.number, [pair for pair in weights if pair.is_trained]
        self._ranks = len(traces[0].ranks), len(traces[1].ranks)
        self._is_cut = old.is_cut or new.is_cut
        self.places = place_pairs(old, new)
        self._is_split_alike = (traces[0].ranks, old.passes) == (traces[1].ranks, new.passes)
        # Batches that were split in other ways can be compared only if all of both are there.
        if not self._is_split_alike and (self._is_cut or any(len(t.ranks) < t.world_size for t in traces)):
            self.places = []
        # An op such as top-k has been given values that differ, so it may have made other choices.
        self._may_choose_otherwise = False
        # The indices that it returned show that it did.
        self._has_chosen_otherwise = False
        self._is_pooled = not self._is_split_alike or self._is_reordered()
        self.noise = Noise(max(old.roundoff, new.roundoff, *(pair.roundoff for pair in self._weights)))
        # The same formulas have the same kinks, so it is enough that one run is known to have none.
        self._has_jumps, self._has_kinks = old.has_jumps and new.has_jumps, old.has_kinks and new.has_kinks
        # This is the largest gap between two weights as the step begins.
        self.drift = max((gap.distance for gap in weight_gaps(self._weights, lambda w: w.value).values()), default=0.0)
        self._seen = {place.module for place, _ in self.places}
        # This counts the layers whose tensors are not compared, as in compiled code, under the module around them.
        layers = {pair.module or pair.name for pair in weights}
        self._unseen = Counter(map(self._nearest_seen, layers - self._seen))
        self._condition, self._is_at_loss = _condition_of_loss(old), True

    def _nearest_seen(self, module: str) -> str:
        """Returns the innermost module around this one whose tensors are compared, or "" if there is none."""
        while module and module not in self._seen:
            module = module.rpartition(".")[0]
        return module

    def _is_reordered(self) -> bool:
        """Returns whether the step has the same samples in both runs, in another order."""
        data = [(old, new) for old, new in self.places if old.role == "data"]
        for old, new in data[:1]:
            ordered, pooled = gaps.in_order(old.sketch, new.sketch), gaps.pooled(old.sketch, new.sketch, None)
            allowed = _rounding_of_data(old, new)
            return bool(ordered and pooled and pooled.distance <= allowed < ordered.distance / 10)
        return False

    def _gap(self, old: Place, new: Place) -> Gap | None:
        if self._is_pooled:
            return self._pooled_gap(old, new)
        ordered = gaps.in_order(old.sketch, new.sketch)
        # A mixture of experts sorts its tokens by expert, so one other choice moves many rows.
        if ordered and self._may_choose_otherwise and (pooled := self._pooled_gap(old, new)):
            return pooled if pooled.distance < ordered.distance / 3 else ordered
        return ordered

    def _pooled_gap(self, old: Place, new: Place) -> Gap | None:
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
            found, allowed = self._gap(old, new), _rounding_of_data(old, new)
            has_other_shape = not self._is_pooled and old.sketch.elements != new.sketch.elements
            if has_other_shape or (found and found.distance > allowed):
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

    def _unseen_before(self, place: Place) -> int:
        return self._unseen[place.module if place.role in ("output", "grad_input") else place.caller or ""]

    def _growth(self, unseen: int) -> float:
        """Returns how much layers that are not compared may grow a gap. With kinks, as in a ResNet, they compound."""
        return max(math.sqrt(1 + unseen), unseen / 2 if self._has_kinks else 1)

    def _may_jump(self, old: Place, new: Place) -> bool:
        if self._unseen_before(old) > 1:
            return self._has_kinks if old.role in GRADIENT_ROLES else self._has_jumps
        return old.may_jump and new.may_jump

    def _judged(self, old: Place, new: Place, found: Gap) -> tuple[float, float]:
        """Returns how many times too large a gap is, and the gap that is allowed."""
        if gaps.is_integer(old.sketch):
            return found.distance / noise.SMALLEST_GAP, noise.SMALLEST_GAP
        unseen, elements = self._unseen_before(old), old.sketch.elements
        growth = self._growth(unseen)
        if self._is_at_loss and (old.role in GRADIENT_ROLES or not old.sketch.shape):
            growth *= self._condition
        may_jump = self._may_jump(old, new) or self._has_chosen_otherwise
        allowed = self.noise.allowed(growth, may_jump, _UNSEEN_ELEMENTS if unseen > 1 else elements)
        return self.noise.excess(found, allowed, elements), allowed

    def compare_values(self, result: RunComparison, is_first_step: bool) -> Parting | None:
        """Returns the first place whose gap is not explained by those before it, unless nothing comes of that gap."""
        self.noise.accept(Gap(self.drift * (1 if is_first_step else noise.DRIFT_GROWTH)), is_forward=True)
        if max(self._unseen.values(), default=0) > 1:  # Layers that were not compared may have rounded differently.
            self.noise.accept(Gap(self.noise.roundoff), is_forward=True)
        suspect: tuple[int, Gap, float] | None = None
        effect = 0.0
        for index, (old, new) in enumerate(self.places):
            is_forward = old.role not in GRADIENT_ROLES
            if is_forward and self.noise.largest_forward and self._may_jump(old, new):
                self._may_choose_otherwise = True
            if self._may_choose_otherwise and gaps.is_integer(old.sketch):
                self._has_chosen_otherwise |= old.sketch.pooled != new.sketch.pooled
                continue
            if (found := self._gap(old, new)) is None:
                continue
            excess, allowed = self._judged(old, new, found)
            if old.sketch.shape:
                self._is_at_loss = is_forward
            part = "forward" if is_forward else "backward"
            result.points.append(Point(self.step, part, sentences.tensor_name(old), found.distance, allowed))
            is_explained = excess <= 1
            if is_explained:
                self.noise.accept(found, is_forward)
            suspect = suspect or (None if is_explained else (index, found, allowed))
            if old.role == "loss":
                effect = max(effect, found.distance if is_explained else math.inf)
        of_gradients, largest = self._compare_gradients(result)
        if suspect is None:
            return of_gradients
        if of_gradients or max(effect, largest) > self._harmless_effect(*suspect):
            return self._blamed(*suspect)
        name = sentences.tensor_name(self.places[suspect[0]][0])
        result.note(f"{name} differs, as padding may, but that changes neither the loss nor any weight's gradient")
        return None

    def _harmless_effect(self, index: int, found: Gap, allowed: float) -> float:
        """Returns the largest gap in the loss and the weights' gradients at which this difference counts as harmless.

        Kernels leave other values at padded positions. That is in a forward pass, and is no change of scale.
        """
        is_like_padding = self.places[index][0].role not in GRADIENT_ROLES and found.size_change < found.distance / 2
        share = _LIKE_PADDING if is_like_padding else _NO_EFFECT
        return min(share * found.distance, max(allowed, 2 * math.sqrt(self.noise.roundoff)))

    def _gradient_gaps(self, factor: float = 1.0) -> dict[WeightPair, Gap]:
        return weight_gaps(self._weights, lambda weight: weight.gradient, factor)

    def _gradient_excess(self, pair: WeightPair, found: Gap) -> tuple[float, float]:
        """Returns how many times too large a gap is, and the gap that is allowed."""
        unseen = 0 if pair.module in self._seen else self._unseen[self._nearest_seen(pair.module)]
        allowed = self.noise.allowed(self._growth(unseen), unseen > 1 and self._has_kinks, _UNSEEN_ELEMENTS)
        return self.noise.excess(found, allowed, pair.elements), allowed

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
        message = f"The gradient of {pair.name} {how}."
        if pair.module not in self._seen:
            message += " That module's own tensors were not compared, as in compiled code, so the cause may lie elsewhere."
        return Parting(PartingKind.BACKWARD, self.step, message, self._nearest_seen(pair.module) or None)

    def _missing_gradient(self) -> Parting | None:
        """A weight that goes unused has no gradient in one process, and one of zeros under DDP or a compiler."""
        for pair in reversed(self._weights):
            present = [weight for weight in (pair.old, pair.new) if weight.has_gradient]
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
