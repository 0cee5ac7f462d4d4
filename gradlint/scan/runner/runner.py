"""Runs cases on one device, and collects their results in a report."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timezone

import psutil

from gradlint.report.display import Report
from gradlint.results import Case, Environment, Flags, Result
from gradlint.scan.runner.interrupts import sigterm_interrupts
from gradlint.scan.runner.messages import Ready, Setup
from gradlint.scan.runner.order import breadth_first
from gradlint.scan.runner.outcomes import Limits
from gradlint.scan.runner.ranks import run_on_local_ranks
from gradlint.scan.runner.scheduler import Scheduler
from gradlint.scan.runner.worker_pool import WorkerPool

DEFAULT_TIMEOUT = 120.0
_MOST_WORKERS = 8
# The host memory that one worker is allowed for.
_WORKER_BYTES = 1 << 30
# A worker on an accelerator holds a context there too. While one uses the device, the others compute references.
_WORKER_DEVICE_BYTES = 4 << 30
_LEAST_DEVICE_WORKERS = 2


def worker_count(ready: Ready, cores: int, host_memory: int) -> int:
    """Returns how many workers one device gets, given its share of the host's cores and free memory."""
    assert ready.environment
    most = _MOST_WORKERS
    if ready.environment.device != "cpu":
        # The driver's threads need a second core, and its libraries a second gigabyte.
        fitting = min(cores // 2, host_memory // (2 * _WORKER_BYTES), (ready.free_memory or 0) // _WORKER_DEVICE_BYTES)
        most = min(most, max(fitting, _LEAST_DEVICE_WORKERS))
    return max(1, min(most, cores, host_memory // _WORKER_BYTES))


def in_case_order(results: Iterable[Result], cases: Iterable[Case]) -> tuple[Result, ...]:
    places = {(case.id, case.seed): place for place, case in enumerate(cases)}
    return tuple(sorted(results, key=lambda result: places.get((result.id, result.seed), math.inf)))


def stamping(command: str | None) -> Callable[[Report], Report]:
    """Call this when a run starts, and what it returns when the run ends."""
    created, started = datetime.now(timezone.utc).isoformat(timespec="seconds"), time.monotonic()
    return lambda report: report.model_copy(
        update={"command": command, "created": created, "seconds": time.monotonic() - started}
    )


class Runner:
    """Examines cases on one device. Entering it starts the import of torch, and leaving it ends every worker."""

    def __init__(
        self,
        device: str | None = None,
        timeout: float | None = None,
        flags: Flags | None = None,
        *,
        workers: int | None = None,
        local_rank: int = 0,
    ) -> None:
        self.pool = WorkerPool(Setup(device=device, flags=flags or Flags(), local_rank=local_rank))
        self.limits = Limits(timeout or DEFAULT_TIMEOUT)
        self._workers = workers
        # How many runners work on this host at once, each on a device of its own.
        self.runners_on_host = 1

    def __enter__(self) -> Runner:
        self.pool.warm_up()
        return self

    def __exit__(self, *exception: object) -> None:
        self.pool.close()

    @property
    def environment(self) -> Environment:
        """Waits for the first worker. Raises InputError if the device is absent or no worker can start."""
        assert self.pool.ready.environment
        return self.pool.ready.environment

    @property
    def flags(self) -> Mapping[str, object]:
        """The settings in force on the device."""
        return self.environment.flags

    def _width(self) -> int:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        memory, runners = psutil.virtual_memory().available, self.runners_on_host
        return self._workers or worker_count(self.pool.ready, cores // runners, memory // runners)

    def run(self, cases: Sequence[Case]) -> Iterator[Result]:
        """Yields a result for each case as it completes, and one more for each crash that no case repeats."""
        first, rest = breadth_first(case for case in cases if case.ranks == 1)
        try:
            width = self._width()
            # Cases with ranks need all the workers to themselves, so they run together, after the first pass.
            if ranked := [case for case in cases if case.ranks > 1]:
                yield from Scheduler(self.pool, self.limits, width, first)
                yield from run_on_local_ranks(self.pool, self.limits, ranked)
                yield from Scheduler(self.pool, self.limits, width, rest)
            else:
                yield from Scheduler(self.pool, self.limits, width, [*first, *rest])
        except BaseException:
            # Workers may be in the middle of a case. The next run starts new ones.
            self.pool.close()
            raise

    def report(
        self, cases: Sequence[Case], on_result: Callable[[Result], object] | None = None, command: str | None = None
    ) -> Report:
        """Returns the results in the order of `cases`. After Ctrl-C or SIGTERM, the report is partial."""
        stamp = stamping(command)
        results, partial = [], False
        with sigterm_interrupts():
            environment = self.environment
            try:
                for result in self.run(cases):
                    results.append(result)
                    if on_result:
                        on_result(result)
            except KeyboardInterrupt:
                partial = True
        return stamp(Report(environment=environment, results=in_case_order(results, cases), partial=partial))
