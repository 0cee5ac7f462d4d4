"""Lets the parent process talk to one worker, and stop it."""

from __future__ import annotations

import os
import signal
import threading
from collections import deque
from contextlib import suppress
from queue import SimpleQueue

from gradlint.results import Case, Record
from gradlint.scan.runner.clock import Clock
from gradlint.scan.runner.launcher import STARTUP_SECONDS, Process
from gradlint.scan.runner.messages import Setup

_LOG_TAIL = 2000


class WorkerHandle:
    """Puts each line that the worker writes on `events`, with this handle. An empty line means that it has exited."""

    def __init__(self, process: Process, setup: Setup, events: SimpleQueue[tuple[WorkerHandle, bytes]]) -> None:
        self.pid = process.pid
        self.ready = False
        # The clock runs while the parent waits for an answer.
        self.clock: Clock | None = Clock(STARTUP_SECONDS, [self.pid])
        # The cases assigned to this worker. While the clock runs, it is examining the first.
        self.cases: deque[Case] = deque()
        # The last case that it finished, and how many it has.
        self.previous: Case | None = None
        self.examined = 0
        self._process = process
        self._printed = 0
        threading.Thread(target=self._listen, args=(events,), daemon=True).start()
        self.send(setup)

    def _listen(self, events: SimpleQueue[tuple[WorkerHandle, bytes]]) -> None:
        with suppress(OSError), self._process.replies as replies:
            for line in replies:
                if line.endswith(b"\n"):
                    events.put((self, line))
        events.put((self, b""))

    def send(self, message: Record) -> None:
        self._printed = os.fstat(self._process.log.fileno()).st_size
        # A dead worker is noticed where its replies end.
        with suppress(OSError):
            self._process.requests.write(message.model_dump_json().encode() + b"\n")
            self._process.requests.flush()

    def stop(self) -> str:
        """Ends the worker. Returns how it ended, with the last line that it printed since the last request."""
        status = self._process.reap()
        with suppress(OSError):
            self._process.requests.close()
        with self._process.log as log:
            log.seek(max(self._printed, log.seek(0, os.SEEK_END) - _LOG_TAIL))
            lines = log.read().decode(errors="replace").strip().splitlines()
        return _ending(status) + (f" after printing {lines[-1].strip()!r}" if lines else "")


def _ending(status: int) -> str:
    # Windows has no signals, and reports a crash as an NTSTATUS code.
    if status >= 0xC0000000:
        return f"crashed (status 0x{status:X})"
    if status >= 0:
        return f"exited with status {status}"
    if status == -signal.SIGKILL:
        return "was killed (SIGKILL, which is what the system sends when memory runs out)"
    return f"crashed ({signal.strsignal(-status)})"
