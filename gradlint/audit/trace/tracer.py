"""Decides which steps are traced, passes on what the hooks see of them, and gathers the trace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from gradlint.audit.coverage.call_site import internal_failure
from gradlint.audit.dataflow.events import Op
from gradlint.audit.dataflow.ranks import world_size
from gradlint.audit.settings import FIRST_STEPS, Settings
from gradlint.audit.trace.names import Names
from gradlint.audit.trace.places import ModuleCall, Places
from gradlint.audit.trace.weights import Weights, settings_of
from gradlint.call.tensors import tensors_among
from gradlint.report.trace.records import Step, Trace, packed
from gradlint.torch_private import scaler_state

T = TypeVar("T")
Guard = Callable[[Callable[..., T]], Callable[..., T | None]]

# On these steps only the weights' values and the optimizer's settings are recorded.
SPARSE_STEPS = (4, 8, 16, 32, 64, 128, 256)
# When more later rounds than this have been traced, every other one is dropped.
MOST_ROUNDS = 6
# This many steps of optimizers that take over later, as after a resume, are recorded without their forward pass.
MOST_NEW_OPTIMIZER_STEPS = 4
# A frozen model that runs under `no_grad`, as a teacher does, is recorded this many times before a backward pass.
_MOST_FROZEN_CALLS = 4


def _only_prepares(module: nn.Module, args: Any, kwargs: Any) -> bool:
    """Returns whether an outermost call has neither weights nor a graph, as with a transform of the data or a metric.

    How often those run depends on loader workers and evaluations. What they give the model is recorded as its data.
    """
    has_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_among((args, kwargs)))
    return not has_graph and next(module.parameters(), None) is None


class Tracer:
    """Its methods guard themselves. If one fails, the trace ends there and says so, and the audit goes on."""

    def __init__(self, settings: Settings, guarded: Guard[Any]) -> None:
        self._settings, self._guarded = settings, guarded
        self._names = Names()
        self.places, self._weights = Places(self._guard_places), Weights(self._names)
        self._steps: list[Step] = []
        self._note = ""
        self._seed, self._rank, self._world_size = 0, 0, 1
        self._number = self._turn = self._skipped = 0
        # The running step has its modules recorded, and its optimizer's step has its gradients and updates.
        self.follows_modules = self._follows_update = False
        # This has the fields of the optimizer's step that is being recorded.
        self._optimizer_fields: dict[str, Any] | None = None
        self._passes_before_step = 0
        self._round_stride, self._new_optimizer_steps = 1, 0
        # The program is inside this many modules whose calls are left out.
        self._hidden_depth = 0

    def _guard(self, work: Callable[..., T]) -> Callable[..., T | None]:
        def attempt(*args: Any) -> T | None:
            try:
                return None if self._note else work(*args)
            except Exception as error:
                self._note = f"the trace ends before step {self._number}, because {internal_failure(error)}"
                self.follows_modules = False
                return None

        return self._guarded(attempt)

    def _guard_places(self, work: Callable[..., T]) -> Callable[..., T | None]:
        """A graph may outlive the traced step that hooked it."""
        guarded = self._guard(work)
        return lambda *args: guarded(*args) if self.follows_modules else None

    def _is_kept(self, number: int) -> bool:
        """Returns whether the step with this number is traced whole. Timing plays no part, so two runs agree."""
        is_round = number % (self._settings.every * self._round_stride) == 0
        return number <= FIRST_STEPS or number in self._settings.at or is_round

    def begin_step(self, number: int) -> None:
        self._number, self._turn = number, 0
        self.follows_modules = self._is_kept(number) and not (self._settings.is_test or self._note)
        if self.follows_modules:
            self._names.begin_step()

    def around_module(self, module: nn.Module, call: Callable[..., T], args: Any, kwargs: Any) -> T:
        """Returns `call(*args, **kwargs)`, which runs the module."""
        if self._hidden_depth:
            return call(*args, **kwargs)
        outer = self.places.running
        if outer is None and self._guard(_only_prepares)(module, args, kwargs):
            return call(*args, **kwargs)
        record = self._guard(self._before_module)(module, args, kwargs)
        is_hidden = record is None and outer is None
        self._hidden_depth += is_hidden
        try:
            result = call(*args, **kwargs)
        finally:
            self._hidden_depth -= is_hidden
            self.places.running = outer
        if record:
            self._guard(self.places.after_module)(record, result)
        return result

    def _before_module(self, module: nn.Module, args: Any, kwargs: Any) -> ModuleCall | None:
        caller = self.places.running
        is_inference = caller is None and not torch.is_grad_enabled()
        # An evaluation, or a pass that only samples from the model, is no part of the step.
        if is_inference and any(param.requires_grad for param in module.parameters()):
            return None
        if not self._names.knows(module):
            # A frozen copy that only one run evaluates must not take the name of the model.
            tensors = self._names.add(module, f"{caller.name}." if caller else "frozen " if is_inference else "")
            if self._number == 1 or self._number in self._settings.at:
                self._weights.add_model(tensors)
        name = self._names.of_module(module)
        # A wrapper such as DDP has the name of the module inside it, and stands for that.
        if (caller and caller.name == name) or (is_inference and self.places.calls_of(name) >= _MOST_FROZEN_CALLS):
            return None
        if caller is None and not is_inference:
            self.places.note_mode(name, module.training)
        return self.places.before_module(name, module, args, kwargs)

    def after_op(self, op: Op) -> None:
        if self.follows_modules and not self._hidden_depth:
            self._guard(self.places.after_op)(op)

    def before_backward(self, roots: list[Tensor], is_followed: bool) -> None:
        if self.follows_modules and is_followed:
            self._guard(self.places.before_backward)(roots)
        elif self.follows_modules:
            self.places.is_cut = True

    def after_backward(self) -> None:
        if self.follows_modules:
            self.places.after_backward()

    def before_step(self, optimizer: Optimizer, is_new: bool) -> None:
        """`is_new` is for the first steps of an optimizer that takes over later."""
        is_extra = is_new and not self.follows_modules and self._new_optimizer_steps < MOST_NEW_OPTIMIZER_STEPS
        self._new_optimizer_steps += is_extra
        self._follows_update = self.follows_modules or is_extra
        if self._follows_update or self._number in SPARSE_STEPS:
            self._guard(self._before_step)(optimizer)

    def _before_step(self, optimizer: Optimizer) -> None:
        if (found_inf := scaler_state(optimizer)[0]) is not None and found_inf.item():
            return self.skip_batch()
        groups = tuple(map(settings_of, optimizer.param_groups))
        self._optimizer_fields = {"optimizer": type(optimizer).__name__, "groups": groups}
        self._passes_before_step = self.places.passes
        return self._weights.before_step(optimizer, self._follows_update)

    def after_step(self, optimizer: Optimizer) -> None:
        if self._optimizer_fields:
            # A closure that runs again, as in a line search, runs on weights that the optimizer has already changed.
            self.places.forget_since(self._passes_before_step)
            if self._follows_update:
                self._guard(self._weights.after_step)(optimizer)
            self._guard(self._close_step)()
        self._turn += 1

    def skip_batch(self) -> None:
        """Forgets a batch whose gradients overflowed under a GradScaler, since nothing came of it."""
        if self.places.passes:
            self._skipped += 1
            self.places.drop()

    def _close_step(self) -> None:
        if not self._steps:
            self._seed, self._world_size = torch.initial_seed(), world_size()
            self._rank = dist.get_rank() if self._world_size > 1 else 0
        fields: dict[str, Any] = {"passes": self.places.passes, "is_cut": self.places.is_cut, "skipped": self._skipped}
        fields |= self.places.arithmetic.fields()
        fields |= {"places": self.places.take(self._rank), "weights": self._weights.take()}
        self._steps.append(Step(number=self._number, turn=self._turn, **fields, **(self._optimizer_fields or {})))
        self._optimizer_fields, self._skipped = None, 0
        if self._number >= self._settings.every * self._round_stride * (MOST_ROUNDS + 1):
            self._round_stride *= 2
            self._steps = [step for step in self._steps if not step.places or self._is_kept(step.number)]

    def finish(self) -> None:
        """Keeps the backward passes that no optimizer's step followed, as in a loop that updates weights by hand."""
        if self.follows_modules and self.places.passes:
            self._optimizer_fields = None
            self._guard(self._close_step)()
        self.follows_modules = False

    def packed(self) -> str | None:
        if not (self._steps or self._note):
            return None
        job = {"seed": self._seed, "ranks": (self._rank,), "world_size": self._world_size}
        return packed(Trace(steps=tuple(self._steps), note=self._note, **job))
