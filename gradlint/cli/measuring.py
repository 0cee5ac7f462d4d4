"""What `scan` and `probe` share: run a config, save the report, print it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import typer

from gradlint.cli import output
from gradlint.cli.confirming import confirmed
from gradlint.cli.exits import ExitStatus, FailOn, outcome
from gradlint.errors import InputError
from gradlint.report import diff, json, layout, store, summary, table, wording
from gradlint.report.changes import Changes, compare
from gradlint.results import Report
from gradlint.scan.config.model import Config
from gradlint.scan.findings import with_known_issues, with_onsets


def measure(config: Config, args: Sequence[str], baseline: Report | None = None) -> Report:
    """Runs the config's cases, and saves the report unless it is simulated or empty."""
    config.validate()
    from gradlint.scan.fleet import World, runner_for
    from gradlint.scan.runner import DEFAULT_TIMEOUT, Runner

    world = World.current()
    # The workers import torch while the cases are planned.
    with runner_for(config.device, config.timeout or DEFAULT_TIMEOUT, config.flags) as runner:
        cases, unplanned = config.planned()
        with output.progress(len(cases), shown=not (world and world.rank)) as advance:
            report = runner.report(cases, on_result=advance, command=wording.shell(*args))
        if report is None:
            # Under torchrun, rank 0 speaks for all.
            raise typer.Exit(ExitStatus.OK)
        if isinstance(runner, Runner):  # the ranks of a fleet run their cases in step
            report = with_onsets(report, runner.run)
            report = confirmed(report, baseline, config) if baseline else report
        report = with_known_issues(report.model_copy(update={"results": (*report.results, *unplanned)}))
        if report.results and not config.fault:
            output.save(report)
    return report


def load_baseline(path: Path | None) -> Report | None:
    baseline = store.load(path) if path else None
    if baseline and summary.faults(baseline):
        raise InputError(f"{path}: a simulated run cannot be a baseline")
    return baseline


def last_line(totals: str, status: int, meaning: str) -> list[layout.Line]:
    return layout.paragraph(f"{totals}. Exit status {int(status)}: {meaning}.", style="bold")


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
    status, meaning = outcome(report, fail_on, changes)
    if as_json:
        output.write(json.render(report))
        if changes:
            output.say(f"against the baseline: {diff.totals(changes)}")
    else:
        output.show(table_lines(report, verbose, changes, last_line(wording.totals(report), status, meaning)))
    raise typer.Exit(status)
