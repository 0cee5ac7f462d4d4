"""Lists what changed between two reports: the findings, the cases that were judged, and the environment."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gradlint.report import known_issues, summary
from gradlint.report.baseline.call_sites import aligned
from gradlint.report.baseline.growth import Measurement
from gradlint.report.baseline.index import Index, Regression, finding_key
from gradlint.report.summary import Group
from gradlint.results import Case, Cause, Kind, ReportRecord, Result

ChangeKind = Literal["new", "worse", "fixed", "better", "unchecked"]


@dataclass(frozen=True)
class Change:
    kind: ChangeKind
    # The findings that changed: those of the new report for "new" and "worse", and of the old one for the rest.
    group: Group
    # The group's simplest case in the other report, if it was judged there.
    counterpart: Result | None
    # The name of the tensor that changed in that case, if there is one.
    tensor: str | None

    @property
    def is_regression(self) -> bool:
        return self.kind in ("new", "worse")

    @property
    def before_and_after(self) -> tuple[Result | None, Result | None]:
        if self.is_regression:
            return self.counterpart, self.group.simplest
        return self.group.simplest, self.counterpart


@dataclass(frozen=True)
class Changes:
    old: ReportRecord
    new: ReportRecord
    changes: Sequence[Change]
    regressions: Sequence[Regression]
    # The skips of the new report in cases that the old one judged. For an audit, its newly unjudged calls.
    newly_skipped: Sequence[Result]
    # The cases that only one report judged, whether the other skipped them or left them out.
    no_longer_judged: Sequence[Result]
    newly_judged: Sequence[Result]
    # How many cases both judged.
    shared: int
    # The findings that would be regressions, but are absent where the case ran as the old report ran it.
    overruled: Sequence[Result]

    def to_recheck(self) -> list[Case]:
        """Returns the regressions and new skips that the old report ran in another way, as cases on its seed."""
        old = Index(self.old, self.new)
        suspects = {result.id: result for result in [*(r.result for r in self.regressions), *self.newly_skipped]}
        return [
            result.case.model_copy(update={"seed": old.judged[result.id][0].seed})
            for result in suspects.values()
            if result.kind is Kind.CASE and result.id in old.judged and not old.ran_alike(result)
        ]

    @property
    def environment(self) -> dict[str, tuple[Any, Any]]:
        """The old and the new value of each part of the environment that differs."""
        old, new = _settings(self.old), _settings(self.new)
        return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def _settings(report: ReportRecord) -> dict[str, Any]:
    settings = report.environment.model_dump()
    settings |= settings.pop("libraries") | settings.pop("flags")
    return settings | {"backend": known_issues.backend(report.environment), "seeds": summary.seeds(report.results)}


def _grouped(kind: ChangeKind, changed: Sequence[Regression], other: Index) -> Iterator[Change]:
    tensors_of = {id(result): tensors for result, tensors in changed}
    for group in summary.groups([result for result, _ in changed]):
        counterpart = min(
            other.judged.get(group.simplest.id) or other.passes_of_rule(group.simplest),
            key=summary.severity,
            default=None,
        )
        tensor = min(tensors_of[id(group.simplest)], key=lambda tensor: tensor.severity, default=None)
        yield Change(kind, group, counterpart, tensor.name if tensor else None)


def _improvement(finding: Result, new: Index) -> Regression | None:
    """An old finding has improved if it is a regression from the new report, and that is not wholly wrong itself."""
    now = [Measurement(tensor, result.cause) for result in new.comparable(finding) for tensor in result.tensors]
    if new.is_overruled(finding) or any(measurement.is_wholly_wrong for measurement in now):
        return None
    return new.regression(finding)


def _only_in(ours: Index, theirs: Index) -> list[Result]:
    only = [results[0] for case, results in ours.judged.items() if case not in theirs.judged]
    return [result for result in only if not (result.is_of_step_rule and theirs.comparable(result))]


def _new_gaps(old: ReportRecord, new: ReportRecord, before: Index) -> list[Result]:
    """Returns the skips of `new` that fail the gate."""
    # An audit that did not count its backward passes is from 0.1.0, which did not mark its unjudged calls either.
    is_unmarked = old.coverage is not None and old.coverage.backward_passes is None
    accepted = {result.id for result in old.results if result.unjudged or (is_unmarked and result.status == "skip")}

    def is_new_gap(skip: Result) -> bool:
        if skip.kind is not Kind.AUDIT:
            return before.judged_before(skip)
        # An audit's other skips come and go with its time budget. No baseline excuses a process that was lost.
        return skip.unjudged and (skip.id not in accepted or skip.cause == Cause.CRASHED)

    return [result for result in new.results if result.status == "skip" and is_new_gap(result)]


def compare(old: ReportRecord, new: ReportRecord) -> Changes:
    old = aligned(old, new)
    before, after = Index(old, new), Index(new, old)
    kinds: dict[ChangeKind, list[Regression]] = {"new": [], "worse": [], "fixed": [], "better": [], "unchecked": []}
    overruled = []
    for regression in filter(None, map(before.regression, new.findings)):
        if before.is_overruled(regression.result):
            overruled.append(regression.result)
        else:
            kinds["worse" if finding_key(regression.result) in before.findings else "new"].append(regression)
    for key, findings in before.findings.items():
        rerun = [finding for finding in findings if after.comparable(finding)]
        gone = key not in after.findings and len(rerun) == len(findings)
        kinds["fixed" if gone else "better"] += filter(None, (_improvement(finding, after) for finding in rerun))
        if not rerun and key not in after.findings:
            kinds["unchecked"] += [Regression(finding, []) for finding in findings]
    changes: list[Change] = []
    for kind, changed in kinds.items():
        changes += _grouped(kind, changed, before if kind in ("new", "worse") else after)
    regressions = kinds["new"] + kinds["worse"]
    regressed = {regression.result.id for regression in regressions}
    return Changes(
        old,
        new,
        changes,
        regressions,
        newly_skipped=_new_gaps(old, new, before),
        no_longer_judged=_only_in(before, after),
        newly_judged=_only_in(after, before),
        shared=len(before.judged.keys() & after.judged.keys()),
        overruled=[finding for finding in overruled if finding.id not in regressed],
    )
