"""Runs the script in the command's own process, and gets to the report however the script ends."""

from __future__ import annotations

import math
import os
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gradlint.audit import script
from gradlint.audit.processes import bootstrap, child, endings, journal
from gradlint.audit.processes.fix import apply_fixes
from gradlint.audit.processes.merge import merged
from gradlint.audit.processes.plan import Plan, options_of
from gradlint.audit.processes.replacement import Replacement
from gradlint.audit.settings import Settings, Stop
from gradlint.errors import first_line
from gradlint.report import store
from gradlint.report.display import Report
from gradlint.scan.fleet import World, gather
from gradlint.scan.runner.runner import stamping

if TYPE_CHECKING:
    from gradlint.audit.session import Watcher

# Once the script has ended, a child that is still training gets this long. If the script failed, that child is likely
# to be waiting for it in a collective, and gets less.
PATIENCE_SECONDS, PATIENCE_AFTER_FAILURE = 30.0, 5.0
_POLL_SECONDS = 0.1


class Ending(NamedTuple):
    """How the script ended."""

    status: int = 0
    interrupted: bool = False
    # `--steps` stopped it.
    stopped: bool = False


class _Terminated(KeyboardInterrupt):
    """SIGTERM and SIGHUP end the script as Ctrl-C does. The argument is the signal's number."""


def _terminate(number: int, frame: object) -> None:
    raise _Terminated(number)


def _ending_by(error: BaseException) -> Ending:
    if isinstance(error, Stop):
        return Ending(stopped=True)
    if isinstance(error, KeyboardInterrupt):
        return Ending(128 + (error.args[0] if isinstance(error, _Terminated) else signal.SIGINT), interrupted=True)
    return Ending(script.exit_status(error))


