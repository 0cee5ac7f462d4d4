"""Which steps are checked, and for how long."""

from __future__ import annotations

import math
import time

from gradlint.audit.hooks.torch_functions import Taps
from gradlint.audit.nan.monitor import Lookout
from gradlint.audit.settings import Stop

# The second step is checked too, since only then does an optimizer have state.
FIRST_STEPS = 2
# After the first look at some code, calls that could not be judged are tried again for this many steps.
RETRY_STEPS = 8
# From one round to the next, new code and optimizers get at most this many checks.
EXTRA_CHECKS = 16


class Schedule:
    def __init__(self, taps: Taps) -> None:
        self.taps, self.observer, self.ledger = taps, taps.observer, taps.observer.ledger
        self.lookout = Lookout(self.ledger, self.observer.trail)
        self.checked, self.checked_steps = False, 0
        self._extra_checks, self._last_retry = EXTRA_CHECKS, FIRST_STEPS + RETRY_STEPS
        # When this step began, and how long the last unchecked one took.
        self._step_began, self._plain_seconds = time.perf_counter(), 0.0

    def extra_check(self) -> bool:
        """Takes one, if any is left."""
        if not self._extra_checks:
            return False
        self._extra_checks -= 1
        self._last_retry = self.ledger.step + RETRY_STEPS
        return True

    def begin_step(self) -> None:
        ledger, step, settings = self.ledger, self.ledger.step, self.observer.settings
        ledger.every_use = step in settings.at
        due = step % settings.every == 0 or ledger.every_use
        if due:
            self._extra_checks = EXTRA_CHECKS
        new_code = self.observer.census.asks_for(step) and self.extra_check()
        if due or new_code:
            ledger.new_round(whole=due)
        retrying = step <= self._last_retry and ledger.has_retries
        self.watch(step <= FIRST_STEPS or due or new_code or retrying or self.lookout.alarmed, ledger.every_use)
        self._step_began, self.observer.own_seconds = time.perf_counter(), 0.0

    def watch(self, checked: bool, closely: bool) -> None:
        self.checked = checked
        self.observer.begin_step(closely)
        self.taps.switch(checked)

    def _work(self) -> None:
        """Judges what waits, until checks have added the budget's multiple of a plain step to this one."""
        observer = self.observer
        elapsed = time.perf_counter() - max(self._step_began, observer.started or 0)
        observer.end_step()
        # Cold caches and the taps slow the program itself, so until a plain step is known, half of that stands for one.
        plain = self._plain_seconds or (elapsed - observer.own_seconds) / 2
        self.ledger.work(math.inf if self.ledger.every_use else (1 + observer.settings.budget) * plain - elapsed)

    def end_step(self) -> None:
        ledger, last = self.ledger, self.observer.settings.steps
        self.taps.switch(False)
        if not self.checked:
            self._plain_seconds = time.perf_counter() - self._step_began
        if self.checked or self.observer.captured or ledger.jobs:
            self.checked_steps += self.checked
            self.observer.shielded(self._work)()
        ledger.step += 1
        if last is not None and ledger.step > last:
            self.checked = False
            raise Stop
        self.begin_step()

    def wind_up(self, seconds: float) -> None:
        """Training is over, so what still waits can take the time that it needs."""
        observer = self.observer
        if origin := observer.trail.last_value:
            observer.trail.report(origin)
        self.lookout.read()
        self.checked_steps += bool(observer.passes) and self.checked
        observer.census.list_unseen()
        observer.end_step(last=True)
        self.ledger.work(seconds)
