"""Checks an optimizer's step on samples of its parameters."""

from __future__ import annotations

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradlint.audit.capture.tensors import is_plain, local_shard, nonfinite_kind
from gradlint.audit.coverage.call_site import CallSite, Job
from gradlint.audit.optimizer.lost_updates import LostUpdates, UpdateSize
from gradlint.audit.step.context import AuditContext
from gradlint.call.call import Call, Run
from gradlint.call.isolation import isolated
from gradlint.call.replay import Named
from gradlint.call.source_location import Location
from gradlint.device.fallback import cpu_fallbacks
from gradlint.op_rules.optimizers import StepReference, step_reference
from gradlint.oracle.judge import judge
from gradlint.oracle.reference.runs import Reference
from gradlint.torch_private import has_step_hooks, scaler_state

SAMPLE_ELEMENTS = 2048
_OWN_STEP = "it was compared with this optimizer's own step in float64, which would repeat a wrong formula"


def _as_numbers(option: Any) -> Any:
    """Reads an option that may be a tensor, as `lr` may, or a tuple of them, as `betas` may."""
    if isinstance(option, tuple):
        return tuple(map(_as_numbers, option))
    return option.item() if torch.is_tensor(option) else option


def _sample(tensor: Tensor) -> Tensor:
    """Copies an even spread of elements, and the last ones, which vectorised kernels treat separately."""
    flat = local_shard(tensor).detach().reshape(-1)
    tail = max(len(flat) - 64, 0)
    return torch.cat([flat[: tail : len(flat) // SAMPLE_ELEMENTS + 1], flat[tail:]]).cpu()


def _sample_state(state: dict[str, Any], param: Tensor) -> tuple[Named, dict[str, float]]:
    """Returns samples of the state's tensors that have the parameter's shape, and the rest of it as numbers."""
    shaped = {n: v for n, v in state.items() if torch.is_tensor(v) and v.shape == param.shape and n != "step"}
    numbers = {name: float(value) for name, value in state.items() if name not in shaped and value is not None}
    return {name: _sample(tensor) for name, tensor in shaped.items()}, numbers


@dataclass
class _Update:
    """Samples of one parameter and its state, from before and after a step."""

    site: CallSite
    location: Location
    use: int
    elements: int
    # This is the optimizer's formula, with this step's options and numbers bound.
    rule: partial[Named]
    independent: bool
    before: Named
    after: Named = field(default_factory=dict)
    fell_back: tuple[str, ...] = ()

    def formula(self, **tensors: Tensor) -> Named:
        new = self.rule(tensors)
        return {"update": new.pop("param") - tensors["param"], **new}

    def check(self) -> dict[str, Any]:
        """Judges the step, and says so if its reference was only the optimizer's own code."""
        call = Call(self.formula, self.before, formula=self.formula, may_rerun=False, forward_outputs=(), is_step=True)
        with isolated(None):
            reference = Reference(call, {})
            # This is exact, as the difference of two nearby numbers of a coarser dtype.
            update = self.after["param"].double() - self.before["param"].double()
            state = {name: self.after[name] for name in reference.exact.outputs if name in self.after}
            verdict = judge(call, Run({"update": update.float(), **state}, {}, fell_back=self.fell_back), reference)
        return (verdict if self.independent else replace(verdict.noting(_OWN_STEP), route="float64")).fields()

    def size(self) -> UpdateSize:
        exact = self.formula(**{name: tensor.double() for name, tensor in self.before.items()})["update"].abs()
        lost = exact * (self.after["param"] == self.before["param"])
        name = self.location.module or f"the {self.site.shapes} parameter"
        return UpdateSize(name, self.elements, float(exact.mean()), float(lost.mean()))


class RecordedStep:
    """One call of `optimizer.step`. It must be made when the gradients are ready, and before the weights change.

    With `even_if_not_due`, parameters are checked though they have had their check in this round.
    """

    def __init__(
        self, context: AuditContext, optimizer: Optimizer, reference: StepReference, even_if_not_due: bool
    ) -> None:
        self.optimizer, self.queue, self.op = optimizer, context.queue, step_name(optimizer)
        self.source, queue = context.locator.here().source, context.queue
        self.updates: dict[Tensor, _Update] = {}
        self._watch, self._fell_back = ExitStack(), list[list[str]]()
        # A GradScaler leaves it to a fused optimizer to unscale, and to skip the step.
        found_inf, scale = scaler_state(optimizer)
        if found_inf:
            return
        for number, group in enumerate(optimizer.param_groups):
            options = {name: _as_numbers(v) for name, v in group.items() if name not in ("params", "param_names")}
            for param in group["params"]:
                if param.grad is None or not local_shard(param).numel():
                    continue
                if not (is_plain(local_shard(param)) and is_plain(local_shard(param.grad))):
                    queue.list_unchecked(self.op, "a parameter or its gradient is sparse, complex or subclassed")
                    continue
                state, location = optimizer.state.get(param, {}), Location(context.locator.name_of(param), self.source)
                key = self.op, number, param.shape, param.stride(), param.dtype, param.device, bool(state)
                if even_if_not_due and key in queue.sites:
                    queue.sites[key].make_due()
                wanted = queue.wants(key)
                site, use = queue.count_use(key, partial(CallSite.of_call, self.op, [param], [], location))
                if wanted:
                    tensors, numbers = _sample_state(state, param)
                    gradient = _sample(param.grad) / (1 if scale is None else float(scale))
                    before = {"param": _sample(param), "grad": gradient, **tensors}
                    rule = partial(reference.formula, options, numbers)
                    update = _Update(site, location, use, param.numel(), rule, reference.independent, before)
                    self.updates[param] = update
        for device in {param.device.type: param.device for param in self.updates}.values():
            self._fell_back.append(self._watch.enter_context(cpu_fallbacks(device)))

    def stop_watching(self) -> None:
        """Stops looking for ops that fall back to the CPU. It must be called even if the step raised."""
        self._watch.close()

    def finish(self, lost_updates: LostUpdates) -> None:
        """Samples the parameters again after the step, queues their checks, and measures what rounding took away."""
        self.stop_watching()
        queue, by_dtype = self.queue, defaultdict(list)
        for param, update in self.updates.items():
            update.site.turn += 1
            if any(map(nonfinite_kind, update.before.values())):
                update.site.give_up("its inputs were not finite")
                continue
            update.after = {"param": _sample(param), **_sample_state(self.optimizer.state.get(param, {}), param)[0]}
            update.fell_back = tuple(dict.fromkeys(op for ops in self._fell_back for op in ops))
            queue.add(Job(update.site, update.location, queue.step, update.check, update.use))
            by_dtype[update.site.dtype].append(update)
        for dtype, updates in by_dtype.items():
            site = queue.sites.setdefault((self.op, dtype), CallSite(self.op, dtype, "", Location(None, self.source)))
            with isolated(None):
                lost_updates.measure(site, [update.size() for update in updates], queue.step)


def step_name(optimizer: Optimizer) -> str:
    return f"{type(optimizer).__name__}.step"


def record_step(context: AuditContext, optimizer: Optimizer, even_if_not_due: bool) -> RecordedStep | None:
    """Starts to record a step, or lists the optimizer as unchecked and returns None."""
    if step_name(optimizer) in context.settings.ignore:
        reason = "it was ignored on request"
    elif has_step_hooks(optimizer):
        reason = "it has step hooks, whose work cannot be told from its own"
    elif reference := step_reference(optimizer):
        return RecordedStep(context, optimizer, reference, even_if_not_due)
    else:
        reason = "gradlint has no formula for this optimizer's step"
    context.queue.list_unchecked(step_name(optimizer), reason)
    return None
