"""Declares the options that several commands share. Values stay text until scan.config reads them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from gradlint.cli.exits import FailOn
from gradlint.probes.registry import installed
from gradlint.scan.config import values
from gradlint.scan.config.model import probe_name, setting


def complete_probe(incomplete: str) -> list[str]:
    return [name for name in installed().probes if name.startswith(incomplete)]


Device = Annotated[
    str | None,
    Option(metavar="D", help="cpu, cuda:1, mps, xla, ... or all. [default: the accelerator, else cpu]"),
]
Dtype = Annotated[list[str] | None, Option(metavar="T,..", help="float32, float16, bfloat16. [default: all]")]
Axes = Annotated[list[str] | None, Option(metavar="A,..", help="none, eager, all, or names from `gradlint list`.")]
Seed = Annotated[str | None, Option(metavar="N", help="The seed that inputs are drawn from. [default: 0]")]
Seeds = Annotated[str | None, Option(metavar="COUNT", help="Run each case on this many seeds, from --seed up.")]
Timeout = Annotated[str | None, Option(metavar="SECONDS", help="The time limit for one case.")]
_THRESHOLD = "The mildest finding that gives exit status 1"
Threshold = Annotated[
    FailOn, Option(case_sensitive=False, help=f"{_THRESHOLD}; or new, for any that stock torch is not known to have.")
]
AuditThreshold = Annotated[FailOn, Option(case_sensitive=False, metavar="<warn|fail|never>", help=f"{_THRESHOLD}.")]
Json = Annotated[bool, Option("--json", help="Print JSON in place of the table.")]
Verbose = Annotated[
    int, Option("--verbose", "-v", count=True, show_default=False, help="Show every case; twice, every tensor.")
]
Baseline = Annotated[Path | None, Option(metavar="FILE", help="A JSON report whose findings are accepted.")]
Select = Annotated[list[str] | None, Option(metavar="P,..", autocompletion=complete_probe, help="Only these probes.")]
Ignore = Annotated[list[str] | None, Option(metavar="P,..", autocompletion=complete_probe, help="Not these probes.")]


def settings(**given: str | list[str] | None) -> dict[str, Any]:
    """Reads the options that were given, as the config keys of the same names."""
    found = {}
    for key, texts in given.items():
        if texts is not None:
            with values.at(f"--{key}"):
                found[key] = setting(key, [texts] if isinstance(texts, str) else texts)
    return found


def probe_names(option: str, texts: Sequence[str] | None) -> list[str]:
    with values.at(option):
        return [probe_name(text) for text in values.split(texts)] if texts else []


def flag(param: str) -> str:
    return "--" + param.replace("_", "-")


def as_typed(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
