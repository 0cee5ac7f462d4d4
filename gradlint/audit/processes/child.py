"""Audits a process that the script started, from the moment that it trains. Until then, it imports little."""

from __future__ import annotations

import atexit
import math
import os
import random
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from gradlint.audit.processes import bootstrap, endings
from gradlint.audit.processes.fix import apply_fixes
from gradlint.audit.processes.plan import Plan
from gradlint.audit.settings import Stop
from gradlint.errors import first_line

if TYPE_CHECKING:
    from gradlint.audit.processes.journal import State
    from gradlint.audit.session import Watcher
    from gradlint.report.display import Report

# A pool ends its idle workers with SIGTERM, so their waiting checks still get this long. Launchers kill after 30 s.
TERMINATION_SECONDS = 10.0


class Child:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._pid = plan, os.getpid()
        # This is its file in the journal, once it has trained.
        self._path: Path | None = None
        self._rank: int | None = None
        self._watcher: Watcher | None = None
        self._reports: list[Report] = []
        self._finishing = threading.RLock()

    def follow(self) -> None:
        """Call this once torch has been imported."""
        if os.getpid() != self._pid:
            return
        if self._plan.options["steps"]:
            endings.handle(endings.STEPS_DONE, self._children_stopped)
        if self._plan.replaced and os.getppid() == self._plan.main_pid:  # It is the script itself.
            self._start()
        else:
            self._wait_for_training()

    def _wait_for_training(self) -> None:
        from gradlint.audit.processes.training_signs import once_training_begins

        once_training_begins(self._start)

    def _children_stopped(self, number: int, frame: object) -> None:
        if not (self._watcher and self._watcher.steps):
            raise Stop

    def _start(self) -> None:
        if not os.path.isdir(self._plan.folder):  # The run has been reported.
            return
        # The program has set its seeds by now, and a library that gradlint imports draws a number as it loads.
        random_state = random.getstate()
        try:
            from gradlint.audit.session import Watcher, current_watcher

            if self._path is None:
                self._path = Path(self._plan.folder, bootstrap.new_entry_name())
                self._save_at_any_ending()
            self._write("training", self._reports)
            if programs_own := current_watcher():
                self._adopt(programs_own)
            else:
                self._watcher = Watcher(self._plan.settings).__enter__()
                self._watcher.give_way = self._give_way
                # If the process is killed, its findings so far survive.
                self._watcher.on_progress = lambda report: self._write("training", [*self._reports, report])
        except Exception as error:
            reason = f"gradlint itself failed on it ({first_line(error)})"
            bootstrap.note_unfollowed(self._plan.to_json(), self._pid, bootstrap.own_command(), reason)
        finally:
            random.setstate(random_state)

    def _give_way(self, programs_own: Watcher) -> None:
        """Ends this audit, because the program enters a `watch` block of its own."""
        assert self._watcher
        self._watcher.end(math.inf)
        self._reports.append(self._watcher.report_so_far())
        self._adopt(programs_own)

    def _adopt(self, programs_own: Watcher) -> None:
        def block_ended(report: Report) -> None:
            self._reports.append(report)
            self._watcher = None
            self._wait_for_training()

        self._watcher, programs_own.on_report = programs_own, block_ended

    def _write(self, state: State, reports: list[Report]) -> None:
        from gradlint.audit.processes import journal

        assert self._path
        # By the end, the program may have left its process group.
        self._rank = self._rank if (rank := journal.own_rank()) is None else rank
        journal.write(self._path, journal.own_entry(state, tuple(reports), self._rank))

    def _save_at_any_ending(self) -> None:
        import torch

        # A signal can arrive inside compiled code, and the compiler would then trace its handler.
        finish = torch.compiler.disable(self._finish)

        def terminated(number: int, frame: object) -> None:
            try:
                finish(TERMINATION_SECONDS)
            finally:
                endings.die_of(number)

        def before_exit(status: int) -> int:
            finish(math.inf)
            return status

        atexit.register(finish, math.inf)
        endings.handle(endings.TERMINATING, terminated)
        endings.intercept(before_exit, before_exec=lambda *_: finish(math.inf))

    def _finish(self, seconds: float) -> None:
        if os.getpid() != self._pid:
            return
        with endings.HeldSignals() as signals, self._finishing:
            watcher, self._watcher = self._watcher, None
            if watcher:
                watcher.on_progress = None
                self._write("checking", [*self._reports, watcher.report_so_far()])
                with signals.interruptible([signal.SIGINT]):
                    watcher.end(seconds)
                self._reports.append(watcher.report_so_far())
            self._write("done", self._reports)
            if watcher and watcher.steps == self._plan.options["steps"]:
                self._stop_ancestors()

    def _stop_ancestors(self) -> None:
        """Stops the launchers once the last worker has had its steps. They would wait for results that never come."""
        import psutil

        from gradlint.audit.processes import journal

        ancestors = [process.pid for process in psutil.Process().parents()]
        if any(entry.is_awaited and entry.pid not in ancestors for entry in journal.read(self._plan.folder)):
            return
        if self._plan.main_pid in ancestors:
            for pid in reversed(ancestors[: ancestors.index(self._plan.main_pid) + 1]):
                for number in endings.STEPS_DONE:
                    with suppress(OSError):
                        os.kill(pid, number)


def follow_forks(plan: Plan) -> None:
    def follow_fork() -> None:
        # The parent's hooks must go first. Removing them later would take the child's along.
        session = sys.modules.get("gradlint.audit.session")
        if session and hasattr(session, "stop_in_fork"):  # Another thread may be importing it.
            session.stop_in_fork()
        bootstrap.once_imported("torch", Child(plan).follow)

    endings.after_fork(follow_fork)


def join_run(plan_text: str) -> None:
    """Makes a new interpreter, which has just imported torch, a part of the run."""
    plan = Plan.from_json(plan_text)
    if plan.fix:
        apply_fixes(Path(plan.fix))
    follow_forks(plan)
    Child(plan).follow()
