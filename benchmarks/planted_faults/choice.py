"""Chooses the default profile's cases within a budget of time, and writes their ids for the package to ship."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.planted_faults import cover, faults, stock
from benchmarks.planted_faults.survey import Survey, own_name
from benchmarks.planted_faults.trials import Trials, by_target
from gradlint.results import Case
from gradlint.scan.config.chosen import PATH
from gradlint.scan.config.model import Config

HEADER = "# The cases of `cases: chosen`. `python -m benchmarks.planted_faults choose` writes this file.\n"
# What a case costs beside its own time: the messages, and its share of the report.
OVERHEAD_SECONDS = 0.0003
# A case with ranks takes every worker, and a scan is timed on two.
WORKERS = 2
# The faults of one kind in one target weigh 1 together. No case is worth less than this for each second.
LEAST_WORTH = 0.15
MUST_CATCH = 1000.0


def costs_of(cases: Sequence[Case], surveys: Mapping[str, Survey]) -> dict[str, float]:
    """Returns the seconds of each case with this torch, under the instruction set on which it is slowest."""
    version = own_name().partition("-")[0]
    own = [survey for name, survey in surveys.items() if name.partition("-")[0] == version]
    costs = {}
    for case in cases:
        seconds = max(survey[case.id].seconds for survey in own if case.id in survey)
        costs[case.id] = (seconds + OVERHEAD_SECONDS) * (WORKERS if case.ranks > 1 else 1)
    return costs


def _weights(trials: Trials, count: int) -> dict[faults.Fault, float]:
    planted = Counter(faults.drawn(trials.traits, f"choice/{trials.name}", count))
    weights = {fault: times / count for fault, times in planted.items()}
    return weights | dict.fromkeys(faults.of_gpu_shapes(trials.traits), MUST_CATCH)


def choose(cases: Sequence[Case], surveys: Mapping[str, Survey], cache: Path, seconds: float, count: int) -> set[str]:
    """Returns the ids of the plain variants, the cases that show stock findings, and then the best that fit."""
    costs = costs_of(cases, surveys)
    chosen = {case.id for case in Config().planned()[0]}
    print(f"{len(chosen):,} plain variants take {sum(map(costs.get, chosen)):.1f} s")
    chosen |= stock.witnesses(surveys, costs, chosen)
    spent = sum(map(costs.get, chosen))
    print(f"With the cases that show stock findings, {len(chosen):,} take {spent:.1f} s")

    candidates = []
    for alike in by_target(cases):
        trials = Trials(alike, surveys[own_name()], cache)
        print(trials.name, file=sys.stderr, flush=True)
        if trials.cases:
            candidates += cover.ranked(trials, _weights(trials, count), costs, chosen, LEAST_WORTH)
        trials.save()
    # No case catches another target's faults, so merging the rankings gives the greedy cover of all faults.
    for case_id, _ in sorted(candidates, key=lambda candidate: -candidate[1]):
        if spent + costs[case_id] > seconds:
            break
        chosen.add(case_id)
        spent += costs[case_id]
    print(f"With those that catch most, {len(chosen):,} of {len(cases):,} take {spent:.1f} s")
    return chosen


def write(cases: Sequence[Case], chosen: set[str]) -> None:
    PATH.write_text(HEADER + "".join(f"{case.id}\n" for case in cases if case.id in chosen), encoding="utf-8")
