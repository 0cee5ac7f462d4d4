"""Compares a step by its values: each tensor of the forward and backward pass, and then the weights' gradients."""

from __future__ import annotations

import math
import statistics
from typing import NamedTuple

from gradlint.report.parting import gaps, noise, sentences
from gradlint.report.parting.gaps import Gap
from gradlint.report.parting.noise import Noise
from gradlint.report.parting.outcome import Parting, PartingKind, Point
from gradlint.report.parting.pairing import WeightPair
from gradlint.report.parting.step_pair import StepPair
from gradlint.report.trace.records import Place

# A difference is harmless if the loss and the weights' gradients are explained, and closer than this share of it.
_NO_EFFECT, _LIKE_PADDING = 0.01, 0.25
# Where an op with a kink was not seen, its input is taken to have this many elements.
_UNSEEN_ELEMENTS = 4096


class _Verdict(NamedTuple):
    found: Gap
    allowed: float
    allowed_change: float = math.inf

    @property
    def excess(self) -> float:
        """How many times too large the gap is, by distance or by change of size. Up to 1, it is explained."""
        return max(self.found.distance / self.allowed, self.found.size_change / self.allowed_change)

    @property
    def shown(self) -> tuple[Gap, float]:
        """The gap to report and what explains it. Those are of the size, if the size alone is unexplained."""
        if self.found.distance <= self.allowed and self.excess > 1:
            return Gap(self.found.size_change, self.found.ratio), self.allowed_change
        return self.found, self.allowed


