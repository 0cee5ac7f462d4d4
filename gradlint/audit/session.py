"""`watch`: an audit from its start to its report."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from datetime import datetime, timezone

from gradlint.audit.capture.recorder import Observer
from gradlint.audit.coverage.queue import Ledger
from gradlint.audit.hooks.dynamo import tapping_graphs
from gradlint.audit.hooks.torch_functions import Taps
from gradlint.audit.hooks.training_loop import Loop
from gradlint.audit.schedule import Schedule
from gradlint.audit.settings import Settings
from gradlint.device.environment import describe
from gradlint.errors import InputError
from gradlint.report import store
from gradlint.report.display import Report
from gradlint.scan.findings import with_known_issues

_watching: list[Watcher] = []


def _current_taps() -> Taps | None:
    return _watching[0].taps if _watching else None


def _leave_child_alone() -> None:
    """A DataLoader's worker starts as a copy of the training process."""
    if taps := _current_taps():
        _watching.clear()
        taps.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_child_alone)


class Watcher:
    def __init__(self, settings: Settings, save: bool = False) -> None:
        self.settings, self._save = settings, save
        self._report: Report | None = None

    @property
    def report(self) -> Report:
        if self._report is None:
            raise InputError("the report is ready once the `with gradlint.watch()` block has ended")
        return self._report

    def __enter__(self) -> Watcher:
        if _watching:
            raise InputError("gradlint is watching already: watch() cannot be nested, or used under `gradlint run`")
        self.ledger = Ledger()
        self.observer = Observer(self.ledger, self.settings)
        self.taps = Taps(self.observer)
        self._schedule = Schedule(self.taps)
        self._loop = Loop(self._schedule)
        self._created, self._began = datetime.now(timezone.utc), time.perf_counter()
        with ExitStack() as stack:
            stack.callback(self.taps.close)
            stack.enter_context(tapping_graphs(_current_taps))
            self._loop.hook(stack)
            self._schedule.begin_step()
            self._hooks = stack.pop_all()
        _watching.append(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._hooks.close()
        _watching.clear()
        interrupted = kind is not None and issubclass(kind, KeyboardInterrupt)
        try:
            self.observer.shielded(self._loop.wind_up)()
            self.observer.shielded(self._schedule.wind_up)(0 if interrupted else math.inf)
        except KeyboardInterrupt:
            interrupted = True
            raise
        finally:
            report = Report(
                environment=describe(self.observer.device),
                results=self.ledger.results(),
                coverage=self.ledger.coverage(self._schedule.checked_steps),
                created=self._created.isoformat(timespec="seconds"),
                seconds=time.perf_counter() - self._began,
                partial=interrupted,
            )
            self._report = with_known_issues(report)
            if self._save:
                with suppress(InputError):  # the report is still on the watcher
                    store.save(self._report)


def watch(
    *,
    every: int = Settings.every,
    at: Iterable[int] = (),
    budget: float = Settings.budget,
    memory: int = Settings.memory,
    ignore: Iterable[str] = (),
    save_tensors: bool = False,
    save: bool = True,
) -> Watcher:
    """Checks the forward and backward calls and the optimizer steps of a `with` block. Its `report` is ready after it.

    The first steps are checked, then each `every`th. Checks take `budget` times as long as the step itself, and at most
    `memory` MiB on the host. The steps in `at` are checked in every layer, however long that takes. `ignore` names ops,
    as the report does, that are not to be judged. `save` keeps the report under .gradlint/, and `save_tensors` the
    values behind each finding.
    """
    names = (ignore,) if isinstance(ignore, str) else tuple(ignore)
    return Watcher(Settings(every, tuple(at), budget, memory, names, save_tensors), save)
