"""Answers the question that a scan is run for: is anything wrong here that is not known in stock torch?"""

from __future__ import annotations

from collections.abc import Sequence

from gradlint.report import messages, summary, wording
from gradlint.report.known_issues import backend
from gradlint.report.stock.kinds import kinds
from gradlint.report.stock.labels import has_list
from gradlint.report.wording import count
from gradlint.results import FAILURES, OPINFO, Kind, ReportRecord, Result

_MOST_NAMED = 3


def is_scan(report: ReportRecord) -> bool:
    """Returns whether the report is of probes, and not of `check` or of an audit."""
    return report.coverage is None and not any(result.kind in (Kind.AUDIT, Kind.CHECK) for result in report.results)


def is_of_ops(report: ReportRecord) -> bool:
    return any(result.target == OPINFO for result in report.results)


def _named(findings: Sequence[Result]) -> str:
    names = [f"{summary.subject(group.simplest)} ({group.cause})" for group in summary.groups(findings)]
    return wording.listed(names, _MOST_NAMED)


def new_findings(report: ReportRecord) -> list[Result]:
    return [result for result in report.findings if not result.stock]


def _about_known(findings: Sequence[Result]) -> str:
    names = summary.distinct(result.stock for result in findings)
    losing = sum(kinds()[name].is_precision for name in names)
    numbers = (len(names) - losing, "wrong result"), (losing, "lost precision")
    return " and ".join(f"{count(number, 'kind')} of {what}" for number, what in numbers if number)


def _about_cures(findings: Sequence[Result]) -> list[str]:
    failures = [result for result in findings if result.status in FAILURES]
    if not (cured := sum(bool(result.cure) for result in failures)):
        return []
    every = "the failure" if cured == 1 else f"all {cured:,} failures"
    return [f"A cure works for {every if cured == len(failures) else f'{cured:,} of the {len(failures):,} failures'}."]


def sentences(report: ReportRecord) -> list[str]:
    """Returns the answer for a labelled report of a scan. Its first sentence can stand alone."""
    findings, so_far = report.findings, " so far" if report.partial else ""
    new, known = new_findings(report), [result for result in findings if result.stock]
    if not report.judged:
        return ["Nothing was judged."]
    if not findings:
        return [f"Nothing is wrong{so_far} in the cases that were judged."]
    if summary.faults(report):
        return [f"Found: {_named(findings)}."]
    if not new:
        first = f"Nothing new{so_far}: stock torch is known to have every finding here."
        return [first, f"They are real, though: {_about_known(known)}.", *_about_cures(findings)]
    if has_list(report.environment):
        whose = "Stock torch is not known to have this."
    else:
        whose = f"gradlint has no list of what is usual on {backend(report.environment)}."
    rest = "It is known to have the other findings." if has_list(report.environment) else "The rest is known on CPUs."
    return [f"NEW: {_named(new)}.", *filter(None, (messages.on_cpu(new), whose, rest if known else ""))]


def examined(report: ReportRecord) -> str:
    """Says what a scan examined."""
    judged = [result for result in report.results if result.status != "skip"]
    probes = count(len({result.probe for result in judged}), "op" if is_of_ops(report) else "probe")
    return f"Examined {wording.environment_of(report.environment)[0]}: {probes}, {count(len(judged), 'case')}."


def next_steps(report: ReportRecord) -> list[tuple[str, str]]:
    """Returns the commands to run after a scan with findings, each with what it does."""
    if not (is_scan(report) and report.findings) or summary.faults(report):
        return []
    steps = [("gradlint run train.py", "says whether any of this touches your model")]
    if any(result.cure for result in report.findings):
        steps.append(("gradlint run --fix train.py", "trains with the cures"))
    return steps
