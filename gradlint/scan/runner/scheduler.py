"""Spreads cases that need one process over the workers."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator

from gradlint.device.backends import row_named
from gradlint.results import Case, Result
from gradlint.scan.runner.clock import Clock
from gradlint.scan.runner.messages import Reply, Request
from gradlint.scan.runner.outcomes import Limits, stray_crash, unjudged
from gradlint.scan.runner.worker_handle import WorkerHandle
from gradlint.scan.runner.worker_pool import StartupError, WorkerDeath, WorkerPool

# Where a backend keeps what it compiles for each shape, a worker is replaced after this many cases.
CASES_PER_WORKER = 500


class Scheduler:
    """Gives each batch of cases to one worker, in order."""

    def __init__(self, pool: WorkerPool, limits: Limits, width: int, batches: Iterable[Iterable[Case]]) -> None:
        self._pool, self._limits, self._width = pool, limits, width
        self._waiting = deque(map(deque, batches))
        # Cases that crashed a used worker wait here for a fresh one, each with the result to add if it then survives.
        self._suspects: deque[tuple[deque[Case], Result]] = deque()
        self._retrying: dict[WorkerHandle, Result] = {}
        self._done: deque[Result] = deque()

    def __iter__(self) -> Iterator[Result]:
        while True:
            # Workers get their next case before the caller gets the last result.
            self._dispatch()
            while self._done:
                yield self._done.popleft()
            if not (self._waiting or self._suspects or any(worker.cases for worker in self._pool.workers)):
                return
            try:
                if event := self._pool.listen():
                    self._settle(*event)
            except StartupError as error:
                self._narrow(error)

    def _dispatch(self) -> None:
        workers = self._pool.workers
        for worker in list(workers):
            if worker.ready and not worker.clock:
                self._feed(worker)
        wanted = len(self._waiting) + len(self._suspects) + sum(bool(worker.cases) for worker in workers)
        while len(workers) < min(self._width, wanted):
            self._pool.add()

    def _is_worn(self, worker: WorkerHandle) -> bool:
        environment = self._pool.ready.environment
        assert environment and environment.backend
        return worker.examined >= CASES_PER_WORKER and row_named(environment.backend).caches_by_shape

    def _feed(self, worker: WorkerHandle) -> None:
        if not worker.cases and self._is_worn(worker):
            self._pool.remove(worker)
            return
        if self._suspects and not worker.cases:
            if not worker.previous:
                worker.cases, self._retrying[worker] = self._suspects.popleft()
            elif all(other.ready for other in self._pool.workers):
                self._pool.remove(worker)
                return
        while worker.cases or (self._waiting and self._pool.workers.index(worker) < self._width):
            worker.cases = worker.cases or self._waiting.popleft()
            if worker not in self._retrying and (skipped := self._limits.given_up(worker.cases[0])):
                worker.cases.popleft()
                self._done.append(skipped)
                continue
            worker.clock = Clock(self._limits.seconds(worker.cases[0]), [worker.pid])
            worker.send(Request(case=worker.cases[0]))
            return

    def _settle(self, worker: WorkerHandle, outcome: Reply | WorkerDeath) -> None:
        clock, worker.clock = worker.clock, None
        stray = self._retrying.pop(worker, None)
        if clock and isinstance(outcome, Reply):
            worker.previous = worker.cases.popleft()
            worker.examined += 1
            self._done.append(outcome.result)
            if outcome.usable:
                self._limits.survived(outcome.result)
                self._done.extend([stray] if stray else [])
                return
            self._limits.cost_a_worker(outcome.result)
            self._pool.remove(worker)
        elif clock and isinstance(outcome, WorkerDeath):
            if worker.previous and not outcome.hung:
                self._suspects.append((worker.cases, stray_crash(worker.cases[0], worker.previous, outcome)))
                return
            self._done.append(self._limits.lost(worker.cases.popleft(), outcome, clock.elapsed))
        if worker.cases:
            self._waiting.appendleft(worker.cases)

    def _narrow(self, error: StartupError) -> None:
        """Uses one worker fewer, as a GPU in exclusive mode or short of memory needs.

        With none left, cases are errors.
        """
        self._width -= 1
        if self._width < 1:
            batches = [*self._waiting, *(cases for cases, _ in self._suspects)]
            self._done.extend(unjudged(case, str(error)) for cases in batches for case in cases)
            self._waiting.clear()
            self._suspects.clear()
