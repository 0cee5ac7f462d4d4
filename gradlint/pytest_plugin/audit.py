"""Audits one test, from the start of its fixtures to the end of its body."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch.autograd.gradcheck import GradcheckError

from gradlint.audit.hooks.optional import install_optional
from gradlint.audit.session import Watcher
from gradlint.audit.settings import Settings
from gradlint.call.isolation import audit_pauses
from gradlint.errors import first_line
from gradlint.pytest_plugin.gradcheck import run_one_pass
from gradlint.pytest_plugin.outcome import Outcome
from gradlint.pytest_plugin.unnoticed import unnoticed
from gradlint.report.display import Report
from gradlint.results import RuleName
from gradlint.scan.fleet.merge import merged_coverage
from gradlint.torch_private import around_gradchecks

# The other step rules are about a training loop, which a test need not be.
_LOOP_RULES = tuple(str(rule) for rule in RuleName if rule is not RuleName.SAVED_STATE)


class Audit:
    """A `watch` block of the test's own ends one watcher of this audit, and the next begins after the block."""

    def __init__(self, settings: Settings) -> None:
        self._settings = replace(settings, ignore=(*settings.ignore, *_LOOP_RULES), is_test=True)
        self._watcher: Watcher | None = None
        self._installed = ExitStack()
        self._reports: list[Report] = []
        self._unwatched_passes = self._repeats = 0
        self._checks_itself = self._has_failed_gradcheck = self._is_over = False

    def start(self) -> None:
        if self._is_over:  # A fixture has kept its `watch` block open past the end of the test.
            return
        with unnoticed():
            watcher = self._watcher = Watcher(self._settings).__enter__()
            watcher.give_way = self._give_way
            audit_pauses.append(partial(self._paused_for_check, watcher))
            self._installed.callback(audit_pauses.pop)
            hook = partial(around_gradchecks, partial(self._run_gradcheck, watcher))
            install_optional(self._installed, watcher.queue, "gradcheck", hook)

    def _give_way(self, tests_own: Watcher) -> None:
        self._checks_itself = True
        self._stop(math.inf)
        tests_own.on_report = lambda report: self.start()

    @staticmethod
    @contextmanager
    def _paused(watcher: Watcher) -> Iterator[None]:
        hooks, context = watcher.call_hooks, watcher.context
        if context.in_own_code or not hooks.on_watched_thread:
            yield
            return
        was_recording, context.is_paused = hooks.mode.enabled, True
        hooks.set_recording(False)
        try:
            yield
        finally:
            context.is_paused = False
            hooks.set_recording(was_recording)

    @contextmanager
    def _paused_for_check(self, watcher: Watcher) -> Iterator[None]:
        self._checks_itself = True
        with self._paused(watcher):
            yield

    def _run_gradcheck(self, watcher: Watcher, check: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        """Runs the test's `gradcheck` unwatched, then one watched pass, which also locates any fault that it found."""
        __tracebackhide__ = True
        try:
            with self._paused(watcher):
                result = check()
        except GradcheckError:
            self._has_failed_gradcheck = True
            self._audit_gradcheck(watcher, arguments)
            raise
        self._audit_gradcheck(watcher, arguments)
        return result

    @staticmethod
    def _audit_gradcheck(watcher: Watcher, arguments: dict[str, Any]) -> None:
        if watcher.context.in_own_code or not arguments.get("check_backward_ad", True):
            return
        try:
            with unnoticed():
                run_one_pass(arguments["func"], arguments["inputs"])
        except Exception as error:
            reason = f"one more pass of its function raised ({first_line(error)})"
            watcher.queue.list_unchecked("gradcheck", reason, has_backward=True)

    def _stop(self, seconds: float) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher is None:
            return
        self._installed.close()
        with unnoticed():
            watcher.end(seconds)
            queue = watcher.queue
            queue.sites = {key: site for key, site in queue.sites.items() if site.has_backward}
            if queue.sites and queue.backward_passes:
                self._reports.append(watcher.report_so_far())
                self._unwatched_passes += watcher.passes_over_limit
                self._repeats += sum(site.unjudged_uses for site in queue.sites.values())

    def abandon(self) -> None:
        """Removes the hooks, and judges nothing."""
        self._is_over = True
        self._stop(0)

    def finish(self) -> Outcome:
        """Removes the hooks, and runs the checks, which have all waited until now."""
        self._is_over = True
        self._stop(math.inf)
        results = [result for report in self._reports for result in report.results]
        return Outcome(
            # A skip of anything but a call that carried a gradient is about a training loop.
            results=tuple(result for result in results if result.status != "skip" or result.unjudged or result.dtype),
            environment=self._reports[0].environment if self._reports else None,
            coverage=merged_coverage([report.coverage for report in self._reports if report.coverage]),
            unwatched_passes=self._unwatched_passes,
            repeats=self._repeats,
            checks_itself=self._checks_itself,
            expects_failure=self._has_failed_gradcheck,
        )
