"""Results go to stdout, and everything else to stderr."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from gradlint import files
from gradlint.errors import InputError
from gradlint.report import store
from gradlint.report.display import Report
from gradlint.report.formats import layout
from gradlint.report.progress import say

__all__ = ["save", "say", "show", "write"]


def write(text: str, path: Path | None = None, encoding: str = "utf-8") -> None:
    """Writes to `path`, or else to stdout. A reader that has closed the pipe does not change the exit status."""
    if path is not None and str(path) != "-":
        return files.write(path, text)
    try:
        sys.stdout.flush()
        sys.stdout.buffer.write(text.encode(encoding, "backslashreplace"))
        sys.stdout.buffer.flush()
    except OSError as error:
        # Python flushes stdout again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        # Windows reports a closed pipe as an invalid argument.
        if not (isinstance(error, BrokenPipeError) or (os.name == "nt" and error.errno == errno.EINVAL)):
            raise InputError(f"cannot write to stdout: {error.strerror}") from None
    return None


def show(lines: Sequence[layout.Line], path: Path | None = None) -> None:
    """Writes styled lines in the terminal's encoding, and in colour where the terminal has it."""
    from rich.console import Console
    from rich.segment import Segments

    console = Console()
    if path is not None or console.color_system is None:
        text = layout.text(lines) + "\n"
    else:
        with console.capture() as captured:
            console.print(Segments(layout.segments(lines)), soft_wrap=True, end="")
        text = captured.get()
    write(text, path, console.encoding)


def save(report: Report) -> None:
    """Saves the report. A failure is only a warning, so that the results are still printed."""
    try:
        store.save(report)
    except InputError as error:
        say(f"warning: this run was not saved: {error}")
