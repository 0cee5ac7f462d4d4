"""What `scan` and `probe` share: run a config, save the report, print it."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

import typer

from gradlint.cli import output
from gradlint.cli.exits import ExitStatus, FailOn, outcome
from gradlint.config.model import Config
from gradlint.report import json, layout, table, wording
from gradlint.results import Report


def measure(config: Config, args: Sequence[str]) -> Report:
    """Runs the config's cases, and saves the report unless it is simulated or empty."""
    config.validate()
    from gradlint.runner import DEFAULT_TIMEOUT, Runner

    # The workers import torch while the cases are planned.
    with Runner(config.device, config.timeout or DEFAULT_TIMEOUT, config.flags) as runner:
        cases, unplanned = config.planned()
        with output.progress(len(cases)) as advance:
            command = wording.printable(shlex.join(["gradlint", *args]))
            report = runner.report(cases, on_result=advance, command=command)
        report = report.model_copy(update={"results": (*report.results, *unplanned)})
        if report.results and not config.fault:
            output.save(report)
    return report


def last_line(report: Report, status: ExitStatus, meaning: str) -> list[layout.Line]:
    return layout.paragraph(f"{wording.totals(report)}. Exit status {int(status)}: {meaning}.", style="bold")


def finish(report: Report, fail_on: FailOn, as_json: bool, verbose: int) -> None:
    """Prints the report, and exits with the status that it calls for."""
    status, meaning = outcome(report, fail_on)
    if as_json:
        output.write(json.render(report))
    else:
        output.show(table.lines(report, verbose, last_line(report, status, meaning)))
    raise typer.Exit(status)
