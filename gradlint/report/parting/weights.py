"""Compares the weights of two runs: as they begin, and by how far they have moved since."""

from __future__ import annotations

import math
from typing import NamedTuple

from gradlint.report import wording
from gradlint.report.parting import gaps, noise, pairing, sentences
from gradlint.report.parting.outcome import Parting, PartingKind
from gradlint.report.parting.pairing import WeightPair
from gradlint.report.parting.step_pair import StepPair
from gradlint.report.trace.records import Trace

# Two draws from one initializer have sizes this close, and for n elements within the second number over √n more.
_LIKE_INITIALIZATION, _CHANCE = 0.2, 4.0


def unaligned_resume(step: StepPair) -> str | None:
    """Says what to do if one run begins with an optimizer that has come further, and with other weights."""
    counts = [pairing.earlier_steps(own) for own in (step.old, step.new)]
    # SGD counts no steps, and has its momentum only once it has taken one.
    has_state = [any(weight.has_state for weight in own.weights) for own in (step.old, step.new)]
    progress = counts if any(counts) or step.old.optimizer != step.new.optimizer else has_state
    if progress[0] == progress[1] or pairing.largest_gap(step.old, step.new) <= 1:
        return None
    resumed, other = ("OLD", "NEW") if progress[0] > progress[1] else ("NEW", "OLD")
    when, at = "", "for the step after the checkpoint"
    if any(counts):
        when, at = f" after step {max(counts):,}", str(max(counts) - min(counts) + 1)
    return (
        f"{resumed} was resumed{when}, and its weights are those of no traced step of {other}. To compare from there,"
        f" run {other} with --at {at}"
    )


def other_models(step: StepPair, old: Trace, new: Trace) -> Parting | None:
    """Returns a parting if two single processes train no weight in common. Sharding may rename and reshape weights."""
    names = [[weight.name for weight in own.weights if weight.group is not None] for own in (step.old, step.new)]
    if step.trained or not all(names) or max(old.world_size, new.world_size) > 1:
        return None
    ours, theirs = (wording.listed(each, 2) for each in names)
    message = f"They train no weight in common. OLD trains {ours}, and NEW trains {theirs}."
    return Parting(PartingKind.INITIAL_WEIGHTS, step.number, message)


def other_ties(step: StepPair) -> Parting | None:
    for side, (tied, untied) in enumerate((("OLD", "NEW"), ("NEW", "OLD"))):
        partners: dict[str, str] = {}
        for pair in step.trained:
            name, partner = pair[side].name, pair[1 - side].name
            if partners.setdefault(name, partner) != partner:
                message = f"{partners[name]} and {partner} are one tensor in {tied}, and two in {untied}."
                return Parting(PartingKind.INITIAL_WEIGHTS, step.number, message)
    return None


def other_initial_weights(step: StepPair, old: Trace, new: Trace) -> Parting | None:
    found = {}
    for pair in step.weights:
        shapes = pair.old.value.shape, pair.new.value.shape
        if pair.is_trained and shapes[0] != shapes[1] and old.world_size == new.world_size == 1:
            message = f"{pair.name} has the shape {shapes[0]} in OLD and {shapes[1]} in NEW."
            return Parting(PartingKind.INITIAL_WEIGHTS, step.number, message, pair.module or None)
        if pair.is_comparable:
            gap = gaps.gap(gaps.whole(pair.old.value), gaps.whole(pair.new.value))
            if gap.distance > (allowed := noise.Noise(pair.roundoff).allowed()):
                found[pair] = gap, allowed
    if not found:
        return None
    resized = [
        pair for pair in found if found[pair][0].size_change > _LIKE_INITIALIZATION + _CHANCE / math.sqrt(pair.elements)
    ]
    first = (resized or list(found))[0]
    message = f"{first.name} {sentences.how(*found[first])}."
    if len(found) > 1:
        message += f" In all, {len(found):,} of {len(step.weights):,} weights and buffers differ."
    if old.seed != new.seed:
        message += " The runs have other seeds: give both the same `torch.manual_seed`."
    return Parting(PartingKind.INITIAL_WEIGHTS, step.number, message, first.module or None, is_like_chance=not resized)


def overall_gap(step: StepPair) -> float | None:
    """Returns the distance between all trained weights, over their norm."""
    pairs = [pair for pair in step.trained if pair.is_comparable]
    old, new = (gaps.joined(gaps.whole(pair[side].value) for pair in pairs) for side in (0, 1))
    return gaps.gap(old, new).distance if pairs else None


class Paths(NamedTuple):
    """The changes of all weights, from the first step that was compared to the present one."""

    gap: gaps.Gap
    # The two changes differ by more than the rounding of the weights.
    differ: bool


def paths(step: StepPair, first: dict[str, WeightPair]) -> Paths:
    pairs = [(first[pair.name], pair) for pair in step.trained if pair.name in first and pair.is_comparable]
    old, new = (gaps.joined(gaps.change(then[side].value, now[side].value) for then, now in pairs) for side in (0, 1))
    found, rounding = gaps.gap(old, new), math.hypot(*(pair.rounding for _, pair in pairs))
    return Paths(found, math.isinf(found.distance) or gaps.difference(old, new).norm > rounding)


def parted_between(last_step: int, step: int, found: Paths, were_identical: bool) -> Parting | None:
    """Rounding alone takes two runs along other paths in time, but along paths of about the same length."""
    if not found.differ:
        return None
    if math.isinf(found.gap.distance):
        said = f"By step {step:,}, the weights are no longer finite in {'NEW' if found.gap.ratio else 'OLD'}."
    elif noise.size_factor(found.gap) > noise.SIZE_FACTOR:
        further, other = ("NEW", "OLD") if found.gap.ratio > 1 else ("OLD", "NEW")
        factor = noise.size_factor(found.gap)
        how = f"only in {further}" if math.isinf(factor) else f"{factor:.3g} times as far in {further} as in {other}"
        said = f"By step {step:,}, the weights have moved {how}."
    elif were_identical:
        said = f"The runs were identical on step {last_step:,}, and by step {step:,} their weights differ."
    else:
        return None
    middle = (last_step + step + 1) // 2
    if step > last_step + 1:
        said += f" To narrow it down, run both again with --at for steps after {last_step:,}, such as --at {middle}."
    return Parting(PartingKind.BETWEEN_STEPS, step, said)
