"""Narrows a NaN or an Inf down to a part of the graph, from what was measured on a step that was not checked."""

from __future__ import annotations

import math
from collections.abc import Collection, Container, Hashable
from itertools import takewhile
from typing import NamedTuple

from gradlint.audit.nan.advice import DATA_ADVICE, FLOAT16_ADVICE
from gradlint.audit.nan.batch import bad_samples
from gradlint.audit.nan.outline import Outline, Place
from gradlint.audit.nan.saved_values import Saved, SavedValues
from gradlint.call.source_location import Location
from gradlint.op_rules.domains import DOMAIN_OF_NODE, SATURATING
from gradlint.report.wording import listed
from gradlint.results import Cause

WHOLE_STEP = Place("training step")
_MOST_SUSPECTS = 3


class Blame(NamedTuple):
    """Where a NaN or Inf came from. `text` follows the words "on step N"."""

    cause: Cause
    text: str
    advice: str = ""
    place: Place = WHOLE_STEP


def _edge_of_domain(graph: SavedValues, among: Container[int], usual: Container[Hashable]) -> list[int]:
    """Returns the ops that were given a value at the edge of their domain or past it, in the forward's order."""
    at_edge = (index for index, margin in graph.margins.items() if margin <= 0 and index in among)
    return sorted(index for index in at_edge if graph.outline.key(index) not in usual)


def _left_domain(outline: Outline, index: int) -> Blame:
    domain = DOMAIN_OF_NODE[outline.names[index]]
    cause = Cause.OUT_OF_RANGE if domain.overflows else Cause.NON_FINITE_MATHS
    return Blame(cause, f"it was given {domain.edge}", domain.advice, outline.place(index))


def _common_module(places: Collection[Place]) -> str | None:
    """Returns the path of the innermost module that holds all of these calls."""
    levels = zip(*((place.location.module or "").split(".") for place in places), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)) or None


def _somewhere_in(outline: Outline, region: Collection[int], which_pass: str, measured: Container[int]) -> Blame:
    """Describes the calls among which the value was made. The ops in `measured` are known to be inside their domain."""
    ops = [index for index in sorted(region) if not outline.is_leaf(index)]
    # A node that has no place, among others that have, is autograd's own, such as a cast of a weight.
    placed = [index for index in ops if index in outline.places or outline.names[index] in DOMAIN_OF_NODE]
    places = list(dict.fromkeys(map(outline.place, placed if len(placed) > len(ops) / 2 else ops)))
    if not places:
        return Blame(Cause.NON_FINITE_VALUE, f"the {which_pass} pass made a NaN or Inf that could not be traced")
    suspects = {
        outline.place(index): domain
        for index in ops
        if index not in measured and (domain := DOMAIN_OF_NODE.get(outline.names[index])) and not domain.is_mostly_safe
    }
    if len(places) == 1:
        text, place = f"it made the first NaN or Inf, in the {which_pass} pass", places[0]
    else:
        start = places[0] if outline.is_whole else "the start"
        text = f"the {which_pass} pass made the first NaN or Inf between {start} and {places[-1]}"
        module = _common_module(places)
        place = WHOLE_STEP._replace(location=Location(module))
    advice = ""
    if len(suspects) == 1:
        [(suspect, domain)] = suspects.items()
        text += f"; {'it' if suspect == place else suspect} does so if it is given {domain.edge}"
        advice = f"if that is the cause, {domain.advice}"
    elif suspects:
        text += f"; of the ops there, {listed(list(map(str, suspects)), _MOST_SUSPECTS)} can do so from finite values"
    if any(each.dtype == "float16" for each in places):
        text += "; float16 overflows past 65,504"
        advice = "; ".join(filter(None, (advice, f"if values overflow, {FLOAT16_ADVICE}")))
    return Blame(Cause.NON_FINITE_VALUE, text, advice, place)


