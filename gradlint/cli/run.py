"""`gradlint run`: audit the training steps of an unmodified script."""

from __future__ import annotations

import os
import signal
import sys
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from gradlint.audit import script
from gradlint.audit.settings import Settings, Stop
from gradlint.cli import options, output, printing
from gradlint.cli.exits import ExitStatus, FailOn, Outcome, outcome
from gradlint.errors import InputError, first_line
from gradlint.report import wording
from gradlint.report.display import Report
from gradlint.report.formats import json, layout
from gradlint.scan.config import values

if TYPE_CHECKING:
    from gradlint.audit.session import Watcher

# Whatever follows the script's name is the script's.
CONTEXT = {"allow_interspersed_args": False}


class _Terminated(KeyboardInterrupt):
    pass


def _terminate(process: int, number: int, frame: object) -> None:
    if os.getpid() == process:
        raise _Terminated
    # A child that the script forked has no report to save.
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _audited(
    target: str, arguments: list[str], module: bool, fix: bool, settings: Settings
) -> tuple[Report | None, int]:
    """Runs the script. Returns the report, or None if it never imported torch, and the script's own exit status."""
    watchers: list[Watcher] = []
    process, status = os.getpid(), 0
    blocks = ExitStack()

    def start() -> None:
        try:
            from gradlint.audit.session import Watcher
            from gradlint.fixes.patch import patch

            if fix:
                blocks.enter_context(patch())
            watchers.append(blocks.enter_context(Watcher(settings)))
        except Exception as error:
            if fix:  # the script must not seem to have run on the fixed kernels
                raise
            output.say(f"warning: the script runs unwatched, since gradlint failed: {first_line(error)}")

    handler = signal.signal(signal.SIGTERM, partial(_terminate, process))
    try:
        with blocks, script.once_torch_is_imported(start):
            script.run_main(target, arguments, module)
    except Stop:
        output.say(f"stopped the script after {wording.count(settings.steps or 0, 'step')}")
    except KeyboardInterrupt as error:
        status = 128 + signal.SIGTERM if isinstance(error, _Terminated) else ExitStatus.INTERRUPTED
    except BaseException as error:
        status = script.exit_status(error)
    finally:
        signal.signal(signal.SIGTERM, handler)
    if os.getpid() != process:  # a child that the script forked
        raise typer.Exit(status)
    return watchers[0].report if watchers else None, status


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
    ignore: Annotated[list[str] | None, Option(metavar="OP,..", help="Ops or Functions not to judge.")] = None,
    fix: Annotated[bool, Option("--fix", help="Run the script on the fixed kernels.")] = False,
    save_tensors: Annotated[bool, Option("--save-tensors", help="Save the tensors behind each finding.")] = False,
    fail_on: options.Threshold = FailOn.fail,
    verbose: options.Verbose = 0,
) -> None:
    """Audit a training script: check the ops and optimizer steps that it runs, on its own tensors."""
    from gradlint.scan.fleet import World, gather

    ignored = tuple(values.split(ignore)) if ignore else ()
    settings = Settings(every, tuple(at or ()), budget, memory, ignored, save_tensors, steps)
    if not module and not os.access(target, os.R_OK):
        raise InputError(f"{target}: {'cannot read it' if os.path.exists(target) else 'no such script'}")
    if out and (out.is_dir() or not out.parent.is_dir()):
        raise InputError(f"{out}: {'is a folder' if out.is_dir() else 'its folder does not exist'}")
    folder, streams = os.getcwd(), (sys.stdout, sys.stderr)
    own, status = _audited(target, arguments or [], module, fix, settings)
    # The report goes where the command was started, and the script's exit handlers run where it ended.
    with suppress(OSError):
        context.call_on_close(partial(os.chdir, os.getcwd()))
    os.chdir(folder)
    with suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()
    sys.stdout, sys.stderr = streams
    if own is None:
        output.say("nothing was judged: the script did not import torch")
        raise typer.Exit(status or ExitStatus.BAD_INPUT)

    # A rank that failed must not wait for the others, which may be waiting for it.
    cut_short = own.partial or bool(status and World.current())
    report = gather(own.model_copy(update={"command": wording.shell(*context.obj), "partial": cut_short}))
    if report is None:
        raise typer.Exit(status)
    output.save(report)
    ending = Outcome(status, "the script's own") if status else outcome(report, fail_on)
    lines = printing.table_lines(report, verbose, None, printing.last_line(wording.totals(report), ending))
    if out:
        print(layout.text(lines), file=sys.stderr)
        output.write(json.render(report), out)
    else:
        output.show(lines)
    raise typer.Exit(ending.status)
