"""Adds onsets and known issues to the findings of a report."""

from __future__ import annotations

from gradlint.report import summary
from gradlint.report.display import Report
from gradlint.report.known_issues import known_issue
from gradlint.scan.shrink import RunCases, shrink, shrinkable

# The search for onsets may take this share of the time of the run, and no less than this.
SHARE, LEAST_SECONDS = 0.05, 0.5


def with_onsets(report: Report, run: RunCases) -> Report:
    """Finds where each group of findings starts, by shrinking its simplest case. Ctrl-C keeps the results."""
    seconds = max(LEAST_SECONDS, SHARE * (report.seconds or 0))
    simplest = (group.simplest for group in summary.groups(report.results))
    # A search runs about ten cases, so slow cases are left out. So are crashes, which each need a new worker.
    chosen = [r for r in simplest if shrinkable(r) and r.status != "error" and r.seconds < seconds]
    if report.partial or not chosen:
        return report
    try:
        onsets = {id(search.finding): search.onset() for search in shrink(chosen, run, seconds)}
    except KeyboardInterrupt:
        return report.model_copy(update={"partial": True})
    results = (r.model_copy(update={"onset": onsets[id(r)]}) if id(r) in onsets else r for r in report.results)
    return report.model_copy(update={"results": tuple(results)})


def with_known_issues(report: Report) -> Report:
    issues = ((result, known_issue(result, report.environment)) for result in report.results)
    results = (result.model_copy(update={"known_issue": issue}) if issue else result for result, issue in issues)
    return report.model_copy(update={"results": tuple(results)})
