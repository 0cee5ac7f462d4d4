"""Finds what corresponds to what in two traces: the steps, and in a step the places and the weights."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gradlint.report.parting import gaps, noise
from gradlint.report.parting.gaps import Gap
from gradlint.report.trace.records import Place, Sketch, Step, Trace, Weight


@dataclass(frozen=True, eq=False)
class WeightPair:
    old: Weight
    new: Weight

    def __getitem__(self, side: int) -> Weight:
        return (self.old, self.new)[side]

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def name(self) -> str:
        """A weight whose model was not seen to be called has only its place in the optimizer for a name."""
        return self.new.name if self.old.name.startswith("parameter ") else self.old.name

    @property
    def is_trained(self) -> bool:
        return self.old.group is not None and self.new.group is not None

    @property
    def elements(self) -> int:
        return math.prod(self.old.value.shape)

    @property
    def dimensions(self) -> int:
        return len(self.old.value.shape)

    @property
    def roundoff(self) -> float:
        return max(noise.roundoff(self.old.value.dtype), noise.roundoff(self.new.value.dtype))

    @property
    def rounding(self) -> float:
        """How far apart the rounding of the weights, or of their sketches, may put two changes of this weight."""
        return max(4 * self.roundoff, noise.SKETCH_NOISE) * gaps.whole(self.old.value).norm

    @property
    def is_comparable(self) -> bool:
        """A shard can be compared only with a shard of the same size."""
        old, new = self.old.value, self.new.value
        is_whole = min(gaps.share(old), gaps.share(new)) >= 1
        return old.shape == new.shape and gaps.is_same_kind(old, new) and (is_whole or old.elements == new.elements)


def _shared_places(step: Step, other: Step) -> dict[object, Place]:
    """Returns the places that both steps have. Each takes over the random draws of any left out just before it."""
    keys, shared, draws = {place.key for place in other.places}, dict[object, Place](), None
    for place in step.places:
        draws = draws if place.draws is None else place.draws
        if place.key in keys:
            shared[place.key] = place if draws == place.draws else place.model_copy(update={"draws": draws})
            draws = None
    return shared


def place_pairs(old: Step, new: Step) -> list[tuple[Place, Place]]:
    theirs = _shared_places(new, old)
    return [(place, theirs[key]) for key, place in _shared_places(old, new).items()]


def _layout(step: Step) -> dict[tuple[int, int], Weight]:
    return {(weight.group, weight.position): weight for weight in step.weights if weight.group is not None}


def weight_pairs(old: Step, new: Step) -> list[WeightPair]:
    """Pairs weights by name. If no trained weight has a namesake, they are paired by their places in the optimizer."""
    by_name = {name: weight for weight in new.weights for name in (weight.name, *weight.aliases)}
    pairs = {
        (weight.name, by_name[name].name): WeightPair(weight, by_name[name])
        for weight in old.weights
        for name in (weight.name, *weight.aliases)
        if name in by_name
    }
    ours, theirs = _layout(old), _layout(new)
    if not any(pair.is_trained for pair in pairs.values()) and ours.keys() == theirs.keys():
        return [WeightPair(ours[place], theirs[place]) for place in ours] or list(pairs.values())
    return list(pairs.values())


def weight_gaps(
    pairs: Iterable[WeightPair], part: Callable[[Weight], Sketch | None], factor: float = 1.0
) -> dict[WeightPair, Gap]:
    """Measures the gap in one part of each weight, after dividing the new run's by `factor`.

    A bias before a norm has a gradient that is nothing but rounding, and one that starts at zero stays so. Each tensor
    is therefore held to the size of the largest in its module that has at least as many dimensions. A matrix is not
    held to its bias, whose gradient is far larger where the layer's input is small.
    """
    vectors = {}
    # For each module, this has the largest size among its tensors of each number of dimensions.
    sizes = defaultdict[str, dict[int, float]](dict)
    for pair in pairs:
        if (old := part(pair.old)) and (new := part(pair.new)) and pair.is_comparable:
            ours, theirs = gaps.whole(old), gaps.whole(new)
            vectors[pair] = ours, gaps.Vector([value / factor for value in theirs.sums], theirs.norm / factor)
            if math.isfinite(ours.norm):
                size, in_module = ours.norm / math.sqrt(pair.elements or 1), sizes[pair.module]
                in_module[pair.dimensions] = max(in_module.get(pair.dimensions, 0.0), size)
    found = {}
    for pair, both in vectors.items():
        largest = max((size for dims, size in sizes[pair.module].items() if dims >= pair.dimensions), default=0.0)
        found[pair] = gaps.gap(*both, least_norm=largest * math.sqrt(pair.elements))
    return found


def largest_gap(old: Step, new: Step) -> float:
    """Returns the largest gap between the trained weights of two steps, in units of what their dtypes explain."""
    pairs = [pair for pair in weight_pairs(old, new) if pair.is_trained]
    found = weight_gaps(pairs, lambda weight: weight.value)
    return max(
        (gap.distance / max(2 * pair.roundoff, noise.SMALLEST_GAP) for pair, gap in found.items()), default=math.inf
    )


def earlier_steps(step: Step) -> int:
    """Returns how many steps the optimizer has counted before this one, or 0 if it keeps no count."""
    return int(max((weight.state_steps or 0 for weight in step.weights), default=0))


def _offset_by_count(old: Trace, new: Trace) -> int:
    """Finds the step at which one run has counted as far as the other begins, for a resume that lost its weights."""
    for sign, whole, resumed in ((1, old, new), (-1, new, old)):
        count = earlier_steps(resumed.steps[0])
        for step in whole.steps:
            if count > earlier_steps(whole.steps[0]) and step.places and earlier_steps(step) == count:
                return sign * (step.number - 1)
    return 0


def step_offset(old: Trace, new: Trace) -> int:
    """Returns how many steps the old run had taken when the new one began, which is negative the other way round.

    A run that was resumed in a new process counts from 1 again. It begins with the weights of one of the other's steps.
    """
    starts = {0: largest_gap(old.steps[0], new.steps[0])}
    starts |= {
        step.number - 1: largest_gap(step, new.steps[0]) for step in old.steps if step.number > 1 and not step.turn
    }
    starts |= {
        1 - step.number: largest_gap(old.steps[0], step) for step in new.steps if step.number > 1 and not step.turn
    }
    closest = min(starts, key=starts.__getitem__)
    # Early steps lie close together, so a run is taken for a resumed one only if that fits clearly better.
    return closest if closest and starts[closest] <= min(1, starts[0] / 10) else _offset_by_count(old, new)


def step_pairs(old: Trace, new: Trace, offset: int) -> list[tuple[Step, Step]]:
    theirs = {(step.number + offset, step.turn): step for step in new.steps}
    return [(step, theirs[key]) for step in old.steps if (key := (step.number, step.turn)) in theirs]
