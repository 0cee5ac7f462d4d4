"""`gradlint diff`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from gradlint.cli import options, output
from gradlint.cli.exits import ExitStatus, FailOn, Outcome, outcome
from gradlint.cli.formats import Output, chosen_format, format_option, refuse_to_overwrite
from gradlint.cli.printing import last_line
from gradlint.report import store
from gradlint.report.baseline.compare import Changes, compare
from gradlint.report.formats import diff as rendering
from gradlint.report.parting.outcome import RunComparison
from gradlint.report.parting.reports import compare_traces

_FORMATS = ["table", "json", "markdown", "html"]


def _outcome(changes: Changes, runs: RunComparison | None, fail_on: FailOn) -> Outcome:
    ending = outcome(changes.new, fail_on, changes)
    if runs and runs.partings and fail_on is not FailOn.never and ending.status != ExitStatus.FINDINGS:
        return Outcome(ExitStatus.FINDINGS, "the runs part")
    if ending.status != ExitStatus.OK:
        return ending
    if not (changes.shared or (runs and runs.points)):
        return Outcome(ExitStatus.BAD_INPUT, "the reports share no judged case")
    if runs and runs.is_incomplete and fail_on is not FailOn.never:
        return Outcome(ExitStatus.UNJUDGED, "the runs' values could not all be compared")
    return ending


def diff(
    old: Annotated[Path, Argument(metavar="OLD", help="A JSON report.")],
    new: Annotated[Path, Argument(metavar="NEW", help="A JSON report.")],
    format: Annotated[str | None, format_option(_FORMATS)] = None,
    as_json: options.Json = False,
    destination: Output = None,
    fail_on: options.Threshold = FailOn.fail,
) -> None:
    """Show what changed between two saved reports, and for two audits, where the runs part."""
    format = chosen_format(format, as_json, destination, _FORMATS)
    refuse_to_overwrite(destination, old, new)
    changes = compare(store.load(old), store.load(new))
    runs = compare_traces(changes.old, changes.new, (str(old), str(new)))
    ending = _outcome(changes, runs, fail_on)
    if format == "table":
        opening = rendering.run_lines(runs) if runs else []
        output.show(opening + rendering.lines(changes) + last_line(rendering.totals(changes), ending), destination)
    elif format == "html":
        from gradlint.report.formats import diff_html

        output.write(diff_html.render(changes, runs), destination)
    else:
        output.write((rendering.as_json if format == "json" else rendering.as_markdown)(changes, runs), destination)
    raise Exit(ending.status)
