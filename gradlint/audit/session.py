"""Runs an audit from the start of a `watch` block to its report."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from types import TracebackType

from gradlint.audit.hooks.call_hooks import CallHooks
from gradlint.audit.hooks.dynamo import recording_graphs
from gradlint.audit.hooks.optional import install_optional
from gradlint.audit.hooks.torch_functions import RecordingMode
from gradlint.audit.hooks.training_loop import TrainingLoopHooks
from gradlint.audit.references import Formulas
from gradlint.audit.settings import Settings
from gradlint.audit.step.context import AuditContext
from gradlint.audit.step.recorder import Recorder
from gradlint.audit.step.schedule import Schedule
from gradlint.device.description import describe
from gradlint.errors import InputError
from gradlint.report import store
from gradlint.report.display import Report
from gradlint.scan.findings import with_known_issues
from gradlint.scan.runner.runner import stamping

_watching: list[Watcher] = []


def current_watcher() -> Watcher | None:
    return _watching[0] if _watching else None


def _current_mode() -> RecordingMode | None:
    return _watching[0].call_hooks.mode if _watching else None


def stop_in_fork() -> None:
    """Ends the audit in a forked process, such as a DataLoader's worker, which starts as a copy of its parent."""
    if _watching:
        _watching[0].remove_hooks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=stop_in_fork)


class Watcher:
    """The context manager that `watch` returns."""

    def __init__(self, settings: Settings, save: bool = False) -> None:
        self.settings, self._save = settings, save
        self._report: Report | None = None
        # With this, a `watch` block may begin while this audit runs. It gets the new watcher, and must end this one.
        self.give_way: Callable[[Watcher], None] | None = None
        # This gets the report so far, each time that the checks of a step are all done.
        self.on_progress: Callable[[Report], None] | None = None
        self._reported_steps = 0
        # This gets the report when the block ends.
        self.on_report: Callable[[Report], None] | None = None

    @property
    def steps(self) -> int:
        """How many training steps have ended."""
        return self.queue.step - 1

    @property
    def passes_over_limit(self) -> int:
        """How many backward passes came too late to be recorded, in a program that is all one step."""
        return max(self.queue.backward_passes - self._recorder.passes, 0) if self._recorder.over_limit else 0

    @property
    def report(self) -> Report:
        if self._report is None:
            raise InputError("the report is ready once the `with gradlint.watch()` block has ended")
        return self._report

    def __enter__(self) -> Watcher:
        if _watching and _watching[0].give_way:
            _watching[0].give_way(self)
        if _watching:
            raise InputError("gradlint is watching already: watch() cannot be nested, or used under `gradlint run`")
        self.context = AuditContext(self.settings)
        self.queue, self._recorder = self.context.queue, Recorder(self.context)
        self.call_hooks = CallHooks(self._recorder)
        self._schedule = Schedule(self._recorder, self._set_recording)
        self._loop_hooks = TrainingLoopHooks(self._schedule, self.call_hooks)
        self._stamp = stamping(None)
        with ExitStack() as stack:
            stack.callback(self.call_hooks.close)
            install_optional(stack, self.queue, "compiled graphs", partial(recording_graphs, _current_mode))
            self._loop_hooks.install(stack)
            self._schedule.begin_step()
            self._installed = stack.pop_all()
        _watching.append(self)
        return self

    def _set_recording(self, enabled: bool) -> None:
        """The schedule calls this between steps, which is also the time to tell of progress."""
        self.call_hooks.set_recording(enabled)
        if self.on_progress and self._schedule.checked_steps > self._reported_steps and not self.queue.jobs:
            self._reported_steps = self._schedule.checked_steps
            self.context.guarded(lambda tell: tell(self.report_so_far()))(self.on_progress)

    def remove_hooks(self) -> None:
        self._installed.close()
        if self in _watching:
            _watching.clear()

    def look_for_loss(self, traceback: TracebackType | None) -> None:
        """Takes the traceback with which the program has ended, since it may have stopped at the sight of a NaN."""
        self.context.guarded(self._schedule.nan_monitor.look_for_loss)(traceback)

    def end(self, seconds: float) -> None:
        """Stops watching, and gives the checks that wait this much time."""
        self.remove_hooks()
        self.context.guarded(self._loop_hooks.finish)()
        self.context.guarded(self._schedule.finish)(seconds)
        for name in self.settings.formulas.unused():
            self.queue.list_unchecked(name, "it was given a reference, but no call of that name was judged")

    def report_so_far(self, interrupted: bool = False) -> Report:
        report = Report(
            environment=describe(self.context.device),
            results=self.queue.results() + self.context.rules.results(),
            coverage=self.queue.coverage(self._schedule.checked_steps),
            partial=interrupted,
            trace=self.context.tracer.packed(),
        )
        return store.encodable(with_known_issues(self._stamp(report)))

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        interrupted = kind is not None and issubclass(kind, KeyboardInterrupt)
        try:
            if traceback:
                self.look_for_loss(traceback)
            self.end(0 if interrupted else math.inf)
        except KeyboardInterrupt:
            interrupted = True
            raise
        finally:
            self._report = self.report_so_far(interrupted)
            if self.on_report:
                self.on_report(self._report)
            if self._save:
                with suppress(InputError):  # The report is still on the watcher.
                    store.save(self._report)


def watch(
    *,
    every: int = Settings.every,
    at: Iterable[int] = (),
    budget: float = Settings.budget,
    memory: int = Settings.memory,
    ignore: Iterable[str] = (),
    references: Formulas | None = None,
    save_tensors: bool = False,
    save: bool = True,
) -> Watcher:
    """Checks the forward and backward calls and the optimizer steps of a `with` block. Its `report` is ready after it.

    The first steps are checked, then each `every`th. Checks take `budget` times as long as the step itself, and at most
    `memory` MiB on the host. The steps in `at` are checked in every layer, however long that takes. `ignore` names ops,
    as the report does, that are not to be judged. `save` keeps the report under .gradlint/, and `save_tensors` the
    values behind each finding. `references` maps a custom Function, or its name, to a formula in plain torch that takes
    the arguments of its `apply`.
    """
    names = (ignore,) if isinstance(ignore, str) else tuple(ignore)
    formulas = {} if references is None else references
    return Watcher(Settings(every, tuple(at), budget, memory, names, save_tensors, references=formulas), save)
