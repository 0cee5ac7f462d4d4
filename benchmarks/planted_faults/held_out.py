"""Plants new faults, and counts how many of those that one set of cases catches are also caught by another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy

from benchmarks.planted_faults import faults, unseen
from benchmarks.planted_faults.faults import Fault
from benchmarks.planted_faults.survey import Survey
from benchmarks.planted_faults.trials import Trials, by_target
from gradlint.results import Case

SEEN, UNSEEN = "families that the choice saw", "families that it never saw"


def _is_caught(trials: Trials, fault: Fault, among: numpy.ndarray, cheapest_first: numpy.ndarray) -> bool:
    firing = cheapest_first[(trials.fires(fault) & among)[cheapest_first]]
    if any(trials.known_verdict(index, fault) for index in firing):
        return True
    return any(trials.catches(index, fault) for index in firing)


def _outcomes(
    trials: Trials, survey: Survey, old: Collection[str], new: Collection[str], seed: int, count: int
) -> Iterator[tuple[str, str, bool, bool]]:
    """Yields for each fault its families, its kind, and whether the old and the new cases catch it."""
    in_old, in_new = (numpy.array([case.id in ids for case in trials.cases]) for ids in (old, new))
    order = numpy.argsort([survey[case.id].seconds for case in trials.cases])
    for label, families in (SEEN, faults.FAMILIES), (UNSEEN, unseen.FAMILIES):
        for fault in faults.drawn(trials.traits, f"held out/{seed}/{label}/{trials.name}", count, families):
            by_new = _is_caught(trials, fault, in_new, order)
            yield label, fault.kind, _is_caught(trials, fault, in_old, order), by_new


def _row(title: str, outcomes: Counter[tuple[bool, bool]]) -> str:
    both, by_old = outcomes[True, True], outcomes[True, True] + outcomes[True, False]
    share = f"{100 * both / by_old:.2f}%" if by_old else ""
    return f"| {title} | {outcomes.total():,} | {by_old:,} | {both:,} | {share} | {outcomes[False, True]:,} |"


def compare(old: Sequence[Case], new: Sequence[Case], survey: Survey, cache: Path, seed: int, count: int) -> str:
    """Returns a Markdown table by kind. Faults are planted in the probes that `old` has."""
    old_ids, new_ids, probes = {case.id for case in old}, {case.id for case in new}, {case.probe for case in old}
    counts: dict[str, dict[str, Counter[tuple[bool, bool]]]] = {SEEN: {}, UNSEEN: {}}
    for cases in by_target(list({case.id: case for case in (*old, *new) if case.probe in probes}.values())):
        trials = Trials(cases, survey, cache)
        if trials.cases:
            for label, kind, *outcome in _outcomes(trials, survey, old_ids, new_ids, seed, count):
                counts[label].setdefault(kind, Counter())[tuple(outcome)] += 1
        trials.save()
    lines = [
        "| kind | planted | caught before | of those, caught now | share | caught only now |",
        "|---" + "|--:" * 5 + "|",
    ]
    totals = {label: sum(by_kind.values(), Counter()) for label, by_kind in counts.items()}
    for label, by_kind in counts.items():
        lines += [_row(kind, by_kind[kind]) for kind in faults.FAMILIES if kind in by_kind]
        lines.append(_row(f"**{label}**", totals[label]))
    return "\n".join([*lines, _row("**all**", totals[SEEN] + totals[UNSEEN])])
