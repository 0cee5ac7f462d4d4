"""`gradlint diff`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from gradlint.cli import options, output
from gradlint.cli.exits import ExitStatus, FailOn, Outcome, outcome
from gradlint.cli.formats import Output, chosen_format, format_option, refuse_to_overwrite
from gradlint.cli.printing import last_line
from gradlint.report import store
from gradlint.report.baseline.compare import compare
from gradlint.report.formats import diff as rendering

_FORMATS = ["table", "json", "markdown"]


def diff(
    old: Annotated[Path, Argument(metavar="OLD", help="A JSON report.")],
    new: Annotated[Path, Argument(metavar="NEW", help="A JSON report.")],
    format: Annotated[str | None, format_option(_FORMATS)] = None,
    as_json: options.Json = False,
    destination: Output = None,
    fail_on: options.Threshold = FailOn.fail,
) -> None:
    """Show what changed between two saved reports."""
    format = chosen_format(format, as_json, destination, _FORMATS)
    refuse_to_overwrite(destination, old, new)
    changes = compare(store.load(old), store.load(new))
    ending = outcome(changes.new, fail_on, changes)
    if ending.status == ExitStatus.OK and not changes.shared:
        ending = Outcome(ExitStatus.BAD_INPUT, "the reports share no judged case")
    if format == "table":
        output.show(rendering.lines(changes) + last_line(rendering.totals(changes), ending), destination)
    else:
        output.write((rendering.as_json if format == "json" else rendering.as_markdown)(changes), destination)
    raise Exit(ending.status)
