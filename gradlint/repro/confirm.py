"""Runs a reproducer in a subprocess, and says whether it agrees with its result."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import psutil

from gradlint import files
from gradlint.device.backends import PACKAGES
from gradlint.errors import Unsupported
from gradlint.repro.script import ALL_RIGHT, SOME_WRONG
from gradlint.results import Cause, Environment, Result
from gradlint.scan.runner.launcher import kill_tree

# Any machine runs this many ranks. A report may ask for thousands.
_MOST_RANKS = 8
# The end of a long message is the part most likely to hold a temporary path or an address.
_MESSAGE_START = 80
_USE_DEVICE = "import sys, {}; import torch; torch.zeros(1, device=sys.argv[1])"


@dataclass(frozen=True)
class Ending:
    """How a script ended."""

    status: int
    stdout: str
    stderr: str


def _run(arguments: list[str], folder: Path, seconds: float) -> Ending:
    """Runs Python. Raises Unsupported if it passes the time limit, or takes most of the memory that is free."""
    deadline, most_memory = time.monotonic() + seconds, 0.8 * psutil.virtual_memory().available
    with TemporaryFile(dir=folder) as stdout, TemporaryFile(dir=folder) as stderr:
        command = [sys.executable, *arguments]
        process = subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr)
        try:
            while process.poll() is None:
                with suppress(psutil.Error):  # a process may end at any moment
                    root = psutil.Process(process.pid)
                    if sum(each.memory_info().rss for each in (root, *root.children(recursive=True))) > most_memory:
                        raise Unsupported("it needs more memory than this machine has free")
                if time.monotonic() > deadline:
                    raise Unsupported(f"it did not end within {seconds:g} s; --run-timeout gives it longer")
                time.sleep(0.05)
        except BaseException:
            kill_tree(process)
            raise
        stdout.seek(0)
        stderr.seek(0)
        return Ending(
            process.returncode, stdout.read().decode(errors="replace"), stderr.read().decode(errors="replace")
        )


def _run_script(script: Path, result: Result, environment: Environment, seconds: float) -> Ending:
    """Runs a script in its own folder. Raises Unsupported, with the reason, if it cannot be run here."""
    if result.ranks > max(_MOST_RANKS, os.cpu_count() or 0):
        raise Unsupported(f"it starts {result.ranks} ranks")
    use_device = _USE_DEVICE.format(PACKAGES.get(environment.device.partition(":")[0], "torch"))
    if environment.device != "cpu" and _run(["-c", use_device, environment.device], script.parent, seconds).status:
        raise Unsupported(f"this machine has no {environment.device}")
    ending = _run([script.name], script.parent, seconds)
    if "No module named 'torchvision'" in ending.stderr:
        raise Unsupported("torchvision is not installed")
    return ending


def _agrees(result: Result, ending: Ending) -> bool:
    lines = ending.stdout.splitlines()
    # The last line counts, and not the status: a device's autograd thread can abort a process that is already exiting.
    if result.status != "error":
        return (ALL_RIGHT if result.status == "pass" else SOME_WRONG) in lines
    if result.cause == Cause.HUNG:
        return "Timeout (" in ending.stderr  # as faulthandler prints it
    if result.cause == Cause.CRASHED:
        # Python's own statuses are 0, 1 and 2. A rank's death reaches the script as a message from torch.
        return ending.status not in (0, 1, 2) or "terminated with signal" in ending.stderr
    return ending.status == 1 and bool(result.message) and result.message[:_MESSAGE_START] in ending.stderr


def disagreement(result: Result, ending: Ending) -> str | None:
    """Returns what the script did instead of agreeing with its result, or None if it agrees."""
    if _agrees(result, ending):
        return None
    if ALL_RIGHT in ending.stdout.splitlines():
        return "it ran to its end and found nothing wrong"
    if SOME_WRONG in ending.stdout.splitlines():
        return "it found a result wrong"
    last_line = ending.stderr.strip().rpartition("\n")[2][:200]
    return f"it broke for a reason of its own ({last_line or f'status {ending.status}'})"


def problem(code: str, result: Result, environment: Environment, seconds: float, *, saved: bool = False) -> str | None:
    """Runs a script's code. Returns None if it agrees with its result, or else a warning that says what to do.

    `saved` says that the script loads the real tensors of a recorded call.
    """
    claim = "agree with the pass" if result.status == "pass" else "show the finding"
    with TemporaryDirectory(prefix="gradlint-", ignore_cleanup_errors=True) as folder:
        script = Path(folder, "repro.py")
        files.write(script, code)
        try:
            ending = _run_script(script, result, environment, seconds)
        except Unsupported as error:
            return f"This script could not be run here: {error}. It may not {claim}, so run it before you share it."
    instead = disagreement(result, ending)
    if instead is None:
        return None
    if ending.stdout and f"torch {environment.torch} on " not in ending.stdout:
        advice = f"The report is from torch {environment.torch}, so try it with that version."
    elif result.call is None:
        advice = "Try --no-shrink, and the machine that the report is from."
    elif saved:
        advice = "The fault may need the state of the whole program."
    else:
        advice = "It may need the real values: use `gradlint run --save-tensors`, then `gradlint repro` again."
    return f"This script did not {claim} when gradlint ran it: {instead}. {advice}"
