"""Decides the exit status of every command that judges something."""

from __future__ import annotations

from collections.abc import Collection
from enum import Enum, IntEnum
from typing import NamedTuple

from gradlint.report.baseline.compare import Changes
from gradlint.report.stock.labels import labelled
from gradlint.results import FAILURES, FINDINGS, ReportRecord, Result, Status


class ExitStatus(IntEnum):
    OK = 0
    FINDINGS = 1
    BAD_INPUT = 2
    UNJUDGED = 3
    INTERRUPTED = 130


class FailOn(str, Enum):
    warn = "warn"
    fail = "fail"
    new = "new"
    never = "never"

    def trips(self, statuses: Collection[Status]) -> bool:
        failing = {"warn": FINDINGS, "fail": FAILURES, "new": FINDINGS, "never": ()}[self.value]
        return any(status in statuses for status in failing)


class Outcome(NamedTuple):
    status: int
    meaning: str

    def __str__(self) -> str:
        return f"Exit status {int(self.status)}: {self.meaning}."


def outcome_of(statuses: Collection[Status], partial: bool, fail_on: FailOn) -> Outcome:
    """Returns the outcome of a run whose results have these statuses."""
    if partial:
        return Outcome(ExitStatus.INTERRUPTED, "interrupted")
    if all(status == "skip" for status in statuses):
        return Outcome(ExitStatus.BAD_INPUT, "nothing was judged")
    if fail_on.trips(statuses):
        meaning = "a case failed" if "fail" in statuses else "a case broke" if "error" in statuses else "--fail-on warn"
        return Outcome(ExitStatus.FINDINGS, meaning)
    return Outcome(ExitStatus.OK, "--fail-on never" if FailOn.fail.trips(statuses) else "no case failed")


def _identity(result: Result) -> tuple[object, ...]:
    return result.id, result.seed, result.threads, result.rank


def outcome(report: ReportRecord, fail_on: FailOn, changes: Changes | None = None) -> Outcome:
    """With `changes` from an earlier report, only new and worse findings count, and then cases that now skip."""
    plain = outcome_of({result.status for result in report.results}, report.partial, fail_on)
    known = set()
    if fail_on is FailOn.new and plain.status == ExitStatus.FINDINGS:
        findings = labelled(report).findings
        known = {_identity(result) for result in findings if result.stock}
        has_new = any(not result.stock for result in findings)
        plain = (
            Outcome(ExitStatus.FINDINGS, "a finding is new") if has_new else Outcome(ExitStatus.OK, "nothing is new")
        )
    # An audit that saw calls and could judge none has left them unjudged, like any other.
    gap = report.coverage.gap if report.coverage and fail_on != FailOn.never else None
    # A baseline accepts the skips that it has itself.
    if changes is not None and report.coverage and report.coverage.backward_passes:
        gap = None
    if gap and plain.status in (ExitStatus.OK, ExitStatus.BAD_INPUT):
        return Outcome(ExitStatus.UNJUDGED, gap)
    if changes is None and plain.status == ExitStatus.OK and report.obstructed:
        return Outcome(ExitStatus.UNJUDGED, "no case failed, but some could not be run")
    if changes is None or plain.status in (ExitStatus.INTERRUPTED, ExitStatus.BAD_INPUT):
        return plain
    statuses = {regression.status for regression in changes.regressions if _identity(regression.result) not in known}
    if fail_on.trips(statuses):
        return Outcome(ExitStatus.FINDINGS, "new or worse findings")
    if changes.newly_skipped:
        is_audit = report.coverage is not None
        meaning = "a call is newly unjudged" if is_audit else "cases that were judged before now skip"
        return Outcome(ExitStatus.UNJUDGED, meaning)
    return Outcome(ExitStatus.OK, "--fail-on never" if FailOn.fail.trips(statuses) else "no new failure")