class ValueComparison:
    """Making one runs the comparison. It leaves `points`, and any `parting` or `harmless` difference."""

    def __init__(self, step: StepPair, is_first: bool) -> None:
        self._step = step
        self.points: list[Point] = []
        self.parting: Parting | None = None
        self.harmless: str | None = None
        # The same formulas have the same kinks, so it is enough that one run is known to have none.
        self._has_jumps = step.old.has_jumps and step.new.has_jumps
        self._has_kinks = step.old.has_kinks and step.new.has_kinks
        self._noise = Noise(max(step.old.roundoff, step.new.roundoff, *(pair.roundoff for pair in step.trained)))
        self._noise.accept(Gap(step.drift * (1 if is_first else noise.DRIFT_GROWTH)), is_forward=True)
        if step.unseen_forward.most > 1:  # Layers that are not compared may have rounded differently.
            self._noise.accept(Gap(self._noise.roundoff), is_forward=True)
        self._loss_condition = step.conditions.old.of_loss()
        # No gradient of more than one number has come since the last output.
        self._is_at_loss = True
        # An op such as top-k was given values that differ, and its indices show that it made other choices.
        self._may_choose_otherwise = self._has_chosen_otherwise = False
        self._compare()

    def _growth(self, unseen: int) -> float:
        """Returns how much layers that are not compared may grow a gap. With kinks, as in a ResNet, they compound."""
        return max(math.sqrt(1 + unseen), unseen / 2 if self._has_kinks else 1)

    def _gap(self, old: Place, new: Place) -> Gap:
        found = self._step.gap(old, new)
        assert found
        # A mixture of experts sorts its tokens by expert, so one other choice moves many rows.
        pooled = self._step.pooled_gap(old, new) if self._may_choose_otherwise else None
        return pooled if pooled and pooled.distance < found.distance / 3 else found

    def _judge_place(self, old: Place, new: Place) -> _Verdict | None:
        """Returns None for indices that may soundly differ."""
        unseen = (self._step.unseen_backward if old.is_gradient else self._step.unseen_forward).within(old.maker)
        may_jump, elements = old.may_jump and new.may_jump, old.sketch.elements
        if unseen > 1:
            may_jump, elements = self._has_kinks if old.is_gradient else self._has_jumps, _UNSEEN_ELEMENTS
        self._may_choose_otherwise |= may_jump and not old.is_gradient and self._noise.largest_forward > 0
        found = self._gap(old, new)
        if gaps.is_integer(old.sketch):
            if not self._may_choose_otherwise:
                return _Verdict(found, noise.SMALLEST_GAP)
            self._has_chosen_otherwise |= found.distance > noise.SMALLEST_GAP
            return None
        growth = self._growth(unseen)
        if self._is_at_loss and (old.is_gradient or not old.sketch.shape):
            growth *= self._loss_condition
        if old.sketch.shape:
            self._is_at_loss = not old.is_gradient
        allowed = self._noise.allowed(growth, may_jump or self._has_chosen_otherwise, elements)
        # Where the runs have other numbers of rows, a size is only an estimate from a few sums.
        sized = old.sketch.elements if old.sketch.elements == new.sketch.elements else 0
        allowed_change = self._noise.allowed_change(allowed, growth, sized)
        condition = self._step.conditions.of_place(old, new)
        return _Verdict(found, condition * allowed, condition * allowed_change)

    def _plot(self, part: str, name: str, verdict: _Verdict) -> None:
        found, allowed = verdict.shown
        self.points.append(Point(self._step.number, part, name, found.distance, allowed))

    def _compare(self) -> None:
        step, suspects, effect = self._step, [], 0.0
        for index, (old, new) in enumerate(step.places):
            if (verdict := self._judge_place(old, new)) is None:
                continue
            part = "backward" if old.is_gradient else "forward"
            self._plot(part, sentences.tensor_name(old), verdict)
            if verdict.excess <= 1:
                self._noise.accept(verdict.found, not old.is_gradient)
            else:
                suspects.append((index, verdict))
            if old.role == "loss":
                effect = max(effect, verdict.found.distance if verdict.excess <= 1 else math.inf)
        gradients = self._judge_gradients()
        for pair, verdict in gradients.items():
            self._plot("weight gradient", pair.name, verdict)
        self.parting = self._missing_gradient() or self._other_gradients(gradients)
        if not suspects:
            return
        index, first = suspects[0]
        effect = max(effect, max((verdict.found.distance for verdict in gradients.values()), default=math.inf))
        if self.parting or effect > self._harmless_effect(step.places[index][0], first):
            self.parting = step.parting_at_place(index, *first.shown)
        else:
            self.harmless = sentences.tensor_name(step.places[index][0])

    def _harmless_effect(self, place: Place, verdict: _Verdict) -> float:
        """Returns the largest gap in the loss and the weights' gradients at which a difference counts as harmless.

        Kernels leave other values at padded positions. That is in a forward pass, and is no change of scale.
        """
        is_like_padding = not place.is_gradient and verdict.found.size_change < verdict.found.distance / 2
        share = _LIKE_PADDING if is_like_padding else _NO_EFFECT
        return min(share * verdict.found.distance, max(verdict.allowed, 2 * math.sqrt(self._noise.roundoff)))

    def _judge_gradient(self, pair: WeightPair, found: Gap) -> _Verdict:
        step, layers = self._step, self._step.unseen_backward
        unseen = 0 if pair.module in layers.seen else layers.within(pair.module)
        growth = self._growth(unseen)
        may_jump = self._has_kinks if unseen > 1 else pair.module in step.modules_with_jumps
        in_sum = self._noise.allowed_in_sum(step.conditions.old.terms_per_element(pair.old, pair.module))
        allowed = max(self._noise.allowed(growth, may_jump, _UNSEEN_ELEMENTS), in_sum)
        allowed_change = max(self._noise.allowed_change(allowed, growth, pair.elements), in_sum)
        condition = step.conditions.of_weight(pair, layers.nearest_seen(pair.module))
        return _Verdict(found, condition * allowed, condition * allowed_change)

    def _judge_gradients(self, factor: float = 1.0) -> dict[WeightPair, _Verdict]:
        return {pair: self._judge_gradient(pair, found) for pair, found in self._step.gradient_gaps(factor).items()}

    def _missing_gradient(self) -> Parting | None:
        """A weight that goes unused has no gradient in one process, and one of zeros under DDP or a compiler."""
        for pair in reversed(self._step.trained):
            present = [weight for weight in (pair.old, pair.new) if weight.has_gradient]
            if len(present) == 1 and present[0].gradient and present[0].gradient.norm != 0:
                how = f"is missing in {'NEW' if pair.old.has_gradient else 'OLD'}"
                return self._step.parting_at_gradient(pair, how)
        return None

    def _other_gradients(self, verdicts: dict[WeightPair, _Verdict]) -> Parting | None:
        if all(verdict.excess <= 1 for verdict in verdicts.values()):
            return None
        # Clipping spreads an error in one gradient over all of them, as a common factor.
        ratios = [verdict.found.ratio for verdict in verdicts.values() if 0 < verdict.found.ratio < math.inf]
        factor = statistics.median(ratios) if len(ratios) > 1 else 1.0
        rest = self._judge_gradients(factor)
        if wrong := [pair for pair in rest if rest[pair].excess > 1]:
            worst = max(wrong, key=lambda pair: min(rest[pair].excess, verdicts[pair].excess))
            return self._step.parting_at_gradient(worst, sentences.how(*verdicts[worst].shown))
        message = (
            f"Every gradient is {factor:.4g} times as large in NEW when the optimizer steps. Look at clipping, loss"
            " scaling, and how micro-batches or ranks are averaged."
        )
        return Parting(PartingKind.OPTIMIZER, self._step.number, message)
