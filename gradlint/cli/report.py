"""`gradlint report`."""

from importlib import import_module
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit

from gradlint.cli import options, output, printing
from gradlint.cli.exits import ExitStatus, FailOn, outcome
from gradlint.cli.formats import SUFFIXES, Output, chosen_format, format_option, refuse_to_overwrite
from gradlint.errors import InputError
from gradlint.report import store, summary, wording
from gradlint.report.baseline.compare import Changes, compare
from gradlint.report.display import Report
from gradlint.report.formats import diff, junit, layout, markdown
from gradlint.scan.config import file, values


def _selected(report: Report, texts: list[str]) -> Report:
    """A result is selected by its probe, or in an audit by its op or step rule too."""
    present = summary.distinct(name for result in report.results for name in (result.op, result.probe))
    with values.at("--select, in this report"):
        names = {values.choice("probe", text, present) for text in values.split(texts)}
    return report.model_copy(update={"results": tuple(r for r in report.results if names & {r.op, r.probe})})


def _rendered(report: Report, format: str, changes: Changes | None) -> str:
    if changes is None:
        # Each format is the module of that name.
        return import_module(f"gradlint.report.formats.{format}").render(report)
    return (
        junit.render(report, changes)
        if format == "junit"
        else f"{diff.as_markdown(changes)}\n{markdown.render(report)}"
    )


def report(
    context: Context,
    path: Annotated[Path | None, Argument(metavar="[FILE]", help="A JSON report. [default: the latest run]")] = None,
    format: Annotated[str | None, format_option(list(SUFFIXES))] = None,
    as_json: options.Json = False,
    destination: Output = None,
    select: options.Select = None,
    baseline: options.Baseline = None,
    fail_on: options.Threshold = FailOn.never,
    verbose: options.Verbose = 0,
) -> None:
    """Show the latest run, or a saved one, in any format."""
    format = chosen_format(format, as_json, destination, list(SUFFIXES))
    if baseline and format in ("json", "html"):
        raise InputError(f"--baseline works with table, markdown and junit, not {format}; see also `gradlint diff`")
    path = path or next(iter(store.saved()), None)
    refuse_to_overwrite(destination, path, baseline)
    accepted = printing.load_baseline(baseline)
    if path is None:
        output.say("no run is saved in this folder, so the default scan runs first")
    shown = store.load(path) if path else printing.scan_and_save(file.profile("default"), context.obj)
    shown = _selected(shown, select) if select else shown
    changes = compare(accepted, shown) if accepted else None
    if format == "table":
        ending = layout.paragraph(wording.verdict(shown), style="bold")
        output.show(printing.table_lines(shown, verbose, changes, ending), destination)
    else:
        output.write(_rendered(shown, format, changes), destination)
    # Showing a saved run has succeeded whatever it holds, unless the user asks for a gate.
    gated = fail_on is not FailOn.never or path is None
    raise Exit(outcome(shown, fail_on, changes).status if gated else ExitStatus.OK)
