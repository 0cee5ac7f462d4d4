"""Checks an optimizer's step on samples of its parameters, and looks for updates that rounding takes away."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradlint.audit.invocation import is_plain, local
from gradlint.audit.isolation import apart
from gradlint.audit.ledger import Entry, Job, Ledger, new_entry
from gradlint.audit.nonfinite import level
from gradlint.audit.place import Place, Places
from gradlint.audit.rules import Rule, rule_of
from gradlint.oracle import Reference, Run, judge
from gradlint.torch_private import has_step_hooks
from gradlint.workload.execute import Named

SAMPLE = 2048
# An update is lost when this share of it, by size, leaves its weights as they were.
LOST = 0.5


def _numbers(value: Any) -> Any:
    return (
        tuple(map(_numbers, value)) if isinstance(value, tuple) else value.item() if torch.is_tensor(value) else value
    )


def _sample(tensor: Tensor) -> Tensor:
    """An even spread, and the last elements, which vectorised kernels treat apart."""
    flat = local(tensor).detach().reshape(-1)
    return torch.cat([flat[: -64 : len(flat) // SAMPLE + 1], flat[-64:]]).cpu()


def _split(state: dict[str, Any], param: Tensor) -> tuple[Named, dict[str, float]]:
    shaped = {n: v for n, v in state.items() if torch.is_tensor(v) and v.shape == param.shape and n != "step"}
    numbers = {name: float(value) for name, value in state.items() if name not in shaped and value is not None}
    return {name: _sample(tensor) for name, tensor in shaped.items()}, numbers


@dataclass
class _Update:
    entry: Entry
    place: Place
    count: int
    # The rule, at this step's options and state.
    rule: partial[Named]
    before: Named
    after: Named = field(default_factory=dict)

    def formula(self, **tensors: Tensor) -> Named:
        new = self.rule(tensors)
        return {"update": new.pop("param") - tensors["param"], **new}

    def check(self) -> dict[str, Any]:
        with apart(None):
            reference = Reference(self.formula, self.before, {}, independent=True)
            # Exact, as the difference of two nearby numbers of a coarser dtype.
            update = self.after["param"].double() - self.before["param"].double()
            got = {name: self.after[name] for name in reference.exact.outputs if name in self.after}
            return judge(Run({"update": update.float(), **got}, {}), reference, step=True, forward=()).fields()

    def sizes(self) -> tuple[float, float]:
        """The mean size of the exact update, and of the part of it that did not move its weight."""
        exact = Reference(self.formula, self.before, {}).exact.outputs["update"].abs()
        return float(exact.mean()), float((exact * (self.after["param"] == self.before["param"])).mean())


def _lost(updates: list[_Update]) -> dict[str, Any]:
    with apart(None):
        sizes = [update.sizes() for update in updates]
    total = sum(size * update.count for (size, _), update in zip(sizes, updates, strict=True))
    lost = sum(part * update.count for (_, part), update in zip(sizes, updates, strict=True))
    dtype = updates[0].entry.dtype
    half = dtype in ("float16", "bfloat16")
    if lost > LOST * total:
        found = f"{lost / total:.0%} of the update to the weights"
    else:
        # In float32 some parameter always has next to no gradient. In half, ordinary ones such as a norm's gain stall.
        least = total / sum(update.count for update in updates) / 10
        shares = [(part / size, u) for (size, part), u in zip(sizes, updates, strict=True) if size > least]
        share, worst = max(shares, key=lambda pair: pair[0], default=(0.0, updates[0]))
        if share <= LOST or not half:
            return {"status": "pass"}
        found = f"{share:.0%} of the update to {worst.place.module or f'the {worst.entry.shapes} parameter'}"
    cure = "keep a copy of the weights in float32" if half else "unless this is a warm-up, raise the learning rate"
    message = f"{found} is too small for {dtype} to hold, and changes nothing; {cure}"
    return {"status": "warn", "cause": "lost updates", "message": message}


class Step:
    """One call of `optimizer.step`. Made once the gradients are there."""

    def __init__(self, optimizer: Optimizer, rule: Rule, ledger: Ledger, places: Places) -> None:
        self.optimizer, self.ledger, self.op = optimizer, ledger, name_of(optimizer)
        self.source = places.here().source
        self.updates: dict[Tensor, _Update] = {}
        # A GradScaler leaves it to a fused optimizer to unscale, and to skip the step.
        if getattr(optimizer, "found_inf", 0):
            return
        scale = getattr(optimizer, "grad_scale", None)
        for number, group in enumerate(optimizer.param_groups):
            options = {name: _numbers(value) for name, value in group.items() if name not in ("params", "param_names")}
            for param in group["params"]:
                if param.grad is None or not local(param).numel():
                    continue
                if not (is_plain(local(param)) and is_plain(local(param.grad))):
                    ledger.unchecked(self.op, "a parameter or its gradient is sparse, complex or subclassed")
                    continue
                state, place = optimizer.state.get(param, {}), Place(places.name_of(param), self.source)
                key: Any = (
                    type(optimizer),
                    number,
                    param.shape,
                    param.stride(),
                    param.dtype,
                    param.device,
                    bool(state),
                )
                wanted = ledger.wants(key)
                entry = ledger.meet(key, partial(new_entry, self.op, [param], [], place))
                if wanted:
                    tensors, numbers = _split(state, param)
                    gradient = _sample(param.grad) / (1 if scale is None else float(scale))
                    before = {"param": _sample(param), "grad": gradient, **tensors}
                    self.updates[param] = _Update(entry, place, param.numel(), partial(rule, options, numbers), before)

    def taken(self) -> None:
        ledger, usable = self.ledger, defaultdict(list)
        for param, update in self.updates.items():
            update.entry.turn += 1
            if any(map(level, update.before.values())):
                update.entry.reason, update.entry.due = "its inputs were not finite", 0
                continue
            update.after = {"param": _sample(param), **_split(self.optimizer.state.get(param, {}), param)[0]}
            update.entry.taken = True
            ledger.jobs.append(Job(update.entry, update.place, ledger.step, update.check))
            usable[update.entry.dtype].append(update)
        for dtype, updates in usable.items():
            place = Place(None, self.source)
            entry = ledger.meet((self.op, dtype), partial(Entry, self.op, dtype, "", place))
            entry.taken = True
            ledger.jobs.append(Job(entry, place, ledger.step, partial(_lost, updates)))


def name_of(optimizer: Optimizer) -> str:
    return f"{type(optimizer).__name__}.step"


def rule_or_note(optimizer: Optimizer, ledger: Ledger, ignored: tuple[str, ...]) -> Rule | None:
    if name_of(optimizer) in ignored:
        ledger.unchecked(name_of(optimizer), "it was ignored on request")
        return None
    if has_step_hooks(optimizer):
        ledger.unchecked(name_of(optimizer), "it has step hooks, whose work cannot be told from its own")
        return None
    rule = rule_of(optimizer)
    if rule is None:
        ledger.unchecked(name_of(optimizer), "gradlint has no formula for this optimizer's step")
    return rule
