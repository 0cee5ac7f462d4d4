"""The arguments of a call, split into named tensors and a template that takes other tensors in their place."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradlint.call.replay import Named
from gradlint.torch_private import tree_map, tree_map_with_path


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor in a template."""

    name: str


def positional_parameters(fn: Callable[..., Any]) -> list[str]:
    """Returns the names of the parameters that a Python function takes by position."""
    parameters = inspect.signature(fn).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def split(
    arguments: Mapping[str, Any], is_input: Callable[[Tensor], bool] = lambda tensor: True
) -> tuple[dict[str, Any], Named]:
    """Returns the labelled arguments with a Slot in place of each tensor, and those tensors by name.

    A tensor inside a container is named by its path, as in `tensors[1]`. A tensor that is passed twice keeps its first
    name. One that `is_input` refuses stays in the template as a constant.
    """
    tensors: Named = {}
    slots: dict[int, Slot] = {}

    def templated(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor) or not is_input(value):
            return value
        if id(value) not in slots:
            slots[id(value)], tensors[name] = Slot(name), value
        return slots[id(value)]

    def with_slots(label: str, argument: Any) -> Any:
        if isinstance(argument, Tensor | int | float | str | None):  # most are, and the audit splits every call
            return templated(label, argument)
        return tree_map_with_path(lambda path, leaf: templated(label + "".join(map(str, path)), leaf), argument)

    return {label: with_slots(label, argument) for label, argument in arguments.items()}, tensors


def filled(template: Any, tensors: Mapping[str, Tensor]) -> Any:
    """Returns a template, or any part of one, with these tensors in its slots."""
    return tree_map(lambda leaf: tensors[leaf.name] if isinstance(leaf, Slot) else leaf, template)
