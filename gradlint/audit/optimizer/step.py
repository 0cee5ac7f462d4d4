"""Checks an optimizer's step on samples of its parameters."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradlint.audit.capture.invocation import is_plain, local
from gradlint.audit.capture.recorder import Observer
from gradlint.audit.coverage.call_site import ATTEMPTS, Entry, Job, new_entry
from gradlint.audit.coverage.queue import Ledger
from gradlint.audit.nan.origin import level
from gradlint.audit.optimizer.lost_updates import Movement, Stalls
from gradlint.call.isolation import apart
from gradlint.call.replay import Named
from gradlint.call.source_location import Place
from gradlint.op_rules.optimizers import Rule, rule_of
from gradlint.oracle import Reference, Run, judge
from gradlint.torch_private import has_step_hooks

SAMPLE = 2048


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
    use: int
    elements: int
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

    def movement(self) -> Movement:
        exact = self.formula(**{name: tensor.double() for name, tensor in self.before.items()})["update"].abs()
        lost = exact * (self.after["param"] == self.before["param"])
        name = self.place.module or f"the {self.entry.shapes} parameter"
        return Movement(name, self.elements, float(exact.mean()), float(lost.mean()))


class Step:
    """One call of `optimizer.step`, made once the gradients are there. `afresh` checks it though no round is due."""

    def __init__(self, optimizer: Optimizer, rule: Rule, observer: Observer, stalls: Stalls, afresh: bool) -> None:
        self.optimizer, self.ledger, self.op, self.stalls = optimizer, observer.ledger, name_of(optimizer), stalls
        self.source, ledger = observer.places.here().source, observer.ledger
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
                state, place = optimizer.state.get(param, {}), Place(observer.places.name_of(param), self.source)
                key = self.op, number, param.shape, param.stride(), param.dtype, param.device, bool(state)
                if afresh and key in ledger.entries:
                    ledger.entries[key].due = ATTEMPTS
                wanted = ledger.wants(key)
                entry = ledger.meet(key, partial(new_entry, self.op, [param], [], place))
                if wanted:
                    tensors, numbers = _split(state, param)
                    gradient = _sample(param.grad) / (1 if scale is None else float(scale))
                    before = {"param": _sample(param), "grad": gradient, **tensors}
                    formula = partial(rule, options, numbers)
                    self.updates[param] = _Update(entry, place, entry.met - 1, param.numel(), formula, before)

    def taken(self) -> None:
        ledger, usable = self.ledger, defaultdict(list)
        for param, update in self.updates.items():
            update.entry.turn += 1
            if any(map(level, update.before.values())):
                update.entry.reason, update.entry.due = "its inputs were not finite", 0
                continue
            update.after = {"param": _sample(param), **_split(self.optimizer.state.get(param, {}), param)[0]}
            ledger.queue(Job(update.entry, update.place, ledger.step, update.check, update.use))
            usable[update.entry.dtype].append(update)
        for dtype, updates in usable.items():
            entry = ledger.entries.setdefault((self.op, dtype), Entry(self.op, dtype, "", Place(None, self.source)))
            with apart(None):
                self.stalls.measure(entry, [update.movement() for update in updates], ledger.step)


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
