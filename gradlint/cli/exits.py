"""What a report means for the exit status."""

from __future__ import annotations

from collections.abc import Collection
from enum import Enum, IntEnum

from gradlint.report.baseline.compare import Changes
from gradlint.results import ReportRecord, Status


class ExitStatus(IntEnum):
    OK = 0
    FINDINGS = 1
    BAD_INPUT = 2
    UNJUDGED = 3
    INTERRUPTED = 130


class FailOn(str, Enum):
    warn = "warn"
    fail = "fail"
    never = "never"

    def trips(self, statuses: Collection[Status]) -> bool:
        failing = {"warn": ("warn", "fail", "error"), "fail": ("fail", "error"), "never": ()}[self.value]
        return any(status in statuses for status in failing)


def outcome(report: ReportRecord, fail_on: FailOn, changes: Changes | None = None) -> tuple[ExitStatus, str]:
    """The exit status, and what it means. With `changes` from an earlier report, only new and worse findings count."""
    statuses = {result.status for result in (changes.regressions if changes else report.results)}
    if report.partial:
        return ExitStatus.INTERRUPTED, "interrupted"
    if not report.judged:
        return ExitStatus.BAD_INPUT, "nothing was judged"
    if changes:
        if fail_on.trips(statuses):
            return ExitStatus.FINDINGS, "new or worse findings"
        return ExitStatus.OK, "--fail-on never" if FailOn.fail.trips(statuses) else "no new failure"
    if fail_on.trips(statuses):
        meaning = "a case failed" if "fail" in statuses else "a case broke" if "error" in statuses else "--fail-on warn"
        return ExitStatus.FINDINGS, meaning
    return ExitStatus.OK, "no case failed" if report.ok else "--fail-on never"
