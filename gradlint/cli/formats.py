"""Chooses the format and the destination for `report` and `diff`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from gradlint.errors import InputError
from gradlint.scan.config import values

SUFFIXES = {"table": ".txt", "json": ".json", "markdown": ".md", "junit": ".xml", "html": ".html"}

Output = Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Write here, and not to stdout.")]


def format_option(valid: Sequence[str]) -> Any:
    text = f"{', '.join(valid)}. [default: from the suffix of -o, else table]"
    return Option(metavar="F", autocompletion=lambda: list(valid), help=text)


def chosen_format(name: str | None, as_json: bool, path: Path | None, valid: Sequence[str]) -> str:
    by_suffix = {SUFFIXES[known]: known for known in valid}
    if name is None:
        return "json" if as_json else by_suffix.get(path.suffix.lower() if path else "", "table")
    with values.at("--format"):
        name = values.choice("format", by_suffix.get(f".{values.plain(name)}", name), valid)
    if as_json and name != "json":
        raise InputError(f"give --json or --format {name}, not both")
    return name


def refuse_to_overwrite(path: Path | None, *reports: Path | None) -> None:
    if path and path.is_file() and any(report and report.is_file() and path.samefile(report) for report in reports):
        raise InputError(f"{path}: -o would overwrite a report that is being read")
