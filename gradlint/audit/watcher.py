"""`watch`: which steps are checked, for how long, and the report that comes of it."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from datetime import datetime, timezone
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradlint.action.findings import with_known_issues
from gradlint.audit.compiled import tapping_graphs
from gradlint.audit.ledger import Ledger
from gradlint.audit.lookout import Lookout
from gradlint.audit.observer import Observer
from gradlint.audit.settings import CATCH_UP_STEPS, FIRST_STEPS, Settings, Stop
from gradlint.audit.taps import Taps, replaced
from gradlint.audit.updates import Step, name_of, rule_or_note
from gradlint.environment import describe
from gradlint.errors import InputError
from gradlint.report import store
from gradlint.results import Report
from gradlint.torch_private import current_node, optimizer_step_depth

_watching: list[Watcher] = []


def _current_taps() -> Taps | None:
    return _watching[0].taps if _watching else None


def _leave_child_alone() -> None:
    """A DataLoader's worker starts as a copy of the training process."""
    if taps := _current_taps():
        _watching.clear()
        taps.switch(False)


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
        self.taps = Taps(self.observer, self._after_backward)
        self._lookout = Lookout(self.ledger, self.observer.trail)
        self._counts: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        # The optimizers that stepped on a checked step, and by id, the name and first step of each other one.
        self._seen: WeakSet[Optimizer] = WeakSet()
        self._missed: dict[int, tuple[str, int]] = {}
        self._update: Step | None = None
        self._checked_steps = self._most_count = 0
        self._created, self._began = datetime.now(timezone.utc), time.perf_counter()
        update, scale_updated = torch.amp.GradScaler.update, torch.compiler.disable(self._scale_updated)

        @wraps(update)
        def noting_update(scaler: Any, *args: Any, **kwargs: Any) -> None:
            update(scaler, *args, **kwargs)
            scale_updated(scaler)

        with ExitStack() as stack:
            stack.enter_context(tapping_graphs(_current_taps))
            stack.enter_context(replaced(torch.amp.GradScaler, "update", noting_update))
            stack.enter_context(register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step)))
            stack.enter_context(register_optimizer_step_post_hook(torch.compiler.disable(self._after_step)))
            self._begin_step()
            self._hooks = stack.pop_all()
        _watching.append(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._hooks.close()
        self.taps.switch(False)
        _watching.clear()
        interrupted = kind is not None and issubclass(kind, KeyboardInterrupt)
        try:
            self.observer.shielded(self._wind_up)(0 if interrupted else math.inf)
        except KeyboardInterrupt:
            interrupted = True
            raise
        finally:
            report = Report(
                environment=describe(self.observer.device),
                results=self.ledger.results(),
                coverage=self.ledger.coverage(self._checked_steps),
                created=self._created.isoformat(timespec="seconds"),
                seconds=time.perf_counter() - self._began,
                partial=interrupted,
            )
            self._report = with_known_issues(report)
            if self._save:
                with suppress(InputError):  # the report is still on the watcher
                    store.save(self._report)

    def _wind_up(self, seconds: float) -> None:
        """Training is over, so what still waits can take the time that it needs."""
        if origin := self.observer.trail.last_value:
            self.observer.trail.report(origin)
        self._lookout.read()
        self._checked_steps += bool(self.observer.passes) and self._checked
        for name, step in self._missed.values():
            reason = "it took no step while gradlint was checking, so its backward pass may be unchecked too"
            self.ledger.unchecked(name, f"{reason}; run again with --at {step}", backward=True)
        self.observer.end_step(last=True)
        self.ledger.work(seconds)

    def _begin_step(self) -> None:
        step, settings = self.ledger.step, self.settings
        due = step % settings.every == 0 or step in settings.at
        if due:
            self.ledger.new_round()
        retrying = step <= CATCH_UP_STEPS and self.ledger.has_retries
        self._checked = step <= FIRST_STEPS or due or retrying or self._lookout.alarmed
        self.observer.begin_step(closely=step in settings.at)
        self.taps.switch(self._checked)
        self._step_began, self.observer.own_seconds = time.perf_counter(), 0.0

    def _work(self) -> None:
        """Judges what waits, for the budget's multiple of the time that the program itself has just taken."""
        observer = self.observer
        elapsed = time.perf_counter() - max(self._step_began, observer.started or 0)
        observer.end_step()
        self.ledger.work(self.settings.budget * (elapsed - observer.own_seconds) - observer.own_seconds)
        self._step_began, observer.own_seconds = time.perf_counter(), 0.0

    def _end_step(self) -> None:
        self.taps.switch(False)
        if self._checked or self.observer.captured or (self.ledger.jobs and self.ledger.step <= CATCH_UP_STEPS):
            self._checked_steps += self._checked
            self.observer.shielded(self._work)()
        self.ledger.step += 1
        if self.settings.steps is not None and self.ledger.step > self.settings.steps:
            self._checked = False
            raise Stop
        self._begin_step()

    def _after_backward(self) -> None:
        if self.observer.tired:  # a long accumulation, or a loop with no optimizer
            self.taps.switch(False)

    def _is_a_step(self) -> bool:
        """Not one that another optimizer's step makes, nor a part of one that is fused into the backward pass."""
        return self in _watching and self.taps.at_home and current_node() is None and optimizer_step_depth() <= 1

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if not self._is_a_step():
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return self._gradients_ready(optimizer)

        def noting_closure() -> Any:
            self.taps.switch(self._checked)
            loss = closure()
            self._gradients_ready(optimizer)
            return loss

        if len(args) > 1:
            return (optimizer, noting_closure, *args[2:]), kwargs
        return args, kwargs | {"closure": noting_closure}

    def _gradients_ready(self, optimizer: Optimizer) -> None:
        shielded, self._update = self.observer.shielded, None
        shielded(self._lookout.before_step)(optimizer)
        if self._checked:
            self._seen.add(optimizer)
            self._missed.pop(id(optimizer), None)
        elif optimizer not in self._seen:
            self._missed.setdefault(id(optimizer), (name_of(optimizer), self.ledger.step))
        # An optimizer that has no rule stays watched, so that at least its ops are checked.
        if self._checked and (rule := shielded(rule_or_note)(optimizer, self.ledger, self.settings.ignore)):
            self.taps.switch(False)
            self._update = shielded(Step)(optimizer, rule, self.ledger, self.observer.places)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._is_a_step():
            return
        update, self._update = self._update, None
        if update:
            self.observer.shielded(update.taken)()
        # Where several optimizers take turns, the one that is furthest on counts the steps.
        self._counts[optimizer] = self._counts.get(optimizer, 0) + 1
        if self._counts[optimizer] > self._most_count:
            self._most_count += 1
            self._end_step()
        else:
            self.taps.switch(self._checked)

    def _scale_updated(self, scaler: Any) -> None:
        if not (self in _watching and self.taps.at_home and scaler.is_enabled()):
            return
        skipped = self.observer.shielded(self._lookout.scale_updated)(scaler)
        if skipped and self._lookout.collapsed:  # no real step may ever come
            self._end_step()
        elif (skipped and self._checked) or self._lookout.alarmed:
            self.observer.shielded(self.observer.end_step)()
            self._checked = True
            self.observer.begin_step(closely=True)
            self.taps.switch(True)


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

    The first steps are checked, then each `every`th and those in `at`. Checks take `budget` times as long as the
    step itself, and at most `memory` MiB on the host. `ignore` names ops, as the report does, that are not to be
    judged. `save` keeps the report under .gradlint/, and `save_tensors` the values behind each finding.
    """
    names = (ignore,) if isinstance(ignore, str) else tuple(ignore)
    return Watcher(Settings(every, tuple(at), budget, memory, names, save_tensors), save)
