"""Compares one step of two optimizers: what they train, their settings and state, and the updates that they make."""

from __future__ import annotations

import math
from collections.abc import Iterable

from gradlint.report import wording
from gradlint.report.parting import gaps, noise, sentences
from gradlint.report.parting.gaps import Gap, Vector
from gradlint.report.parting.pairing import WeightPair
from gradlint.report.trace.records import Setting, Step, Weight

# A learning rate that is kept as a tensor has the precision of float32.
_SAME_SETTING = 1e-6
# Two sketches of one float32 tensor may differ by this share of its norm.
_SKETCH_NOISE = 2e-6
# From the same gradients and state, two updates may differ by this much. Muon, for one, works in bfloat16.
_SAME_UPDATE = 0.02
# An optimizer that normalizes turns a gradient that is only rounding into a full update, so once the gradients differ
# at all, a matrix's updates may differ by this much. A bias may be all rounding.
_NORMALIZED_NOISE = 0.6
# Noise points in any direction. A difference this closely along the update itself is a change of its scale.
_ALONG = 0.95


def _some(names: list[str]) -> str:
    return wording.listed(names, 3)


def _differ(old: Setting, new: Setting) -> bool:
    if isinstance(old, float) and isinstance(new, float):
        return not math.isclose(old, new, rel_tol=_SAME_SETTING)
    return old != new and old is not None and new is not None


def _settings(step: Step, weight: Weight) -> dict[str, Setting]:
    return step.groups[weight.group] if weight.group is not None and weight.group < len(step.groups) else {}


def other_settings(old: Step, new: Step, weights: list[WeightPair]) -> str | None:
    """Says how the optimizers differ before they step. An option that only one of them has is no difference."""
    for run, names in (
        ("OLD", [pair.name for pair in weights if pair.old.has_gradient and pair.new.group is None]),
        ("NEW", [pair.name for pair in weights if pair.new.has_gradient and pair.old.group is None]),
    ):
        if names and old.optimizer and new.optimizer:
            return f"Only in {run} does the optimizer train {_some(names)}."
    trained = [pair for pair in weights if pair.is_trained]
    changed: dict[str, list[str]] = {}
    for pair in trained:
        ours, theirs = _settings(old, pair.old), _settings(new, pair.new)
        for name in ours:
            if name in theirs and _differ(ours[name], theirs[name]):
                said = f"`{name}` is {sentences.setting(ours[name])} in OLD and {sentences.setting(theirs[name])} in NEW"
                changed.setdefault(said, []).append(pair.name)
    if changed:
        parts = [said if len(names) == len(trained) else f"{said}, for {_some(names)}" for said, names in changed.items()]
        return f"{old.optimizer}'s {'; '.join(parts[:3])}."
    return _other_state(old, new, trained)


def _other_state(old: Step, new: Step, trained: list[WeightPair]) -> str | None:
    if old.optimizer != new.optimizer:
        return None
    for pair in trained:
        steps = pair.old.state_steps or 0, pair.new.state_steps or 0
        # Some optimizers make their state before the first step, and count 0 steps in it.
        is_lost = pair.old.has_state != pair.new.has_state and (any(steps) or old.number > 1)
        # Under DDP an unused weight has a gradient of zeros, and so takes steps that it does not take alone.
        if not (pair.old.has_gradient and pair.new.has_gradient):
            continue
        if is_lost:
            kept, lost = ("OLD", "NEW") if pair.old.has_state else ("NEW", "OLD")
            earlier = f" from {wording.count(int(max(steps)), 'earlier step')}" if any(steps) else ""
            return (
                f"{old.optimizer} has state{earlier} in {kept}, and none in {lost}. If {lost} was resumed there, load"
                " the optimizer's `state_dict` as well as the model's."
            )
        if steps[0] != steps[1]:
            return f"{old.optimizer} counts {steps[0]:g} earlier steps of {pair.name} in OLD, and {steps[1]:g} in NEW."
    return None


def joined(vectors: Iterable[Vector]) -> Vector:
    """Returns several tensors as one. Each of their sums estimates a part of its norm."""
    sums = [value / math.sqrt(len(vector.sums)) for vector in vectors for value in vector.sums]
    return Vector([value * math.sqrt(len(sums)) for value in sums], math.hypot(*sums))


def _update(weight: Weight) -> Vector | None:
    if weight.stepped is None or weight.value.norm is None:
        return None
    if weight.stepped.norm is None:
        return Vector((), math.inf)
    return gaps.difference(gaps.whole(weight.value), gaps.whole(weight.stepped))


def rounding_of(pair: WeightPair) -> float:
    """Returns how far apart the rounding of the weights, or of their sketches, may put two updates."""
    return max(2 * pair.roundoff, _SKETCH_NOISE) * gaps.whole(pair.old.value).norm


def _update_gap(pair: WeightPair, noise_level: float, by_size: bool) -> tuple[Gap, float | None] | None:
    """Returns the gap between the updates of one weight and the gap that is allowed, if it is too large."""
    old, new = _update(pair.old), _update(pair.new)
    if not (old and new and pair.old.gradient and pair.new.gradient and pair.is_comparable):
        return None
    found = gaps.gap(old, new)
    if math.isinf(found.distance):
        return found, None
    if gaps.difference(old, new).norm <= 2 * rounding_of(pair):
        return None
    is_matrix = len(pair.old.value.shape) > 1 and pair.elements >= noise.FEWEST_ELEMENTS
    if by_size:
        return (found, None) if is_matrix and noise.size_factor(found) > noise.SIZE_FACTOR**2 * (1 + noise_level) else None
    level = max(noise_level, gaps.gap(gaps.whole(pair.old.gradient), gaps.whole(pair.new.gradient)).distance)
    explained = _SAME_UPDATE + noise.GROWTH * level
    if len(old.sums) >= 16 and found.size_change > max(_ALONG * found.distance, explained):
        return found, explained
    if level:
        explained = _NORMALIZED_NOISE + noise.GROWTH * math.sqrt(level) if is_matrix else math.inf
    return (found, explained) if found.distance > explained else None


def other_updates(old: Step, new: Step, weights: list[WeightPair], noise_level: float, by_size: bool) -> str | None:
    """Says how the updates differ. `noise_level` stands for the gaps of the earlier gradients, which the state holds."""
    wrong = {pair: found for pair in weights if (found := _update_gap(pair, noise_level, by_size))}
    if not wrong:
        return None
    worst = max(wrong, key=lambda pair: (wrong[pair][0].distance, pair.elements))
    names = old.optimizer if old.optimizer == new.optimizer else f"{old.optimizer} and {new.optimizer}"
    given = "With the same settings" if by_size else "With the same gradients and settings"
    others = f" In all, the updates of {len(wrong):,} weights differ." if len(wrong) > 1 else ""
    return f"{given} in {names}, the update of {worst.name} {sentences.how(*wrong[worst])}.{others}"
