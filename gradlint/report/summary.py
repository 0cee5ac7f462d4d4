"""Groups results into findings, skips and notes. Every format starts from these groups."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from gradlint.results import STATUSES, Kind, ReportRecord, Result, Status

Key = TypeVar("Key", bound=Hashable)


def grouped(results: Iterable[Result], key: Callable[[Result], Key]) -> dict[Key, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return dict(groups)


def distinct(names: Iterable[str | None]) -> list[str]:
    return [name for name in dict.fromkeys(names) if name]


def subject(result: Result) -> str:
    """Returns the name of what was examined: the op, in the user's own training, or else the probe."""
    return result.op or result.probe


def label(*results: Result) -> str:
    """Returns the subject of these results and the targets that ran, as in "adam/fused,foreach"."""
    targets = distinct(result.target for result in results if result.kind is not Kind.AUDIT)
    return "/".join(filter(None, (subject(results[0]), ",".join(targets))))


def severity(result: Result) -> tuple[int, bool, float]:
    """Sorts the worst first, and a skip after everything that was judged."""
    tensor = result.worst_comparison
    rank = len(STATUSES) if result.status == "skip" else STATUSES.index(result.status)
    if tensor is None:
        return rank, True, 0
    # Passes are ordered by how near they came to the limit, and findings by their error.
    return rank, not (tensor.nan + tensor.inf), -((tensor.error if result.is_finding else tensor.excess) or 0)


def simplicity(result: Result) -> tuple[object, ...]:
    """Sorts first, among the results of the worst status, the one that needs the fewest conditions."""
    needs = len(result.conditions), len(result.axes), result.dtype != "float32"
    return STATUSES.index(result.status), needs, severity(result)


@dataclass(frozen=True)
class Group:
    """The findings of one probe that have one cause."""

    results: Sequence[Result]
    # How many cases of the same probe were judged.
    judged: int

    @cached_property
    def simplest(self) -> Result:
        return min(self.results, key=simplicity)

    @cached_property
    def worst(self) -> Result:
        return min(self.results, key=severity)

    @property
    def status(self) -> Status:
        return self.simplest.status

    @property
    def is_known(self) -> bool:
        """Whether stock torch is known to have these findings."""
        return self.results[0].stock is not None

    @property
    def cause(self) -> str:
        if self.simplest.is_of_step_rule:
            return "step rule"
        return self.simplest.cause or ("no result" if self.status == "error" else "cause unknown")

    @property
    def label(self) -> str:
        return label(*self.results)

    @property
    def dtypes(self) -> list[str]:
        return distinct(result.dtype for result in (self.simplest, *self.results))


def _group_key(finding: Result) -> tuple[str, str | None, bool, bool]:
    """Each finding of a step rule is another fault, on a line of its own."""
    fault = finding.id if finding.is_of_step_rule else finding.cause
    return subject(finding), fault, finding.status == "error", finding.stock is None


def _group_order(group: Group) -> tuple[bool, int, int]:
    """One fault of a swept function can have several causes at its extremes, so there the commonest comes first."""
    cases = len(group.results) if group.results[0].kind is Kind.CHECK else 0
    return group.is_known, STATUSES.index(group.status), -cases


def groups(results: Sequence[Result]) -> list[Group]:
    """Groups the findings by probe and cause. New ones come first, then the worst, and ties keep the run's order."""
    judged = Counter(subject(result) for result in results if result.status != "skip")
    found = grouped((result for result in results if result.is_finding), _group_key)
    every = (Group(results, judged[key[0]]) for key, results in found.items())
    return sorted(every, key=_group_order)


def skips(results: Iterable[Result]) -> dict[str, list[Result]]:
    """Groups the skipped results by reason, the commonest first."""
    found = grouped((r for r in results if r.status == "skip"), lambda r: r.message or "No reason was given.")
    return dict(sorted(found.items(), key=lambda item: -len(item[1])))


def notes(results: Iterable[Result]) -> dict[str, list[Result]]:
    return grouped((result for result in results if result.note), lambda result: result.note)


def clean(results: Iterable[Result]) -> list[str]:
    """Returns the probes that were judged and have no finding."""
    judged = grouped((result for result in results if result.status != "skip"), subject)
    return [name for name, group in judged.items() if not any(result.is_finding for result in group)]


def seeds(results: Iterable[Result]) -> list[int]:
    return sorted({result.seed for result in results if result.kind is Kind.CASE})


def faults(report: ReportRecord) -> list[str]:
    return distinct(result.fault for result in report.results)
