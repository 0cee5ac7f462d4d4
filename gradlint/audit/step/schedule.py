"""Decides which training steps are checked, and how much time their checks get."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from gradlint.audit.nan.monitor import NanMonitor
from gradlint.audit.settings import FIRST_STEPS, Stop
from gradlint.audit.step.recorder import Recorder

# After the first check of some code, calls that could not be judged are tried again for this many steps.
RETRY_STEPS = 8
# Calls that wait for memory are tried for up to this many steps of a round.
MOST_ROUND_STEPS = 64
# From one round to the next, new code and optimizers get at most this many checks.
EXTRA_CHECKS = 16
# New shapes get at most this many. All but the first are kept for a new batch size, as an epoch's last batch has.
SHAPE_CHECKS = 3


class Schedule:
    """`set_recording` turns the hooks that record calls on or off."""

    def __init__(self, recorder: Recorder, set_recording: Callable[[bool], None]) -> None:
        self.recorder, self.context, self.queue = recorder, recorder.context, recorder.queue
        self._set_recording = set_recording
        self.nan_monitor = NanMonitor(self.context.nan_findings, self.context.batches)
        # These say whether the running step is checked, and how many have been.
        self.checked, self.checked_steps = False, 0
        self._extra_checks, self._last_retry = EXTRA_CHECKS, FIRST_STEPS + RETRY_STEPS
        self._shape_checks, self._round_began = SHAPE_CHECKS, 1
        self._step_began = time.perf_counter()
        # The last unchecked step took this long.
        self._plain_seconds = 0.0

    def take_extra_check(self) -> bool:
        """Uses up one of the checks that are allowed between rounds, or returns False if none is left."""
        if not self._extra_checks:
            return False
        self._extra_checks -= 1
        self._last_retry = self.queue.step + RETRY_STEPS
        return True

    def begin_step(self, after_idle_step: bool = False) -> None:
        queue, step, settings = self.queue, self.queue.step, self.context.settings
        queue.every_use = step in settings.at
        round_is_due = step % settings.every == 0 or queue.every_use
        if round_is_due:
            self._extra_checks, self._shape_checks = EXTRA_CHECKS, SHAPE_CHECKS
            self._round_began = step
            self.context.nan_findings.graphs.new_round()
        new_code = self.recorder.unseen_nodes.take_request(step) and self.take_extra_check()
        if round_is_due or new_code:
            queue.new_round(all_sites=round_is_due)
        # A model whose copies do not fit at once is checked over several steps.
        if queue.made_progress():
            self._last_retry = max(self._last_retry, min(step + RETRY_STEPS, self._round_began + MOST_ROUND_STEPS))
        is_planned = step <= FIRST_STEPS or round_is_due or new_code or self.nan_monitor.overflows.scale_is_falling
        queue.only_retries = not is_planned
        checked = is_planned or (step <= self._last_retry and queue.has_retries)
        self.context.tracer.begin_step(step)
        self.set_checked(checked, keep_activations=queue.every_use)
        is_round = step <= FIRST_STEPS or round_is_due
        self.context.guarded(self.context.rules.begin_step)(step, checked, is_round, queue.every_use, after_idle_step)
        self.await_forward()
        self._step_began, self.context.own_seconds = time.perf_counter(), 0.0

    def await_forward(self) -> None:
        """Looks at the batch of the next forward pass. A module hook would disturb the compiler, so not beside it."""
        may_hook = not self.recorder.unseen_nodes.has_compiled_code
        if self.queue.step > 1 and may_hook:
            self.recorder.new_shapes.arm(self._take_shape_check)
        if self.queue.backward_passes and self.nan_monitor.is_on:
            self.context.batches.arm(may_hook)

    def _take_shape_check(self, is_new_batch_size: bool) -> bool:
        if self.checked and not self.queue.only_retries:
            return True
        if self._shape_checks < (1 if is_new_batch_size else SHAPE_CHECKS) or self.context.meets_graph_capture():
            return False
        self._shape_checks -= 1
        self.queue.only_retries = False
        if not self.checked:
            self.set_checked(True, keep_activations=False)
        return True

    def set_checked(self, checked: bool, keep_activations: bool) -> None:
        self.checked = checked
        self.recorder.begin_step(keep_activations)
        self._set_recording(checked)

    def _run_checks(self) -> None:
        """Runs the checks that wait, until they have added the budget's multiple of a plain step to this step."""
        context = self.context
        elapsed = time.perf_counter() - max(self._step_began, context.training_began or 0)
        self.recorder.end_step()
        # Cold caches and the hooks slow the program, so until a plain step is timed, half of that stands for one.
        plain = self._plain_seconds or max(elapsed - context.own_seconds, elapsed / 10) / 2
        self.queue.run_jobs(math.inf if self.queue.every_use else (1 + context.settings.budget) * plain - elapsed)

    def end_step(self) -> None:
        queue, last_step = self.queue, self.context.settings.steps
        self._set_recording(False)
        if self.context.meets_graph_capture():
            # Its time is not that of a step. It was checked only if a backward pass ran before the capture began.
            self.checked_steps += self.checked and self.recorder.passes > 0
        elif self.checked:
            self.checked_steps += 1
        else:
            self._plain_seconds = time.perf_counter() - self._step_began
        self.context.guarded(self.nan_monitor.end_step)()
        has_checks = bool(self.checked or self.recorder.with_copies or queue.jobs)
        if has_checks:
            self.context.guarded(self._run_checks)()
        queue.step += 1
        if last_step is not None and queue.step > last_step:
            self.checked = False
            raise Stop
        self.begin_step(after_idle_step=not has_checks)

    def finish(self, seconds: float) -> None:
        """Settles what is still open once training is over, and gives the checks that wait this much time."""
        self.recorder.new_shapes.disarm()
        self.context.batches.disarm()
        tracker = self.context.nan_tracker
        if tracker.last_value:  # The program may have stopped because of this value, before any backward pass.
            self.context.nan_findings.reached_loss(tracker.last_value)
        self.context.guarded(self.nan_monitor.finish)()
        self.context.tracer.finish()
        self.context.guarded(self.context.rules.finish)(seconds > 0)
        if self.checked and self.recorder.passes:
            self.checked_steps += 1
        self.recorder.unseen_nodes.list_unseen()
        if count := len(self.recorder.new_shapes.unchecked):
            reason = f"{count:,} more came between checks, and had no turn; --at STEP checks any step"
            self.queue.list_unchecked("batches of other shapes", reason)
        self.recorder.end_step(last=True)
        self.queue.run_jobs(seconds)