def _given_data(graph: SavedValues, saved: Saved) -> Blame:
    by_sample, place = graph.by_sample[saved], graph.outline.place(saved.holder)
    if saved.name == "target":
        return Blame(Cause.NON_FINITE_INPUT, f"its target had {bad_samples(by_sample)}", DATA_ADVICE, place)
    text = f"it was given a tensor that needs no gradient, with {bad_samples(by_sample)}"
    return Blame(Cause.NON_FINITE_INPUT, text, "check the data, or the code that computes that tensor", place)


def _inside_domain(graph: SavedValues) -> set[int]:
    return {index for index, margin in graph.margins.items() if margin > 0}


def bad_weights(graph: SavedValues) -> list[int]:
    """Returns the ids of the weights that were not finite in the forward pass."""
    return [graph.outline.weights[index] for index in graph.results.not_finite() if index in graph.outline.weights]


def trace_loss(graph: SavedValues, usual: Container[Hashable]) -> Blame:
    """A NaN spreads to all that is computed from it. So it came after the last finite result, by the first bad one."""
    outline = graph.outline
    results = [(index, peak) for index, peak in graph.results.items() if outline.key(index) not in usual]
    with_nan = {index for index, value in (*results, *graph.margins.items()) if math.isnan(value)}
    saturating = {index for index, name in enumerate(outline.names) if name in SATURATING}
    finite = outline.behind((index for index, peak in results if math.isfinite(peak)), saturating) - with_nan
    # An Inf that a finite result was computed from is a mask's.
    with_inf = {index for index, peak in results if math.isinf(peak)} - finite
    region = outline.behind([min(with_nan or with_inf or outline.roots)], finite) - finite
    for saved, norm in graph.data.items():
        is_data = math.isnan(norm) or (math.isinf(norm) and saved.name == "target")
        if is_data and saved.holder in region and outline.key(saved.holder) not in usual:
            return _given_data(graph, saved)
    for index in _edge_of_domain(graph, region, usual):
        if not DOMAIN_OF_NODE[outline.names[index]].spares_result:
            return _left_domain(outline, index)
    if overflowed := with_inf & region:
        region &= outline.behind([min(overflowed)])
    blame = _somewhere_in(outline, region, "forward", _inside_domain(graph))
    # A difference saves nothing, so what it was given cannot be measured.
    if differences := [index for index in region & outline.given_constants if outline.names[index] == "SubBackward0"]:
        unseen = f"or it came in a target, or other data, that was given to {outline.place(min(differences))}"
        return blame._replace(text=f"{blame.text}; {unseen}")
    if graph.is_partial:
        return blame._replace(text=f"{blame.text}; or it came in a weight or in data that was not measured")
    return blame


def trace_gradient(graph: SavedValues, norms: dict[int, float], usual: Container[Hashable]) -> Blame | None:
    """Takes the norms of some weights' gradients, by the weights' ids.

    A NaN spreads to the gradients of all that came before it in the forward pass. So it was made after the last weight
    whose gradient is not finite, and before those whose gradients are. Returns None if the graph shows no such weight.
    """
    outline = graph.outline
    measured = {index: norms[weight] for index, weight in outline.weights.items() if weight in norms}
    bad = {index for index, norm in measured.items() if not math.isfinite(norm)}
    # A weight that is used twice, as a tied embedding is, may have got its NaN from the earlier use alone.
    first_users = {given: index for index in reversed(range(len(outline.names))) for given in outline.inputs[index]}
    last_user = max((first_users[index] for index in bad), default=None)
    everything = range(len(outline.names))
    if at_edge := _edge_of_domain(graph, everything if last_user is None else outline.ahead(bad), usual):
        return _left_domain(outline, at_edge[-1])
    if last_user is None:
        return None
    sound = measured.keys() - bad
    suspects = outline.ahead([last_user])
    region = (suspects - outline.ahead(sound)) | {last_user}
    # An op may give its weight a finite gradient, and its input one that is not.
    bordering = (index for index in suspects if not region.isdisjoint(outline.inputs[index]))
    region |= {index for index in bordering if not sound.isdisjoint(outline.inputs[index])}
    return _somewhere_in(outline, region, "backward", _inside_domain(graph))
