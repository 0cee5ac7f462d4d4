"""What changed between two reports. Findings match on probe, dtype and cause, and a wobble is not a change."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, Literal

from gradlint.report import summary
from gradlint.report.summary import Group, subject
from gradlint.results import PASSING_EXCESS, Report, Result

Kind = Literal["new", "worse", "fixed", "better", "unchecked"]
# "Clearly" worse is this many times the excess.
CLEARLY = 4.0


def finding_key(result: Result) -> tuple[str, str, str | None]:
    return subject(result), result.dtype, result.cause


def _level(result: Result) -> float:
    """How bad a judged result is, on the scale of excess."""
    tensors = (*result.gradients, *result.outputs)
    excess = max((tensor.excess or 0 for tensor in tensors), default=0)
    if not result.is_finding:
        return min(excess, PASSING_EXCESS)
    if result.status == "error" or any(tensor.nan or tensor.inf for tensor in tensors):
        return inf
    # A finding that was convicted on other evidence than its excess is clearly worse than any pass.
    return excess if excess > PASSING_EXCESS else inf


class _Yardstick:
    """A report, indexed to say how bad it was where a finding of another report lies."""

    def __init__(self, report: Report, other: Report) -> None:
        ours, theirs = report.environment, other.environment
        # Seeds change the values, and threads and devices change the order of sums.
        self.same_order = (ours.threads, ours.device_name) == (theirs.threads, theirs.device_name)
        judged = [result for result in report.results if result.status != "skip"]
        self.cases = summary.grouped(judged, lambda result: result.id)
        self.findings = summary.grouped(report.findings, finding_key)
        # The worst level by probe, dtype and cause; by target within those; by case, seed and cause; and by case.
        self.levels: dict[Hashable, float] = defaultdict(float)
        for result in judged:
            cause, level = result.cause if result.is_finding else "pass", _level(result)
            kind = subject(result), result.dtype, cause
            for key in (
                kind,
                (*kind, result.target),
                (result.id, result.seed, cause),
                (result.id, result.status == "error"),
            ):
                self.levels[key] = max(self.levels[key], level)

    def level_at(self, finding: Result) -> float:
        name, level = (subject(finding), finding.dtype), lambda *key: self.levels.get(key, 0.0)
        if self.same_order:
            # The same values in the same order: the case is held to its own earlier result.
            for cause in finding.cause, "pass":
                if (finding.id, finding.seed, cause) in self.levels:
                    return level(finding.id, finding.seed, cause)
        if finding.id not in self.cases:
            return max(level(*name, finding.cause), level(*name, "pass"))
        known = max(level(*name, finding.cause, finding.target), level(*name, "pass", finding.target))
        if self.same_order and any(result.seed == finding.seed for result in self.cases[finding.id]):
            return known
        # On other values the same fault can leave other evidence, and so get another cause.
        return max(known, level(finding.id, finding.status == "error"))

    def looked_for(self, finding: Result) -> bool:
        """A finding has not gone away if its case did not run again, or crashed before it could show."""
        return any(r.status != "error" or finding.status == "error" for r in self.cases.get(finding.id, ()))

    def exceeded_by(self, finding: Result) -> bool:
        return _level(finding) > CLEARLY * self.level_at(finding)


@dataclass(frozen=True)
class Change:
    kind: Kind
    # The findings that changed: those of the new report for "new" and "worse", and of the old one for the rest.
    group: Group
    # The group's simplest case in the other report, if it was judged there.
    counterpart: Result | None

    @property
    def is_regression(self) -> bool:
        return self.kind in ("new", "worse")

    @property
    def before_and_after(self) -> tuple[Result | None, Result | None]:
        pair = self.counterpart, self.group.simplest
        return pair if self.is_regression else (pair[1], pair[0])


@dataclass(frozen=True)
class Changes:
    old: Report
    new: Report
    changes: Sequence[Change]
    # Cases that one report judged and the other did not.
    no_longer_judged: Sequence[Result]
    newly_judged: Sequence[Result]
    # How many cases both judged.
    shared: int

    @property
    def regressions(self) -> list[Result]:
        return [result for change in self.changes if change.is_regression for result in change.group.results]

    @property
    def environment(self) -> dict[str, tuple[Any, Any]]:
        """The old and the new value of each part of the environment that differs."""
        old, new = _flat(self.old), _flat(self.new)
        return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def _flat(report: Report) -> dict[str, Any]:
    flat = report.environment.model_dump()
    flat |= flat.pop("libraries") | flat.pop("flags")
    return flat | {"seeds": sorted({result.seed for result in report.results if result.dtype})}


def _changes(kind: Kind, results: Sequence[Result], other: _Yardstick) -> Iterator[Change]:
    for group in summary.groups(results):
        yield Change(kind, group, min(other.cases.get(group.simplest.id, ()), key=summary.severity, default=None))


def _only_in(ours: _Yardstick, theirs: _Yardstick) -> list[Result]:
    return [results[0] for case, results in ours.cases.items() if case not in theirs.cases]


def compare(old: Report, new: Report) -> Changes:
    before, after = _Yardstick(old, new), _Yardstick(new, old)
    kinds: dict[Kind, list[Result]] = {"new": [], "worse": [], "fixed": [], "better": [], "unchecked": []}
    for finding in filter(before.exceeded_by, new.findings):
        kinds["worse" if finding_key(finding) in before.findings else "new"].append(finding)
    for key, findings in before.findings.items():
        rerun = list(filter(after.looked_for, findings))
        gone = key not in after.findings and len(rerun) == len(findings)
        kinds["fixed" if gone else "better"] += filter(after.exceeded_by, rerun)
        if not rerun and key not in after.findings:
            kinds["unchecked"] += findings
    changes = [
        change
        for kind, results in kinds.items()
        for change in _changes(kind, results, before if kind in ("new", "worse") else after)
    ]
    shared = len(before.cases.keys() & after.cases.keys())
    return Changes(old, new, changes, _only_in(before, after), _only_in(after, before), shared)
