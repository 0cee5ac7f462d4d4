"""The torch functions that are products of two operands, and which dimension of each tensor is which of its indices.

A product has three indices, as `output[row, column] = Σ left[row, inner] · right[inner, column]` has. Any other
dimension, such as an image's height or the batch of a `bmm`, rides along. Keeping only some values of an index, or
mixing them linearly, gives a smaller call of the same function.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from gradlint.call.arguments import Slot
from gradlint.call.replay import Named
from gradlint.op_rules.splitting import RecordedArguments, argument

Index = Literal["row", "inner", "column"]
Dims = dict[Index, int]


@dataclass(frozen=True)
class Product:
    fn: Callable[..., Any]
    # These are the dimensions of each input, by name, and of the output.
    inputs: dict[str, Dims]
    output: Dims
    # Returns the inputs as `fn` takes them.
    prepare: Callable[[Named], Named] = field(default=lambda inputs: inputs)


def _tensor_names(call: RecordedArguments) -> list[str]:
    return [value.name for value in call.given.values() if type(value) is Slot]


def _longest_leading(shape: torch.Size) -> int:
    return max(range(-len(shape), -1), key=lambda dim: shape[dim])


def _broadcast(shape: torch.Size, output: Dims) -> Dims:
    return {index: dim for index, dim in output.items() if len(shape) >= -dim and shape[dim] > 1}


def _linear(call: RecordedArguments) -> Product | None:
    left, right, *added = _tensor_names(call)
    if len(call.shapes[left]) < 2 or len(call.shapes[right]) != 2:
        return None
    output: Dims = {"row": _longest_leading(call.shapes[left]), "column": -1}
    inputs: dict[str, Dims] = {left: {"row": output["row"], "inner": -1}, right: {"column": 0, "inner": 1}}
    return Product(call, inputs | {name: _broadcast(call.shapes[name], output) for name in added}, output)


def _matrix_product(call: RecordedArguments) -> Product | None:
    *added, left, right = _tensor_names(call)
    if min(len(call.shapes[left]), len(call.shapes[right])) < 2 or call.kwargs.keys() - {"alpha", "beta"}:
        return None
    output: Dims = {"row": _longest_leading(call.shapes[left]) if len(call.shapes[right]) == 2 else -2, "column": -1}
    inputs: dict[str, Dims] = {left: {"row": output["row"], "inner": -1}, right: {"inner": -2, "column": -1}}
    return Product(call, inputs | {name: _broadcast(call.shapes[name], output) for name in added}, output)


def _convolution(call: RecordedArguments) -> Product | None:
    if len(call.shapes["input"]) != len(call.shapes["weight"]) or argument(call, 6, "groups", 1) != 1:
        return None
    weight: Dims = {"inner": 0, "column": 1} if "transpose" in call.name else {"column": 0, "inner": 1}
    inputs: dict[str, Dims] = {"input": {"row": 0, "inner": 1}, "weight": weight, "bias": {"column": 0}}
    return Product(call, {name: inputs[name] for name in call.shapes}, {"row": 0, "column": 1})


def _grouped_product(call: RecordedArguments) -> Product | None:
    """The ends of the groups mean nothing among fewer rows, so each row carries the number of its group instead."""
    left, right, *offsets = _tensor_names(call)
    if not offsets:
        return _matrix_product(call)
    if (len(call.shapes[left]), len(call.shapes[right]), len(offsets)) != (2, 3, 1):
        return None
    (name,), count = offsets, call.shapes[right][0]

    def with_groups(inputs: Named) -> Named:
        rows = torch.arange(len(inputs[left]), device=inputs[name].device)
        return inputs | {name: torch.bucketize(rows, inputs[name].long(), right=True)}

    def fn(**tensors: Tensor) -> Any:
        ends = tensors[name].bincount(minlength=count)[:count].cumsum(0).int()
        return call(**tensors | {name: ends})

    inputs: dict[str, Dims] = {left: {"row": 0, "inner": 1}, right: {"inner": 1, "column": 2}, name: {"row": 0}}
    return Product(fn, inputs, {"row": 0, "column": 1}, with_groups)


_RULES: dict[str, Callable[[RecordedArguments], Product | None]] = {
    "linear": _linear,
    **dict.fromkeys(("mm", "bmm", "matmul", "addmm", "baddbmm"), _matrix_product),
    **{f"conv{kind}{rank}d": _convolution for kind in ("", "_transpose") for rank in (1, 2, 3)},
    **dict.fromkeys(("_grouped_mm", "grouped_mm"), _grouped_product),
}


def product_of(call: RecordedArguments) -> Product | None:
    """Returns None unless the call is a product of distinct real tensors, given in their usual order."""
    names = _tensor_names(call)
    is_reordered = any(type(value) is Slot for keyword, value in call.kwargs.items() if keyword not in ("bias", "offs"))
    if call.name not in _RULES or len(set(names)) < len(names) or is_reordered or call.complex_inputs:
        return None
    return _RULES[call.name](call)
