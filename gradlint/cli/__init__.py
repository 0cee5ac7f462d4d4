"""The `gradlint` command. Each file here parses, calls and prints; none imports torch."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Annotated

import typer

from gradlint.cli import diff, explain, listing, output, probe, report, repro, run, scan, selftest
from gradlint.cli.exits import ExitStatus
from gradlint.errors import InputError

# Typer exports no name for the base of its usage errors.
_UsageError: type[typer.BadParameter] = typer.BadParameter.__bases__[0]

app = typer.Typer(
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit status: 0 ok, 1 a case failed, 2 bad input or nothing judged, 3 nothing failed, but part of "
    "what was asked went unjudged or unconfirmed, 130 interrupted.",
)
app.command()(scan.scan)
app.add_typer(probe.app, name="probe")
app.command(context_settings=run.CONTEXT)(run.run)
app.command()(report.report)
app.command()(repro.repro)
app.command()(explain.explain)
app.command()(diff.diff)
app.command("list")(listing.list_probes)
app.command()(selftest.selftest)


def _installed_version() -> str:
    try:
        return version("torch-gradlint")
    except PackageNotFoundError:
        raise InputError("gradlint is not installed: run `pip install .` in its checkout") from None


def _print_version(asked: bool) -> None:
    if asked:
        output.write(f"gradlint {_installed_version()}\n")
        raise typer.Exit


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """Find out whether PyTorch computes gradients correctly on your device. Start with `gradlint scan`."""
    if context.invoked_subcommand is None:
        typer.echo(context.get_help(), err=True)
        raise typer.Exit(ExitStatus.BAD_INPUT)
    # Records hold no reference cycles, and the collector's search among them takes twice as long as making them.
    # `run` leaves the collector alone, since the process belongs to the user's script.
    if context.invoked_subcommand != "run":
        gc.set_threshold(1_000_000)


def main(args: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status. Bad usage and bad input get one line on stderr."""
    args = list(sys.argv[1:] if args is None else args)
    # A stream that the shell has closed, as `2>&-` does, is None.
    sys.stdout, sys.stderr = (stream or open(os.devnull, "w") for stream in (sys.stdout, sys.stderr))  # noqa: SIM115
    thresholds = gc.get_threshold()
    try:
        _installed_version()
        return int(app(args, prog_name="gradlint", standalone_mode=False, obj=args) or ExitStatus.OK)
    except InputError as error:
        output.say(f"error: {error}")
    except _UsageError as error:
        output.say(f"error: {error.format_message()}")
    except OSError as error:
        # Typer prints help by itself, and status 1 would say that a case failed.
        with suppress(InputError):
            output.write("")
        output.say(f"error: {error}")
    finally:
        gc.set_threshold(*thresholds)
    return ExitStatus.BAD_INPUT
