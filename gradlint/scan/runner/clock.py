"""Keeps time limits that a busy or suspended machine does not use up."""

from __future__ import annotations

import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

TICK = 0.5
# Processor time is counted in steps of 0.01 s, and a blocked process still takes one now and then.
_IDLE = 0.015
# A starved process gets at most this many times its limit.
_MOST_STRETCH = 10


def _processor_seconds(pids: Iterable[int]) -> float:
    """Returns the processor time of these processes and their descendants, living and dead."""
    total = 0.0
    for pid in pids:
        with suppress(psutil.Error):
            root = psutil.Process(pid)
            total += sum(sum(process.cpu_times()[:4]) for process in (root, *root.children(recursive=True)))
    return total


class Clock:
    """Charges processes for the time that they compute or sit blocked, but not for waiting their turn at a core."""

    def __init__(self, limit: float, pids: Iterable[int]) -> None:
        self.limit = limit
        self._pids = list(pids)
        self._started = self._last = time.monotonic()
        self._used: float | None = None
        self._charged = 0.0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def expired(self) -> bool:
        """Call this at least once a tick. A longer gap means that the caller was suspended, and is not charged."""
        now = time.monotonic()
        if now - self._last >= TICK:
            wall, used = min(now - self._last, 2 * TICK), _processor_seconds(self._pids)
            computed = wall if self._used is None else abs(used - self._used)
            self._charged += wall if computed < _IDLE else min(wall, max(computed, wall / _MOST_STRETCH))
            self._last, self._used = now, used
        return self._charged >= self.limit
