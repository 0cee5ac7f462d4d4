"""`gradlint report`."""

from importlib import import_module
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

from gradlint.cli import measuring, options, output
from gradlint.cli.exits import ExitStatus, FailOn, outcome
from gradlint.config import file, values
from gradlint.errors import InputError
from gradlint.report import store, summary, table
from gradlint.results import Report

# Each format is the module of that name in gradlint.report, and has this suffix.
FORMATS = {"table": ".txt", "json": ".json", "markdown": ".md", "junit": ".xml", "html": ".html"}

Output = Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Write here, and not to stdout.")]
_FORMAT_HELP = "[default: from the suffix of -o, else table]"


def chosen_format(name: str | None, as_json: bool, path: Path | None, valid: list[str]) -> str:
    if name is None:
        by_suffix = {FORMATS[known]: known for known in valid}
        return "json" if as_json else by_suffix.get(path.suffix.lower() if path else "", "table")
    with values.at("--format"):
        name = values.choice("format", "markdown" if values.plain(name) == "md" else name, valid)
    if as_json and name != "json":
        raise InputError(f"give --json or --format {name}, not both")
    return name


def refuse_to_overwrite(path: Path | None, *reports: Path) -> None:
    if path and path.is_file() and any(report.is_file() and path.samefile(report) for report in reports):
        raise InputError(f"{path}: -o would overwrite the report that is being read")


def _selected(report: Report, texts: list[str]) -> Report:
    present = summary.distinct(map(summary.subject, report.results))
    with values.at("--select"):
        names = {values.choice("probe", text, present) for text in values.split(texts)}
    return report.model_copy(update={"results": tuple(r for r in report.results if summary.subject(r) in names)})


def report(
    context: Context,
    path: Annotated[Path | None, Argument(metavar="[FILE]", help="A JSON report. [default: the latest run]")] = None,
    format: Annotated[
        str | None, Option(metavar="|".join(FORMATS), autocompletion=lambda: list(FORMATS), help=_FORMAT_HELP)
    ] = None,
    as_json: options.Json = False,
    destination: Output = None,
    select: options.Select = None,
    fail_on: options.Threshold = FailOn.never,
    verbose: options.Verbose = 0,
) -> None:
    """Show the latest run, or a saved one, in any format."""
    format = chosen_format(format, as_json, destination, list(FORMATS))
    if path := path or next(iter(store.saved()), None):
        refuse_to_overwrite(destination, path)
        shown = store.load(path)
    else:
        output.say("no run is saved in this folder, so the default scan runs first")
        shown = measuring.measure(file.profile("default"), context.obj)
    shown = _selected(shown, select) if select else shown
    if format == "table":
        output.show(table.lines(shown, verbose), destination)
    else:
        output.write(import_module(f"gradlint.report.{format}").render(shown), destination)
    # Showing a saved run has succeeded whatever it holds, unless the user asks for a gate.
    if fail_on is not FailOn.never or (path is None and (shown.partial or not shown.judged)):
        raise Exit(outcome(shown, fail_on)[0])
    raise Exit(ExitStatus.OK)