class MainProcess:
    """`conclude` saves and prints the report, which is None if no process had one, and returns the exit status.

    Under `torchrun -m gradlint`, it is called on rank 0 only. `arguments` are those of the gradlint command.
    """

    def __init__(
        self, settings: Settings, fix: bool, arguments: Sequence[str], conclude: Callable[[Report | None, Ending], int]
    ) -> None:
        self._settings, self._arguments, self._conclude = settings, arguments, conclude
        self._cwd, self._env, self._world = os.getcwd(), dict(os.environ), World.current()
        self._replacement = Replacement.pending()
        folder = self._replacement.run_folder if self._replacement else tempfile.mkdtemp(prefix="gradlint-")
        saved_runs = str(store.FOLDER.absolute()) if fix else None
        self._plan = Plan(folder, os.getpid(), saved_runs, options_of(settings), replaced=bool(self._replacement))
        self._stamp = stamping(None)
        self._watcher: Watcher | None = None
        self._hosted_store: object = None
        # Any thread can end the process. The first to do so reports, and the others wait for its exit status.
        self._finishing = threading.RLock()
        self._is_over, self._status = False, 0

    def run(self, target: str, arguments: Sequence[str], as_module: bool) -> int:
        """Returns the command's exit status."""
        bootstrap.start_in_parent(self._plan.to_json())
        if self._replacement:
            return self._finish(Ending(*self._replacement.run()))
        child.follow_forks(self._plan)
        endings.intercept(self._before_exit, self._before_exec)
        endings.handle(endings.TERMINATING, _terminate)
        if self._settings.steps:
            endings.handle(endings.STEPS_DONE, self._children_stopped)
        ending = Ending()
        try:
            if self._plan.fix:
                apply_fixes(Path(self._plan.fix))
            bootstrap.once_imported("torch", self._watch)
            script.run_main(target, arguments, as_module)
        except BaseException as error:
            try:
                if self._watcher and os.getpid() == self._plan.main_pid:
                    self._watcher.look_for_loss(error.__traceback__)
                ending = _ending_by(error)
            except KeyboardInterrupt as another:
                ending = _ending_by(another)
        if os.getpid() != self._plan.main_pid:  # This is a fork of the script, which reports as any child does.
            return ending.status
        try:
            status = self._finish(ending, exits_normally=True)
        except KeyboardInterrupt as error:  # It came just before the signals were held, or just after.
            ending = _ending_by(error)
            status = self._finish(ending)
        for number in endings.TERMINATING:
            if signal.getsignal(number) is _terminate:
                signal.signal(number, signal.SIG_DFL)
        if ending.interrupted and ending.status - 128 in endings.TERMINATING:
            # Such a signal ends Python at once, where an ordinary exit would wait for threads and children.
            os._exit(status)
        return status

    def _watch(self) -> None:
        if os.getpid() != self._plan.main_pid or self._is_over:
            return
        try:
            from gradlint.audit.session import Watcher

            self._hosted_store = self._world and self._world.host_store()
            self._watcher = Watcher(self._settings).__enter__()
        except Exception as error:
            reason = f"gradlint itself failed on it ({first_line(error)})"
            bootstrap.warn(f"the script runs unwatched, since {reason}")
            bootstrap.note_unfollowed(self._plan.to_json(), os.getpid(), bootstrap.own_command(), reason)

    def _children_stopped(self, number: int, frame: object) -> None:
        if not (self._is_over or (self._watcher and self._watcher.steps)):
            raise Stop

    def _before_exit(self, status: int) -> int:
        return self._finish(Ending(script.exit_status(SystemExit(status))))

    def _before_exec(self, path: str, argv: Sequence[str], env: Mapping[str, str]) -> None:
        with self._finishing:
            if self._is_over:
                return
            with endings.HeldSignals() as signals:
                for entry in self._own_entries(signals, math.inf):
                    journal.write(Path(self._plan.folder, bootstrap.new_entry_name()), entry)
            Replacement(self._plan.folder, path, argv, env, os.getcwd()).restart(self._arguments, self._cwd, self._env)

    def _own_entries(self, signals: endings.HeldSignals, seconds: float) -> list[journal.Entry]:
        """Ends the audit of this process. The checks that wait get this much time."""
        if self._watcher is None:
            return []
        with signals.interruptible():
            self._watcher.end(seconds)
        return [journal.own_entry("done", (self._watcher.report_so_far(),), journal.own_rank())]

    def _wait_for_children(self, ending: Ending, exits_normally: bool) -> None:
        def awaited() -> list[journal.Entry]:
            return [entry for entry in journal.read(self._plan.folder) if entry.is_awaited]

        if exits_normally and not ending.status and (awaited() or script.has_children_to_join()):
            # Pools, and workers that were never joined, end only as Python exits.
            script.run_exit_handlers()
        deadline = time.monotonic() + (PATIENCE_AFTER_FAILURE if ending.status else PATIENCE_SECONDS)
        while entries := awaited():
            is_checking = not ending.interrupted and any(entry.state == "checking" for entry in entries)
            if time.monotonic() > deadline and not is_checking:
                return
            time.sleep(_POLL_SECONDS)

    def _finish(self, ending: Ending, exits_normally: bool = False) -> int:
        with endings.HeldSignals(after_interrupt=ending.interrupted) as signals, self._finishing:
            if not self._is_over:
                self._is_over, self._status = True, ending.status or 1
                try:
                    self._status = self._report(ending, exits_normally, signals)
                finally:
                    shutil.rmtree(self._plan.folder, ignore_errors=True)
            return self._status

    def _report(self, ending: Ending, exits_normally: bool, signals: endings.HeldSignals) -> int:
        own = self._own_entries(signals, 0 if ending.interrupted else math.inf)
        if not signals.interrupted_by:
            with signals.interruptible():
                self._wait_for_children(ending, exits_normally)
        if signals.interrupted_by:
            ending = Ending(ending.status or 128 + signals.interrupted_by, interrupted=True)
        report = merged([*own, *journal.read(self._plan.folder)], self._settings.ignore)
        if report is None:
            return self._conclude(None, ending)
        # A rank that failed must not wait for the others, which may be waiting for it.
        cut_short = ending.interrupted or bool(ending.status and self._world)
        report = self._stamp(report.model_copy(update={"partial": cut_short}))
        if self._world:
            everyones: Report | None = report.model_copy(update={"partial": True})
            with signals.interruptible():
                everyones = gather(report, self._world)
            if everyones is None or self._world.rank:
                return ending.status
            report = everyones
        return self._conclude(report, ending)
