"""Shows how far a scan or a sweep has come, on stderr: as a bar in a terminal, and as a line a minute in a log."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from gradlint.report import wording
from gradlint.results import Result

LOG_SECONDS = 60.0
# An estimate from less than this is mostly the time that workers take to start.
_SETTLING_SECONDS = 3.0


def say(message: str) -> None:
    with suppress(OSError, ValueError):
        print(f"gradlint: {wording.printable(message)}", file=sys.stderr, flush=True)


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(round(seconds), 1)} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


class _Tally:
    def __init__(self, total: int) -> None:
        self.total, self.done, self.findings = total, 0, 0
        self._started = time.monotonic()

    def add(self, result: Result) -> None:
        # A crash that no case repeats is a result beyond the total.
        self.done = min(self.done + 1, self.total)
        self.findings += result.is_finding

    def outlook(self) -> str:
        """Returns the findings so far, and the time that is left at the mean rate so far."""
        found, elapsed = wording.count(self.findings, "finding"), time.monotonic() - self._started
        if elapsed < _SETTLING_SECONDS or self.done == self.total:
            return found
        return f"{found}, about {_duration(elapsed * (self.total - self.done) / self.done)} left"


def _logging(tally: _Tally) -> Callable[[Result], None]:
    logged = time.monotonic()

    def on_result(result: Result) -> None:
        nonlocal logged
        tally.add(result)
        if time.monotonic() - logged >= LOG_SECONDS:
            logged = time.monotonic()
            say(f"{tally.done:,} of {tally.total:,} cases, {tally.outlook()}")

    return on_result


@contextmanager
def progress(total: int) -> Iterator[Callable[[Result], None]]:
    """Yields the function to call with each result."""
    tally = _Tally(total)
    if not sys.stderr.isatty():
        yield _logging(tally)
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = BarColumn(24), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("starting", total=total)

        def on_result(result: Result) -> None:
            tally.add(result)
            bar.update(task, completed=tally.done, description=tally.outlook())

        yield on_result
