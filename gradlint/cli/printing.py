"""Holds the steps that several commands share: running a scan, loading a baseline and printing a report."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import typer

from gradlint.cli import output
from gradlint.cli.exits import ExitStatus, FailOn, Outcome, outcome
from gradlint.errors import InputError
from gradlint.report import store, summary, wording
from gradlint.report.baseline.compare import Changes, compare
from gradlint.report.display import Report
from gradlint.report.formats import diff, json, layout, table
from gradlint.report.progress import progress
from gradlint.scan.config.model import Config


def scan_and_save(config: Config, args: Sequence[str], baseline: Report | None = None) -> Report:
    """Runs a scan under a progress bar, and saves its report unless that is simulated or empty."""
    # A bad config is refused before the runner is imported or any process starts.
    config.validate()
    from gradlint.scan.api import scan
    from gradlint.scan.fleet import World

    # Under torchrun, only rank 0 prints.
    world = World.current()
    report = scan(config, baseline, wording.shell(*args), None if world and world.rank else progress)
    if report is None:
        raise typer.Exit(ExitStatus.OK)
    if report.results and not config.fault:
        output.save(report)
    return report


def load_baseline(path: Path | None) -> Report | None:
    baseline = store.load(path) if path else None
    if baseline and summary.faults(baseline):
        raise InputError(f"{path}: a simulated run cannot be a baseline")
    return baseline


def last_line(totals: str, ending: Outcome) -> list[layout.Line]:
    return layout.paragraph(f"{totals}. {ending}", style="bold")


def table_lines(
    report: Report, verbose: int, changes: Changes | None, ending: Sequence[layout.Line]
) -> list[layout.Line]:
    if changes:
        title = layout.paragraph(f"Against the baseline: {diff.totals(changes)}", style="bold")
        ending = [*title, *diff.lines(changes), *ending]
    return table.lines(report, verbose, ending)


def finish(report: Report, fail_on: FailOn, as_json: bool, verbose: int, baseline: Report | None = None) -> None:
    """Prints the report, and exits with the status that it calls for."""
    changes = compare(baseline, report) if baseline else None
    ending = outcome(report, fail_on, changes)
    if as_json:
        output.write(json.render(report))
        if changes:
            output.say(f"against the baseline: {diff.totals(changes)}")
    else:
        output.show(table_lines(report, verbose, changes, last_line(wording.totals(report), ending)))
    raise typer.Exit(ending.status)
