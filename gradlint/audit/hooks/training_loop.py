"""What is heard on every step, checked or not: backward passes, optimizers' steps and a GradScaler's updates."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.audit.capture.invocation import is_plain
from gradlint.audit.hooks.torch_functions import replaced
from gradlint.audit.optimizer.lost_updates import Stalls
from gradlint.audit.optimizer.step import Step, name_of, rule_or_note
from gradlint.audit.schedule import FIRST_STEPS, Schedule
from gradlint.torch_private import BACKWARD_ENTRY, current_node, is_transforming, optimizer_step_depth


class _Optimizer:
    """What is remembered of one."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.steps = 0
        self.weights = frozenset(id(param) for group in optimizer.param_groups for param in group["params"])
        self.stalls = Stalls(optimizer)


class Loop:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.taps, self.observer = schedule, schedule.taps, schedule.observer
        self._optimizers = WeakIdKeyDictionary()
        # The optimizer that ended the last step, those that have stepped since, and all that were ever checked.
        self._in_turn: list[_Optimizer] = []
        self._kinds: set[str] = set()
        self._update: Step | None = None

    def hook(self, stack: ExitStack) -> None:
        """Each hook is kept from the compiler, which would otherwise trace it."""
        eager: Callable[..., Any] = torch.compiler.disable
        update, scale_updated = torch.amp.GradScaler.update, eager(self._scale_updated)
        backward, before_backward = getattr(*BACKWARD_ENTRY), eager(self._before_backward)

        @wraps(update)
        def noting_update(scaler: Any, *args: Any, **kwargs: Any) -> None:
            update(scaler, *args, **kwargs)
            scale_updated(scaler)

        def noting_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
            before_backward(roots, kwargs.get("accumulate_grad"))
            return backward(roots, *args, **kwargs)

        stack.enter_context(replaced(torch.amp.GradScaler, "update", noting_update))
        stack.enter_context(replaced(*BACKWARD_ENTRY, eager(noting_backward, recursive=False)))
        stack.enter_context(register_optimizer_step_pre_hook(eager(self._before_step)))
        stack.enter_context(register_optimizer_step_post_hook(eager(self._after_step)))

    def wind_up(self) -> None:
        for known in self._optimizers.values():
            known.stalls.settle()

    @property
    def _in_the_loop(self) -> bool:
        """Not in another thread, inside a backward pass, or in a check."""
        return self.taps.at_home and current_node() is None and not self.observer.busy

    def _before_backward(self, roots: Any, accumulates: bool) -> None:
        if self._in_the_loop and not is_transforming():
            self.observer.shielded(self._look_at)([root for root in roots if isinstance(root, Tensor)], accumulates)

    def _look_at(self, roots: list[Tensor], accumulates: bool) -> None:
        # The compiler takes gradients too, but of stand-ins, and never accumulates them.
        if not (accumulates or self.taps.in_backward or (not self.taps.on and all(map(is_plain, roots)))):
            return
        self.observer.census.count(roots, watched=self.taps.on and not self.observer.tired)
        if accumulates:
            self.schedule.lookout.before_backward(roots)

    def _is_a_step(self) -> bool:
        """Not one that another optimizer's step makes."""
        return self._in_the_loop and optimizer_step_depth() <= 1

    def _known(self, optimizer: Optimizer) -> _Optimizer:
        return self._optimizers.get(optimizer) or self._optimizers.setdefault(optimizer, _Optimizer(optimizer))

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if not self._is_a_step():
            if not (self._in_the_loop or self.observer.busy):
                self.observer.ledger.unchecked(name_of(optimizer), "it steps in a backward pass, or in another thread")
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return self._gradients_ready(optimizer)

        def noting_closure() -> Any:
            self.taps.switch(self.schedule.checked)
            loss = closure()
            self._gradients_ready(optimizer)
            return loss

        if len(args) > 1:
            return (optimizer, noting_closure, *args[2:]), kwargs
        return args, kwargs | {"closure": noting_closure}

    def _gradients_ready(self, optimizer: Optimizer) -> None:
        self._update = self.observer.shielded(self._begin_update)(optimizer)
        # An optimizer that has no rule stays watched, so that at least its ops are checked.
        if self._update:
            self.taps.switch(False)

    def _begin_update(self, optimizer: Optimizer) -> Step | None:
        known, observer, name = self._known(optimizer), self.observer, name_of(optimizer)
        self.schedule.lookout.before_step(optimizer)
        observer.census.meet((name, hash(known.weights)), self.schedule.checked)
        warmed_up = known.stalls.rate.follow(optimizer, self.schedule.checked)
        # A step needs no taps, so an optimizer that is new, or has just warmed up, is checked at once.
        afresh = warmed_up or (known.steps < FIRST_STEPS and observer.ledger.step > FIRST_STEPS)
        afresh = afresh and (self.schedule.extra_check() or name not in self._kinds)
        if not (self.schedule.checked or afresh):
            return None
        self._kinds.add(name)
        rule = rule_or_note(optimizer, observer.ledger, observer.settings.ignore)
        return Step(optimizer, rule, observer, known.stalls, afresh) if rule else None

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._is_a_step():
            return
        update, self._update = self._update, None
        if update:
            self.observer.shielded(update.taken)()
        known = self._known(optimizer)
        known.steps += 1
        # Optimizers that take turns share a step. The next has begun when a weight is updated again, or when an
        # optimizer that was not there at the start takes over.
        again = known in self._in_turn or any(not known.weights.isdisjoint(other.weights) for other in self._in_turn)
        if again or not self._in_turn or (known.steps == 1 and self.observer.ledger.step > FIRST_STEPS):
            self._in_turn = [known]
            self.schedule.end_step()
        else:
            self._in_turn.append(known)
            self.taps.switch(self.schedule.checked)

    def _scale_updated(self, scaler: Any) -> None:
        if not (self.taps.at_home and scaler.is_enabled()):
            return
        schedule, lookout = self.schedule, self.schedule.lookout
        skipped = self.observer.shielded(lookout.scale_updated)(scaler)
        if skipped and lookout.collapsed:  # no real step may ever come
            schedule.end_step()
        elif (skipped and schedule.checked) or lookout.alarmed:
            self.observer.shielded(self.observer.end_step)()
            schedule.watch(checked=True, closely=True)
