"""`gradlint run`: audit the training steps of an unmodified script."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer
from typer import Argument, Option

from gradlint.audit.settings import Settings
from gradlint.cli import options, output, printing
from gradlint.cli.exits import ExitStatus, FailOn, Outcome, outcome
from gradlint.cli.formats import refuse_to_overwrite
from gradlint.errors import InputError
from gradlint.report import wording
from gradlint.report.baseline.compare import compare
from gradlint.report.display import Report
from gradlint.report.formats import json, layout
from gradlint.scan.config import values

if TYPE_CHECKING:
    from gradlint.audit.processes.main_process import Ending

# Whatever follows the script's name is the script's.
CONTEXT = {"allow_interspersed_args": False}


@contextmanager
def _as_started(folder: str, stdout: TextIO, stderr: TextIO) -> Iterator[None]:
    """Goes back to the command's own folder and streams. The script's exit handlers get the script's again."""
    with ExitStack() as stack:
        with suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()
        with suppress(OSError):
            stack.callback(os.chdir, os.getcwd())
        with suppress(OSError):
            os.chdir(folder)
        stack.enter_context(redirect_stdout(stdout))
        stack.enter_context(redirect_stderr(stderr))
        yield


def _load_baseline(path: Path | None) -> Report | None:
    baseline = printing.load_baseline(path)
    if baseline and baseline.coverage is None:
        raise InputError(f"{path}: not a report of `gradlint run` or `watch()`, so it cannot be the baseline of one")
    return baseline


def run(
    context: typer.Context,
    target: Annotated[str, Argument(metavar="SCRIPT", help="The script, or with -m the module.")],
    arguments: Annotated[list[str] | None, Argument(metavar="[ARGS]...", help="Passed to the script.")] = None,
    module: Annotated[bool, Option("-m", "--module", help="SCRIPT is a module, as in python -m.")] = False,
    out: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="Write the JSON report here too.")
    ] = None,
    steps: Annotated[int | None, Option(metavar="N", min=1, help="Stop the script after N optimizer steps.")] = None,
    every: Annotated[int, Option(metavar="N", min=1, help="Check again on every Nth step.")] = Settings.every,
    at: Annotated[list[int] | None, Option(metavar="N", min=1, help="Check step N too.")] = None,
    budget: Annotated[float, Option(metavar="X", help="Time for checks on a step, in plain steps.")] = Settings.budget,
    memory: Annotated[int, Option(metavar="MIB", min=1, help="Host memory for checks.")] = Settings.memory,
    ignore: Annotated[list[str] | None, Option(metavar="NAME,..", help="Ops or step rules not to judge.")] = None,
    references: Annotated[
        Path | None, Option(metavar="FILE", help="A Python file whose REFERENCES has formulas for Functions.")
    ] = None,
    baseline: options.Baseline = None,
    fix: Annotated[bool, Option("--fix", help="Run the script with the fixed kernels and the known cures.")] = False,
    save_tensors: Annotated[bool, Option("--save-tensors", help="Save the tensors behind each finding.")] = False,
    fail_on: options.AuditThreshold = FailOn.fail,
    verbose: options.Verbose = 0,
) -> None:
    """Audit a training script: check the ops and optimizer steps that it runs, on its own tensors."""
    from gradlint.audit.processes.main_process import MainProcess

    if fail_on is FailOn.new:
        raise InputError("--fail-on new is for scans; to accept the findings of an earlier audit, use --baseline")
    ignored = tuple(values.split(ignore)) if ignore else ()
    formulas = references and references.absolute()
    settings = Settings(every, tuple(at or ()), budget, memory, ignored, save_tensors, steps, references_file=formulas)
    if not module and not os.access(target, os.R_OK):
        raise InputError(f"{target}: {'cannot read it' if os.path.exists(target) else 'no such script'}")
    if out and (out.is_dir() or not out.parent.is_dir()):
        raise InputError(f"{out}: {'is a folder' if out.is_dir() else 'its folder does not exist'}")
    refuse_to_overwrite(out, baseline)
    accepted = _load_baseline(baseline)
    start = os.getcwd(), sys.stdout, sys.stderr

    def show(report: Report, script_status: int) -> int:
        output.save(report)
        changes = compare(accepted, report) if accepted else None
        ending = Outcome(script_status, "the script's own") if script_status else outcome(report, fail_on, changes)
        lines = printing.table_lines(report, verbose, changes, printing.last_line(wording.totals(report), ending))
        if out:
            with suppress(OSError, ValueError):  # After a hangup there is no terminal, and the file is still wanted.
                print(layout.text(lines), file=sys.stderr, flush=True)
            output.write(json.render(report), out)
        else:
            output.show(lines)
        return ending.status

    def conclude(report: Report | None, ending: Ending) -> int:
        with _as_started(*start):
            if ending.stopped:
                output.say(f"stopped the script after {wording.count(steps or 0, 'step')}")
            if report is None:
                output.say("nothing was judged: the script did not import torch, and no Python child was seen to train")
                return ending.status or ExitStatus.BAD_INPUT
            try:
                return show(report.model_copy(update={"command": wording.shell(*context.obj)}), ending.status)
            except InputError as error:
                # Under `os._exit` no caller is left to print it.
                output.say(f"error: {error}")
                return ending.status or ExitStatus.BAD_INPUT

    raise typer.Exit(MainProcess(settings, fix, context.obj, conclude).run(target, arguments or [], module))
