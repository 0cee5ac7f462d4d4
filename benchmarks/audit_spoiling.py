"""Spoils part of each gradient that the calls of chosen torch functions give, as a fault in their kernels would."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from gradlint.op_rules.names import public_name

Fault = Callable[[Tensor], object]


def _matrix(gradient: Tensor) -> Tensor:
    """Returns a view of the last matrix in a tensor, which is its first two dimensions if the last ones are short."""
    gradient = gradient.squeeze()
    if gradient.dim() > 2 and gradient.shape[-1] < 32:
        gradient = gradient.movedim((0, 1), (-2, -1))
    return torch.atleast_2d(gradient)


def zeroed_tile(gradient: Tensor) -> None:
    """Zeroes 32 × 32 elements around the largest one, so that the tile was not zeros before."""
    matrix = _matrix(gradient)
    *others, row, column = map(int, torch.unravel_index(matrix.abs().argmax(), matrix.shape))
    matrix[tuple(others)][row // 32 * 32 :][:32, column // 32 * 32 :][:, :32] = 0


def wrong_last_row(gradient: Tensor) -> None:
    """Adds the largest values of the other rows to the last one. In a vector, each element is a row."""
    rows = gradient.squeeze()[:, None] if gradient.squeeze().dim() == 1 else _matrix(gradient)
    rows[..., -1, :] += rows[..., :-1, :].abs().amax(-2)


FAULTS: dict[str, Fault] = {
    "tile": zeroed_tile,
    "last row": wrong_last_row,
    "scale": lambda gradient: gradient.mul_(1.02),
}


def _spoil(fault: Fault, chosen: Callable[[Tensor], bool], indices: list[int], gradients: Any, _: Any) -> Any:
    changed = list(gradients)
    for index in indices:
        if changed[index] is not None and chosen(changed[index]):
            changed[index] = changed[index].clone()
            fault(changed[index])
    return tuple(changed)


def _is_weight_cast(node: Any) -> bool:
    return node.name() == "ToCopyBackward0" and hasattr(node.next_functions[0][0], "variable")


class Spoiling(TorchFunctionMode):
    """`faults` has a fault for the name of each function. Enter this inside `watch`, around the program alone."""

    def __init__(self, faults: dict[str, Fault], chosen: Callable[[Tensor], bool] = lambda g: g.numel() > 1) -> None:
        super().__init__()
        self.faults, self.chosen = faults, chosen

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (fault := self.faults.get(public_name(fn))) is None:
            return fn(*args, **(kwargs or {}))
        earlier = {value.grad_fn for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)}
        result = fn(*args, **(kwargs or {}))
        nodes = [value.grad_fn for value in tree_leaves(result) if isinstance(value, Tensor)]
        seen = earlier | {None}
        while nodes:
            if (node := nodes.pop()) not in seen:
                seen.add(node)
                following = {index: to for index, (to, _) in enumerate(node.next_functions) if to is not None}
                exits = [
                    i for i, to in following.items() if to in earlier or hasattr(to, "variable") or _is_weight_cast(to)
                ]
                nodes += [to for index, to in following.items() if index not in exits]
                handle = node.register_hook(partial(_spoil, fault, self.chosen, exits))
                # It runs before the hooks that were registered earlier, so that they see what it returns.
                hooks = handle.hooks_dict_ref()
                for key in [key for key in hooks if key != handle.id]:
                    hooks[key] = hooks.pop(key)
        return result
