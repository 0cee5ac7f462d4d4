"""Starts the workers of one device, receives their replies and enforces their time limits."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from pydantic import ValidationError

from gradlint.errors import InputError
from gradlint.scan.opinfo.messages import Answer, ListCases, PrintSample
from gradlint.scan.runner.clock import TICK, Clock
from gradlint.scan.runner.launcher import STARTUP_SECONDS, Launcher
from gradlint.scan.runner.messages import Question, Ready, Reply, Setup
from gradlint.scan.runner.worker_handle import WorkerHandle


class StartupError(InputError):
    """A worker ended before it was ready for a case."""


@dataclass(frozen=True)
class WorkerDeath:
    """A worker has exited or hung, and has been cleaned up."""

    # Completes "The worker ...".
    how: str
    hung: bool = False


class WorkerPool:
    def __init__(self, setup: Setup) -> None:
        self.workers: list[WorkerHandle] = []
        # Another thread sets this to interrupt the one that listens.
        self.interrupted = False
        self._ready: Ready | None = None
        # Why the first worker could not start.
        self._failure: StartupError | None = None
        self._setup = setup
        self._events: SimpleQueue[tuple[WorkerHandle, bytes]] = SimpleQueue()
        self._launcher: Launcher | None = None

    def warm_up(self) -> None:
        """Starts the import of torch without waiting for it."""
        self._launcher = self._launcher or Launcher()
        if not self._launcher.forks and not self.workers:
            self.add()

    @property
    def ready(self) -> Ready:
        """The first worker's description of itself and its device. Reading it starts a worker if none has run."""
        if not self._ready and not self._failure:
            try:
                self.ensure_workers(1)
            except StartupError as error:
                self._failure = error
        if not self._ready:
            assert self._failure
            raise self._failure
        return self._ready

    def add(self) -> WorkerHandle:
        self._launcher = self._launcher or Launcher()
        self.workers.append(WorkerHandle(self._launcher.start(), self._setup, self._events))
        return self.workers[-1]

    def remove(self, worker: WorkerHandle) -> str:
        self.workers.remove(worker)
        return worker.stop()

    def stop_all(self) -> None:
        while self.workers:
            self.remove(self.workers[-1])

    def ensure_workers(self, count: int) -> list[WorkerHandle]:
        """Starts or stops workers until exactly `count` are ready. No worker may be examining a case."""
        while len(self.workers) > count:
            self.remove(self.workers[-1])
        while len(self.workers) < count or not all(worker.ready for worker in self.workers):
            if len(self.workers) < count:
                self.add()
            else:
                self.listen()
        return list(self.workers)

    def ask(self, question: ListCases | PrintSample) -> Answer:
        """Returns a worker's answer, or raises InputError. No worker may be examining a case."""
        (worker,) = self.ensure_workers(1)
        worker.send(Question(about_opinfo=question))
        clock = Clock(STARTUP_SECONDS, [worker.pid])
        while not clock.expired():
            try:
                sender, line = self._events.get(timeout=TICK / 2)
            except Empty:
                continue
            if sender is not worker:
                continue
            if not line:
                raise InputError(f"the worker that was reading OpInfo {self.remove(worker)}")
            answer = Answer.model_validate_json(line)
            if answer.refusal:
                raise InputError(answer.refusal)
            return answer
        self.remove(worker)
        raise InputError(f"the worker that was reading OpInfo gave no answer in {STARTUP_SECONDS:g} s")

    def listen(self) -> tuple[WorkerHandle, Reply | WorkerDeath] | None:
        """Returns the next reply or death of a worker, or None after a short wait. Raises StartupError."""
        if self.interrupted:
            raise KeyboardInterrupt
        for worker in self.workers:
            if worker.clock and worker.clock.expired() and self._events.empty():
                self.remove(worker)
                return self._lost(worker, WorkerDeath(f"gave no answer in {worker.clock.limit:g} s", hung=True))
        try:
            worker, line = self._events.get(timeout=TICK / 2)
        except Empty:
            return None
        if worker not in self.workers:
            return None
        # A worker with corrupted memory may write anything.
        with suppress(ValidationError):
            if worker.ready:
                return worker, Reply.model_validate_json(line)
            self._welcome(worker, Ready.model_validate_json(line))
            return None
        if line and not worker.ready:
            # A spawned worker's imports printed this, before it took over its streams.
            return None
        return self._lost(worker, WorkerDeath(self.remove(worker)))

    def _welcome(self, worker: WorkerHandle, ready: Ready) -> None:
        if ready.refusal:
            self.remove(worker)
            raise StartupError(ready.refusal)
        worker.ready, worker.clock = True, None
        self._ready = self._ready or ready

    def _lost(self, worker: WorkerHandle, death: WorkerDeath) -> tuple[WorkerHandle, WorkerDeath]:
        if not worker.ready:
            raise StartupError(f"a worker could not start: it {death.how}")
        return worker, death

    def close(self) -> None:
        if self._launcher:
            self._launcher.close()
            self._launcher = None
        self.stop_all()
