"""Checks an optimizer's step on samples of its parameters: against a formula, or else by following its ops."""

from __future__ import annotations

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradlint.audit.capture.sampling import sample
from gradlint.audit.capture.tensors import is_plain, local_shard, nonfinite_kind
from gradlint.audit.coverage.call_site import IGNORED, CallSite, Job
from gradlint.audit.optimizer.lost_updates import LostUpdates, MeasuredParam
from gradlint.audit.optimizer.trace import StepTrace
from gradlint.audit.optimizer.updates import FormulaUpdate, TracedUpdate, Update
from gradlint.audit.step.context import AuditContext
from gradlint.call.isolation import isolated
from gradlint.call.replay import Named
from gradlint.call.source_location import Location
from gradlint.call.tensors import tensors_among
from gradlint.device.fallback import cpu_fallbacks
from gradlint.op_rules.optimizers import SCALAR_STATE, step_formula
from gradlint.torch_private import has_step_hooks, scaler_state


def _as_numbers(option: Any) -> Any:
    """Reads an option that may be a tensor, as `lr` may, or a tuple of them, as `betas` may."""
    if isinstance(option, tuple):
        return tuple(map(_as_numbers, option))
    return option.item() if torch.is_tensor(option) else option


def _sample_state(state: Any, param: Tensor) -> Named:
    """Returns samples of the state's tensors that have a value for each element of the parameter."""
    named = state.items() if isinstance(state, dict) else ()
    shards = {name: local_shard(value) for name, value in named if torch.is_tensor(value) and name not in SCALAR_STATE}
    shape = local_shard(param).shape
    return {name: sample(t) for name, t in shards.items() if is_plain(t) and t.shape == shape and t.element_size() > 1}


def _obstacle(param: Tensor, gradient: Tensor) -> str:
    """Returns why the step of a parameter cannot be checked, or an empty string if it can."""
    if not (is_plain(local_shard(param)) and is_plain(local_shard(gradient))):
        return "a parameter or its gradient is sparse, complex or subclassed"
    if getattr(param, "placements", None) != getattr(gradient, "placements", None):
        return "a gradient has other placements than its parameter, so the step exchanges it between ranks"
    return ""


class _Sampled(NamedTuple):
    site: CallSite
    location: Location
    use: int
    update: Update


def _check(update: Update, fell_back: tuple[str, ...]) -> dict[str, Any]:
    with isolated(None):
        return update.verdict().after_fallback(fell_back).fields()


class RecordedStep:
    """One call of `optimizer.step`. It must be made when the gradients are ready, and before the weights change.

    With `even_if_not_due`, parameters are checked though they have had their check in this round. `is_first` says that
    the optimizer has never stepped before.
    """

    def __init__(self, context: AuditContext, optimizer: Optimizer, even_if_not_due: bool, is_first: bool) -> None:
        self.optimizer, self.queue, self.op = optimizer, context.queue, step_name(optimizer)
        self.source, queue = context.locator.here().source, context.queue
        # The optimizer's own hooks run within the step, and may do what its formula does not.
        self._formula = None if has_step_hooks(optimizer) else step_formula(optimizer)
        self._trace = StepTrace(context)
        context.note_training()
        self._sampled: dict[Tensor, _Sampled] = {}
        self._watch, self._fell_back = ExitStack(), list[list[str]]()
        # A GradScaler leaves it to a fused optimizer to unscale, and to skip the step.
        found_inf, self._scale = scaler_state(optimizer)
        if found_inf:
            return
        for number, group in enumerate(optimizer.param_groups):
            for param in group["params"]:
                if param.grad is None or not local_shard(param).numel():
                    continue
                if obstacle := _obstacle(param, param.grad):
                    queue.list_unchecked(self.op, obstacle)
                    continue
                state, location = optimizer.state.get(param, {}), Location(context.locator.name_of(param), self.source)
                # An unknown optimizer may keep its state anywhere.
                has_state = bool(state) or not (self._formula or is_first)
                key = self.op, number, param.shape, param.stride(), param.dtype, param.device, has_state
                if even_if_not_due and key in queue.sites:
                    queue.sites[key].make_due()
                wanted = queue.wants(key)
                site, use = queue.count_use(key, partial(CallSite.of_call, self.op, [param], [], location))
                if wanted:
                    self._sampled[param] = _Sampled(site, location, use, self._begin_update(param, group, state))
        for device in {param.device.type: param.device for param in self._sampled}.values():
            self._fell_back.append(self._watch.enter_context(cpu_fallbacks(device)))

    def _begin_update(self, param: Tensor, group: dict[str, Any], state: Any) -> Update:
        assert param.grad is not None
        before = {"param": sample(param), "grad": sample(param.grad) / float(self._scale or 1)}
        if not self._formula:
            return TracedUpdate(before, self._trace.follow(param, tensors_among((param.grad, state))))
        tensors = _sample_state(state, param)
        numbers = {name: float(value) for name, value in state.items() if name not in tensors and value is not None}
        options = {name: _as_numbers(value) for name, value in group.items() if name not in ("params", "param_names")}
        return FormulaUpdate(before | tensors, self._formula, options, numbers)

    @property
    def trace(self) -> StepTrace | None:
        """This must receive the step's torch calls, unless it is None."""
        return self._trace if self._trace.params else None

    def follow_new_gradients(self) -> None:
        """Call this when the step has run its closure again."""
        for param in self._trace.params:
            self._trace.follow(param, tensors_among(param.grad))

    def stop_watching(self) -> None:
        """Stops looking for ops that fall back to the CPU. It must be called even if the step raised."""
        self._watch.close()

    def finish(self, lost_updates: LostUpdates) -> None:
        """Samples the parameters again after the step, queues their checks, and measures what rounding took away."""
        self.stop_watching()
        queue, by_dtype = self.queue, defaultdict(list)
        fell_back = tuple(dict.fromkeys(op for ops in self._fell_back for op in ops))
        for param, (site, location, use, update) in self._sampled.items():
            site.turn += 1
            if any(map(nonfinite_kind, update.before.values())):
                site.give_up("its inputs were not finite")
                continue
            update.after = _sample_state(self.optimizer.state.get(param), param) | {"param": sample(param)}
            queue.add(Job(site, location, queue.step, partial(_check, update, fell_back), use))
            by_dtype[site.dtype].append((location.module or f"the {site.shapes} parameter", param.numel(), update))
        for dtype, updates in by_dtype.items():
            site = queue.sites.setdefault((self.op, dtype), CallSite(self.op, dtype, "", Location(None, self.source)))
            with isolated(None):
                params = [MeasuredParam(name, n, u.unchanged_share, u.rounding()) for name, n, u in updates]
            lost_updates.measure(site, params, queue.step)


def step_name(optimizer: Optimizer) -> str:
    return f"{type(optimizer).__name__}.step"


def record_step(
    context: AuditContext, optimizer: Optimizer, even_if_not_due: bool, is_first: bool
) -> RecordedStep | None:
    """Starts to record a step, or lists the optimizer as unchecked and returns None."""
    if step_name(optimizer) in context.settings.ignore:
        context.queue.list_unchecked(step_name(optimizer), IGNORED)
        return None
    return RecordedStep(context, optimizer, even_if_not_due, is_first)
