"""Compares a step by the sizes of its tensors, for runs that have other seeds, samples or dropout masks."""

from __future__ import annotations

from dataclasses import replace

from gradlint.report.parting import gaps, noise, sentences
from gradlint.report.parting.outcome import Parting
from gradlint.report.parting.step_pair import StepPair


def other_sizes(step: StepPair) -> Parting | None:
    """Returns the first place at which the ratio of the two runs' sizes jumps."""
    largest = 1.0
    for index, (old, new) in enumerate(step.places):
        is_telling = old.sketch.elements >= noise.FEWEST_ELEMENTS and not gaps.is_integer(old.sketch)
        if is_telling and (found := step.gap(old, new)):
            if noise.size_factor(found) > noise.SIZE_FACTOR * largest:
                return replace(step.parting_at_place(index, found, None), is_like_chance=False)
            largest = max(largest, noise.size_factor(found))
    large = {pair: gap for pair, gap in step.gradient_gaps().items() if pair.elements >= noise.FEWEST_ELEMENTS}
    worst = max(large, key=lambda pair: large[pair].size_change, default=None)
    # A weight's gradient is a product of an activation and its gradient.
    if step.places and worst and noise.size_factor(large[worst]) > (noise.SIZE_FACTOR * largest) ** 2:
        return step.parting_at_gradient(worst, sentences.how(large[worst]))
    return None
