"""Sketches the weights of a step, with their gradients and updates, and notes the optimizer's settings."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.audit.trace import sketches
from gradlint.audit.trace.names import Names
from gradlint.audit.trace.sketches import PendingSketch
from gradlint.op_rules.optimizers import IMPLEMENTATION_OPTIONS
from gradlint.report.trace.records import Setting, Weight
from gradlint.torch_private import scaler_state


def _setting(value: Any) -> Setting:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool | str):
        return value
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


def settings_of(group: dict[str, Any]) -> dict[str, Setting]:
    """Returns the options of a parameter group that say what is computed, with `betas` as two of them."""
    settings: dict[str, Setting] = {}
    for name, value in group.items():
        if name in IMPLEMENTATION_OPTIONS:
            continue
        if isinstance(value, tuple | list):
            settings |= {f"{name}[{index}]": _setting(part) for index, part in enumerate(value[:4])}
        else:
            settings[str(name)] = _setting(value)
    return settings


@dataclass
class _Entry:
    names: tuple[str, ...]
    value: PendingSketch
    gradient: PendingSketch | None = None
    stepped: PendingSketch | None = None
    fields: dict[str, Any] = field(default_factory=dict)


class Weights:
    def __init__(self, names: Names) -> None:
        self._names = names
        # This keeps no weight alive. The list keeps the entry of one that has died.
        self._by_tensor = WeakIdKeyDictionary()
        self._entries: list[_Entry] = []
        self._gradient_scale = 1.0

    def _add(self, tensor: Tensor, names: tuple[str, ...]) -> _Entry | None:
        if is_lazy(tensor) or (value := sketches.of_weight(tensor, not isinstance(tensor, Parameter))) is None:
            return None
        if tensor not in self._by_tensor:
            self._by_tensor[tensor] = _Entry(names, value)
            self._entries.append(self._by_tensor[tensor])
        entry: _Entry = self._by_tensor[tensor]
        entry.value = value
        return entry

    def add_model(self, tensors: Iterable[Tensor]) -> None:
        """Takes the parameters and buffers of a model before its forward pass, whether or not they are trained."""
        for tensor in tensors:
            self._add(tensor, self._names.of_tensor(tensor))

    def before_step(self, optimizer: Optimizer, with_gradients: bool) -> None:
        scale = scaler_state(optimizer)[1]
        self._gradient_scale = 1.0 if scale is None else float(scale)
        for number, group in enumerate(optimizer.param_groups):
            for index, param in enumerate(group["params"]):
                names = self._names.of_tensor(param) or (f"parameter {index} of group {number}",)
                if not param.requires_grad and param.grad is None:
                    continue
                if (entry := self._add(param, names)) is None:
                    continue
                state = optimizer.state.get(param, {})
                steps = _setting(state.get("step")) if isinstance(state, dict) else None
                entry.fields = {"group": number, "position": index, "has_gradient": param.grad is not None}
                entry.fields |= {"has_state": bool(state), "state_steps": steps if type(steps) is float else None}
                if with_gradients and param.grad is not None:
                    entry.gradient = sketches.of_weight(param.grad)

    def after_step(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            for param in group["params"]:
                if (entry := self._by_tensor.get(param)) and entry.fields:
                    entry.stepped = sketches.of_weight(param)

    def take(self) -> tuple[Weight, ...]:
        """Returns the weights that have been recorded, and forgets them."""
        entries, self._entries = self._entries, []
        self._by_tensor.clear()
        sketches.read(filter(None, (part for e in entries for part in (e.value, e.gradient, e.stepped))))
        return tuple(
            Weight(
                name=entry.names[0],
                aliases=entry.names[1:],
                value=entry.value.sketch(),
                gradient=entry.gradient and entry.gradient.sketch(1 / self._gradient_scale),
                stepped=entry.stepped and entry.stepped.sketch(),
                **entry.fields,
            )
            for entry in entries
        )
