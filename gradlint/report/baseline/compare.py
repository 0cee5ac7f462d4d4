"""What changed between two reports. Findings match on probe, dtype and cause, and a wobble is not a change."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gradlint.report import summary
from gradlint.report.baseline.index import Yardstick, finding_key
from gradlint.report.summary import Group
from gradlint.results import Case, ReportRecord, Result

Kind = Literal["new", "worse", "fixed", "better", "unchecked"]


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
    old: ReportRecord
    new: ReportRecord
    changes: Sequence[Change]
    # Cases that one report judged and the other did not.
    no_longer_judged: Sequence[Result]
    newly_judged: Sequence[Result]
    # How many cases both judged.
    shared: int
    # Findings that would be regressions, but for being absent where the case ran as the old report ran it.
    overruled: Sequence[Result]

    @property
    def regressions(self) -> list[Result]:
        return [result for change in self.changes if change.is_regression for result in change.group.results]

    def to_confirm(self) -> list[Case]:
        """The regressions that the old report ran on another seed or thread count, as cases on its seed."""
        old = Yardstick(self.old, self.new)
        return [
            Case(**{name: getattr(finding, name) for name in Case.model_fields} | {"seed": old.cases[case][0].seed})
            for case, finding in {finding.id: finding for finding in self.regressions}.items()
            if case in old.cases and finding.dtype and finding.probe != "worker" and not old.ran_alike(finding)
        ]

    @property
    def environment(self) -> dict[str, tuple[Any, Any]]:
        """The old and the new value of each part of the environment that differs."""
        old, new = _flat(self.old), _flat(self.new)
        return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def _flat(report: ReportRecord) -> dict[str, Any]:
    flat = report.environment.model_dump()
    flat |= flat.pop("libraries") | flat.pop("flags")
    return flat | {"seeds": sorted({result.seed for result in report.results if result.dtype})}


def _changes(kind: Kind, results: Sequence[Result], other: Yardstick) -> Iterator[Change]:
    for group in summary.groups(results):
        yield Change(kind, group, min(other.cases.get(group.simplest.id, ()), key=summary.severity, default=None))


def _only_in(ours: Yardstick, theirs: Yardstick) -> list[Result]:
    return [results[0] for case, results in ours.cases.items() if case not in theirs.cases]


def compare(old: ReportRecord, new: ReportRecord) -> Changes:
    before, after = Yardstick(old, new), Yardstick(new, old)
    kinds: dict[Kind, list[Result]] = {"new": [], "worse": [], "fixed": [], "better": [], "unchecked": []}
    for finding in filter(before.exceeded_by, new.findings):
        kinds["worse" if finding_key(finding) in before.findings else "new"].append(finding)
    for key, findings in before.findings.items():
        rerun = list(filter(after.looked_for, findings))
        gone = key not in after.findings and len(rerun) == len(findings)
        kinds["fixed" if gone else "better"] += filter(after.has_eased, rerun)
        if not rerun and key not in after.findings:
            kinds["unchecked"] += findings
    changes = [
        change
        for kind, results in kinds.items()
        for change in _changes(kind, results, before if kind in ("new", "worse") else after)
    ]
    changed = {finding.id for finding in (*kinds["new"], *kinds["worse"])}
    overruled = [f for f in filter(before.is_milder_than, new.findings) if f.id not in changed]
    shared = len(before.cases.keys() & after.cases.keys())
    return Changes(old, new, changes, _only_in(before, after), _only_in(after, before), shared, overruled)
