"""Finds what the ranks of a fleet share, and where they differ. A set of ranks is an int with bit r for rank r."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

from gradlint.report import summary
from gradlint.results import Cause, Environment, Member, ReportRecord, Result


def mask(ranks: Iterable[int]) -> int:
    return reduce(or_, (1 << rank for rank in ranks), 0)


def spans(ranks: int) -> tuple[tuple[int, int], ...]:
    """Returns a set of ranks as inclusive ranges."""
    return tuple((run.start(), run.end() - 1) for run in re.finditer("1+", f"{ranks:b}"[::-1]))


def ranks_of(results: Iterable[Result]) -> int:
    """Returns the set of ranks that these results stand for."""
    ranges = (span for r in results if r.rank is not None for span in ((r.rank, r.rank), *r.peers))
    return reduce(or_, ((2 << last) - (1 << first) for first, last in ranges), 0)


@dataclass(frozen=True)
class Split:
    # One result for each case, with no rank: a finding here is one that every device shares.
    common: list[Result]
    # The other findings, by the ranks that have them.
    odd: dict[int, list[Result]]


def _split_case(results: Sequence[Result], finished: int) -> tuple[list[Result], list[Result]]:
    outcomes = list(summary.grouped(results, lambda result: (result.status, result.cause)).values())
    findings = [outcome for outcome in outcomes if outcome[0].is_finding]
    common = [outcome[0] for outcome in outcomes if not outcome[0].is_finding]
    found = ranks_of(result for result in results if result.is_finding)
    # A rank that passed, or finished without this case, rules out a fault in the software. A skip says nothing.
    cleared = any(result.status == "pass" for result in common) or finished & ~ranks_of(results)
    if found.bit_count() > 1 and not cleared:
        usual = max(findings, key=lambda outcome: ranks_of(outcome).bit_count())
        findings.remove(usual)
        common.append(min(usual, key=summary.severity))
    return common, [result for outcome in findings for result in outcome]


def _without_witnesses(results: Sequence[Result]) -> list[Result]:
    """Leaves out the NaN that ranks were handed with their gradients, where one rank has shown its source."""

    def event(result: Result) -> tuple[object, str]:
        return result.params.get("step"), result.status

    explained = {event(r) for r in results if r.history and r.cause != Cause.NON_FINITE_SHARED}
    return [r for r in results if not (r.cause == Cause.NON_FINITE_SHARED and event(r) in explained)]


def split(report: ReportRecord) -> Split:
    finished = mask(member.rank for member in report.fleet if member.finished and member.environment)
    common, odd = [], []
    for results in summary.grouped(
        _without_witnesses(report.results), lambda result: (result.id, result.seed)
    ).values():
        # A case that ran on the whole fleet has one verdict, which belongs to no single rank.
        whole = results[0].ranks == len(report.fleet) and all(result.status != "error" for result in results)
        shared, own = (results[:1], []) if whole or results[0].rank is None else _split_case(results, finished)
        common += [result.model_copy(update={"rank": None, "host": None, "peers": ()}) for result in shared]
        odd += own
    by_ranks: dict[int, list[Result]] = defaultdict(list)
    for results in summary.grouped(odd, lambda result: (summary.subject(result), result.cause)).values():
        by_ranks[ranks_of(results)] += results
    return Split(common, dict(sorted(by_ranks.items(), key=lambda item: min(map(summary.severity, item[1])))))


def _settings(environment: Environment) -> dict[str, object]:
    settings = environment.model_dump(exclude={"libraries", "flags", "fixed_kernels"})
    return settings | {"device": environment.device.partition(":")[0]} | environment.libraries | environment.flags


def differences(fleet: Sequence[Member]) -> dict[int, list[tuple[str, str, str]]]:
    """Maps a set of ranks to the settings in which it differs, each as (name, its value, the majority's)."""
    settings = {member.rank: _settings(member.environment) for member in fleet if member.environment}
    found = defaultdict(list)
    for name in dict.fromkeys(name for values in settings.values() for name in values):
        values = {rank: str(values.get(name)) for rank, values in settings.items()}
        (usual, _), *others = Counter(values.values()).most_common()
        for other, _ in others:
            found[mask(rank for rank in values if values[rank] == other)].append((name, other, usual))
    return dict(found)
