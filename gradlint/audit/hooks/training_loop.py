"""The hooks that stay on for every step, checked or not: on backward passes, forward mode, steps and GradScaler."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.audit.capture.tensors import is_plain, parameters_of
from gradlint.audit.dataflow.events import BackwardPass
from gradlint.audit.hooks.call_hooks import CallHooks
from gradlint.audit.hooks.optional import install_optional
from gradlint.audit.optimizer.lost_updates import LostUpdates
from gradlint.audit.optimizer.step import RecordedStep, record_step, step_name
from gradlint.audit.settings import FIRST_STEPS
from gradlint.audit.step.schedule import Schedule
from gradlint.call.source_location import calling_code
from gradlint.torch_private import (
    BACKWARD_ENTRY,
    before_process_group_ends,
    current_node,
    is_transforming,
    optimizer_step_depth,
    unobserved,
)

_eager: Callable[..., Any] = torch.compiler.disable


class _OptimizerHistory:
    def __init__(self, optimizer: Optimizer) -> None:
        self.steps = 0
        self.weight_ids = frozenset(map(id, parameters_of(optimizer)))
        self.lost_updates = LostUpdates(optimizer)


def _tensors(roots: Any) -> list[Tensor]:
    """A backward pass may also start from gradient edges, which have no values."""
    return [root for root in roots if isinstance(root, Tensor)]


class TrainingLoopHooks:
    def __init__(self, schedule: Schedule, call_hooks: CallHooks) -> None:
        self.schedule, self.call_hooks = schedule, call_hooks
        self.recorder, self.context, self.queue = schedule.recorder, schedule.context, schedule.queue
        self._awaits_closure = False
        self._histories = WeakIdKeyDictionary()
        # This has the optimizer that ended the last training step, and those that have stepped since.
        self._taking_turns: list[_OptimizerHistory] = []
        self._checked_step_names: set[str] = set()
        self._running_step: RecordedStep | None = None

    def install(self, stack: ExitStack) -> None:
        """Adds the hooks until `stack` closes. Each is hidden from the compiler, which would otherwise trace it."""
        stack.callback(self._drop_running_step)
        install_optional(stack, self.queue, "backward passes", self._backward_hook, hides_gradients=True)
        if not self.context.settings.is_test:
            install_optional(stack, self.queue, "optimizer steps", self._step_hooks)
            install_optional(stack, self.queue, "GradScaler.update", self._scaler_hook)
        install_optional(stack, self.queue, "forward mode", self._forward_mode_hook)
        ending = partial(before_process_group_ends, self._before_process_group_ends)
        install_optional(stack, self.queue, "destroy_process_group", ending)

    def _backward_hook(self) -> AbstractContextManager[Any]:
        backward = getattr(*BACKWARD_ENTRY)
        before_backward, after_backward = _eager(self._before_backward), _eager(self._after_backward)

        def hooked_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
            measured = before_backward(roots, kwargs.get("accumulate_grad"))
            gradients = backward(roots, *args, **kwargs)
            after_backward(roots, kwargs.get("accumulate_grad"), measured)
            return gradients

        return patch.object(*BACKWARD_ENTRY, _eager(hooked_backward, recursive=False))

    @contextmanager
    def _step_hooks(self) -> Iterator[None]:
        with (
            register_optimizer_step_pre_hook(_eager(self._before_step)),
            register_optimizer_step_post_hook(_eager(self._after_step)),
        ):
            yield

    def _scaler_hook(self) -> AbstractContextManager[Any]:
        update, scale_updated = torch.amp.GradScaler.update, _eager(self._scale_updated)

        @wraps(update)
        def hooked_update(scaler: Any, *args: Any, **kwargs: Any) -> None:
            update(scaler, *args, **kwargs)
            scale_updated(scaler)

        return patch.object(torch.amp.GradScaler, "update", hooked_update)

    def _forward_mode_hook(self) -> AbstractContextManager[Any]:
        enter, note = forward_ad.enter_dual_level, _eager(self._note_forward_mode)

        @wraps(enter)
        def hooked_enter() -> Any:
            note()
            return enter()

        return patch.object(forward_ad, "enter_dual_level", hooked_enter)

    def _note_forward_mode(self) -> None:
        """A tangent may reach the loss and leave no autograd node, so nothing else shows one that went unwatched."""
        if self.context.in_own_code:
            return
        if self.call_hooks.mode.compiled_depth or not self.call_hooks.on_watched_thread:
            self.queue.list_unchecked("forward mode", "it is in compiled code, or in another thread", has_backward=True)
        else:
            is_seen = self.call_hooks.mode.sees_calls and not self.recorder.over_limit
            self.recorder.unseen_nodes.note_forward_mode(calling_code().source, is_seen)

    def _before_process_group_ends(self) -> None:
        """Compares the ranks, and runs the checks that wait, since a Function may ask for its rank."""
        if self._in_training_loop and not isinstance(sys.exc_info()[1], KeyboardInterrupt):
            self.context.guarded(self.context.rules.finish)(True)
            self.context.guarded(self.queue.run_jobs)(math.inf)

    def _drop_running_step(self) -> None:
        """Forgets a step that never reached its end, because it raised."""
        if self._running_step:
            self._running_step.stop_watching()
        self._running_step = self.call_hooks.mode.step_trace = None

    def finish(self) -> None:
        for history in self._histories.values():
            history.lost_updates.settle()

    @property
    def _in_training_loop(self) -> bool:
        """Whether the caller is the program's own loop, and not another thread, a backward pass or a check."""
        return self.call_hooks.on_watched_thread and current_node() is None and not self.context.in_own_code

    def _note_device(self, tensors: list[Tensor]) -> None:
        """Tells the context which device to ask about graph capture, which it cannot know between checked steps."""
        with unobserved():
            if tensors and is_plain(tensors[0]):
                self.context.note_device(tensors[0].device)

    def _before_backward(self, roots: Any, accumulates: bool) -> BackwardPass | None:
        """Returns the pass, if the step rules measure it."""
        if not self._in_training_loop or is_transforming():
            if self.context.settings.is_test:
                self._list_unwatched_pass()
            return None
        tensors = _tensors(roots)
        self._note_device(tensors)
        self.context.guarded(self._read_roots)(tensors, accumulates)
        if not (accumulates and self.schedule.checked):
            return None
        is_followed = self.call_hooks.mode.enabled and not self.recorder.over_limit
        self.context.tracer.before_backward(tensors, is_followed)
        return self.context.guarded(self.context.rules.before_backward)(tensors, is_followed)

    def _list_unwatched_pass(self) -> None:
        """A test whose only backward pass is out of sight must not be counted as one that made none."""
        if self.context.in_own_code or current_node() is not None or self.call_hooks.mode.compiled_depth:
            return
        where = "inside torch.func or a JIT trace" if self.call_hooks.on_watched_thread else "in another thread"
        self.queue.list_unchecked("a backward pass", f"it ran {where}", has_backward=True)
        self.queue.backward_passes += 1

    def _read_roots(self, roots: list[Tensor], accumulates: bool) -> None:
        mode = self.call_hooks.mode
        # The compiler takes gradients too, but of fake tensors, and never accumulates them.
        if not (accumulates or mode.in_backward or (not mode.enabled and all(map(is_plain, roots)))):
            return
        recording = mode.enabled and not self.recorder.over_limit
        self.recorder.unseen_nodes.read_graph(roots, recording, self.context.own_nodes, accumulates)
        if accumulates:
            self.schedule.nan_monitor.before_backward(roots, self.recorder.unseen_nodes.size, recording)

    def _after_backward(self, roots: Any, accumulates: bool, measured: BackwardPass | None) -> None:
        if not (accumulates and self._in_training_loop) or is_transforming():
            return
        self.context.guarded(self.schedule.nan_monitor.after_backward)(_tensors(roots))
        if measured:
            self.context.guarded(self.context.rules.after_backward)(measured)
        self.context.tracer.after_backward()
        self.schedule.await_forward()

    def _is_outermost_step(self) -> bool:
        """Returns False for a step that a wrapping optimizer makes from inside its own."""
        return self._in_training_loop and optimizer_step_depth() <= 1

    def _history(self, optimizer: Optimizer) -> _OptimizerHistory:
        return self._histories.get(optimizer) or self._histories.setdefault(optimizer, _OptimizerHistory(optimizer))

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if not self._is_outermost_step():
            if not (self._in_training_loop or self.context.in_own_code):
                self.queue.list_unchecked(step_name(optimizer), "it steps in a backward pass, or in another thread")
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        self._awaits_closure = callable(closure) and not isinstance(closure, torch.nn.Module)
        if not self._awaits_closure:
            return self._gradients_ready(optimizer)

        @wraps(closure)
        def hooked_closure(*given: Any, **named: Any) -> Any:
            self.call_hooks.mode.step_trace = None
            self.call_hooks.set_recording(self.schedule.checked)
            loss = closure(*given, **named)
            if not self._awaits_closure:  # The optimizer searches along a line, or looks at a second point.
                self._resume_step(optimizer)
            else:
                self._gradients_ready(optimizer)
            self._awaits_closure = False
            return loss

        if len(args) > 1:
            return (optimizer, hooked_closure, *args[2:]), kwargs
        return args, kwargs | {"closure": hooked_closure}

    def _gradients_ready(self, optimizer: Optimizer) -> None:
        self._note_device(optimizer.param_groups[0]["params"] if optimizer.param_groups else [])
        self._drop_running_step()
        self._tell_rules(self.context.rules.before_step, optimizer)
        self._running_step = self.context.guarded(self._begin_step)(optimizer)
        self._watch_step()

    def _resume_step(self, optimizer: Optimizer) -> None:
        self.context.guarded(self.schedule.nan_monitor.before_step)(optimizer, self.schedule.checked)
        self._tell_rules(self.context.rules.before_step, optimizer)
        if self._running_step:
            self.context.guarded(self._running_step.follow_new_gradients)()
        self._watch_step()

    def _tell_rules(self, event: Callable[[Optimizer], None], optimizer: Optimizer) -> None:
        if self.schedule.checked:
            self.context.guarded(event)(optimizer)

    def _watch_step(self) -> None:
        """The ops inside a step are watched only if the step is checked by following them."""
        trace = self.call_hooks.mode.step_trace = self._running_step.trace if self._running_step else None
        self.call_hooks.set_recording(trace is not None)

    def _begin_step(self, optimizer: Optimizer) -> RecordedStep | None:
        history, schedule, name = self._history(optimizer), self.schedule, step_name(optimizer)
        schedule.nan_monitor.before_step(optimizer, schedule.checked)
        self.context.rules.tell(lambda rule: rule.every_step(optimizer))
        self.recorder.unseen_nodes.note_code((name, hash(history.weight_ids)), schedule.checked)
        warmed_up = history.lost_updates.rate.follow(optimizer, may_synchronize=schedule.checked)
        is_new = history.steps < FIRST_STEPS and self.queue.step > FIRST_STEPS
        self.context.tracer.before_step(optimizer, is_new)
        # A step can be checked without its forward pass, so a new optimizer, or one that has warmed up, is checked now.
        extra = (warmed_up or is_new) and (schedule.take_extra_check() or name not in self._checked_step_names)
        if not (schedule.checked or extra):
            return None
        self._checked_step_names.add(name)
        return record_step(self.context, optimizer, even_if_not_due=extra, is_first=not history.steps)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._is_outermost_step():
            return
        if self._awaits_closure:
            self.queue.list_unchecked(step_name(optimizer), "it was given a closure, and did not call it")
        history = self._history(optimizer)
        step, self._running_step, self.call_hooks.mode.step_trace = self._running_step, None, None
        if step:
            self.context.guarded(step.finish)(history.lost_updates)
        self.context.tracer.after_step(optimizer)
        history.steps += 1
        # Optimizers that take turns share a training step. The next has begun when a weight is updated again, or when
        # an optimizer that was not there at the start takes over.
        others = self._taking_turns
        updates_again = history in others or any(history.weight_ids & other.weight_ids for other in others)
        takes_over = history.steps == 1 and self.queue.step > FIRST_STEPS
        if updates_again or takes_over or not others:
            self._taking_turns = [history]
            self.schedule.end_step()
        else:
            self._taking_turns.append(history)
            self.call_hooks.set_recording(self.schedule.checked)
        # This is about the gradients that the next step starts from, so it is that step which must be checked.
        self._tell_rules(self.context.rules.after_step, optimizer)

    def _scale_updated(self, scaler: Any) -> None:
        if not (self.call_hooks.on_watched_thread and scaler.is_enabled()):
            return
        schedule, monitor = self.schedule, self.schedule.nan_monitor
        skipped = self.context.guarded(monitor.scale_updated)(scaler)
        if skipped:
            self.context.tracer.skip_batch()
        if skipped and monitor.overflows.collapsed:  # The optimizer may never step again.
            schedule.end_step()
        elif (skipped and schedule.checked) or monitor.overflows.scale_is_falling:
            self.context.guarded(self.recorder.end_step)()
            schedule.set_checked(True, keep_activations=True)
