"""Adds up the sketches of several backward passes, and the traces of several ranks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import reduce

from gradlint.report.trace.records import Sketch, Step, Trace, packed, unpacked

# Of a larger job, only the trace of rank 0 is kept.
MOST_RANKS = 64


def rounded(figures: Iterable[float]) -> tuple[float, ...]:
    """Drops the digits that float32 does not have, which would double the size of a trace."""
    return tuple(float(f"{figure:.7g}") for figure in figures)


def added(first: Sketch, second: Sketch) -> Sketch:
    """Returns the sketch of two parts of a tensor. Parts whose rows are unlike, as padding leaves them, do not pool."""
    elements = first.elements + second.elements
    if first.norm is None or second.norm is None:
        return Sketch(dtype=first.dtype, shape=first.shape, elements=elements)
    pooled = map(sum, zip(first.pooled, second.pooled, strict=False)) if first.shape[1:] == second.shape[1:] else ()
    return Sketch(
        dtype=first.dtype,
        shape=first.shape,
        elements=elements,
        norm=rounded([math.hypot(first.norm, second.norm)])[0],
        sums=rounded(map(sum, zip(first.sums, second.sums, strict=False))),
        pooled=rounded(pooled),
    )


def _merged_step(first: Step, second: Step) -> Step:
    """What only one rank has, as a stage of a pipeline does, is kept as it is."""
    places = {place.key: place for place in first.places}
    for place in second.places:
        earlier = places.get(place.key)
        places[place.key] = earlier.model_copy(update={"sketch": added(earlier.sketch, place.sketch)}) if earlier else place
    weights = {weight.name: weight for weight in first.weights}
    for weight in second.weights:
        own = weights.setdefault(weight.name, weight)
        if own is not weight:
            pairs = {name: (getattr(own, name), getattr(weight, name)) for name in ("value", "gradient", "stepped")}
            sums = {name: added(ours, theirs) if ours and theirs else None for name, (ours, theirs) in pairs.items()}
            weights[weight.name] = own.model_copy(update=sums)
    is_cut = first.is_cut or second.is_cut
    return first.model_copy(update={"places": (*places.values(),), "weights": (*weights.values(),), "is_cut": is_cut})


def _merged_trace(first: Trace, second: Trace) -> Trace:
    if first.world_size != second.world_size or set(first.ranks) & set(second.ranks):
        return first.model_copy(update={"note": "several models were trained, and only the first was traced"})
    theirs = {(step.number, step.turn): step for step in second.steps}
    steps = [_merged_step(step, theirs[key]) for step in first.steps if (key := (step.number, step.turn)) in theirs]
    update = {"ranks": (*first.ranks, *second.ranks), "steps": tuple(steps), "note": first.note or second.note}
    return first.model_copy(update=update)


def merged_traces(texts: Sequence[str | None]) -> str | None:
    """Takes packed traces, and returns that of the job which the first one belongs to."""
    present = [text for text in texts if text]
    if len(present) < 2:
        return present[0] if present else None
    traces = sorted(map(unpacked, present[:MOST_RANKS]), key=lambda trace: trace.ranks)
    return packed(reduce(_merged_trace, traces[:1] if traces[0].world_size > MOST_RANKS else traces))
