"""The dimensions along which an op's results can be judged a few indices at a time."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from math import prod

import torch

from gradlint.audit.capture.invocation import Invocation, Slot, aten_overloads
from gradlint.torch_private import tree_flatten

_ELEMENTWISE = {"relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish", "hardswish", "hardsigmoid", "hardtanh"}
_ELEMENTWISE |= {"softplus", "masked_fill", "float", "half", "bfloat16", "contiguous", "clone", "rsub", "rdiv", "to"}
_RESHAPING = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "ravel"}
CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
_BY_PLANE = ("max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool", "interpolate")


@dataclass(frozen=True)
class Cut:
    """Indices along `output` depend only on the same indices along `inputs`, and so do those inputs' gradients."""

    inputs: dict[str, int]
    # None for a loss that is reduced over the cut: only its gradient can be judged.
    output: int | None
    # The op only reshapes: on flattened tensors it is the identity.
    flat: bool = False

    def length(self, call: Invocation) -> int:
        name, dim = next(iter(self.inputs.items()))
        return prod(call.shapes[name]) if self.flat else call.shapes[name][dim]


@cache
def _is_elementwise(name: str) -> bool:
    name = name.removesuffix("_")
    return name in _ELEMENTWISE or any(torch.Tag.pointwise in op.tags for op in aten_overloads(name))


def _broadcast(shapes: dict[str, torch.Size], dim: int) -> Cut:
    """Along a negative `dim`, leaving whole the tensors that are broadcast along it."""
    return Cut({name: dim for name, shape in shapes.items() if len(shape) >= -dim and shape[dim] > 1}, dim)


def _longest(shapes: dict[str, torch.Size], dims: range | list[int]) -> list[Cut]:
    """For each tensor, a cut along its longest dimension, unless an earlier cut has it."""
    found: list[Cut] = []
    for name, shape in sorted(shapes.items(), key=lambda item: -prod(item[1])):
        own = [dim for dim in dims if len(shape) >= -dim and shape[dim] > 1]
        if own and not any(name in cut.inputs for cut in found):
            found.append(_broadcast(shapes, max(own, key=lambda dim: shape[dim])))
    return found


def _order(call: Invocation, rank: int) -> list[int]:
    """The dimension of the input that each one of a transposed or permuted output is."""
    dims = [dim % max(rank, 1) for dim in tree_flatten((call.args, call.kwargs))[0] if type(dim) is int]
    if call.name == "permute":
        return dims
    return [sum(dims) - dim if dim in dims else dim for dim in range(rank)] if len(dims) == 2 else []


def _rules(call: Invocation) -> list[Cut]:
    name, shapes, given = call.name, call.shapes, call.given
    first = next(iter(shapes))
    rank, by_channel = len(shapes[first]), {"weight": 0, "bias": 0}

    def argument(position: int, keyword: str, default: object) -> object:
        return call.args[position] if len(call.args) > position else call.kwargs.get(keyword, default)

    if _is_elementwise(name) and (name != "to" or len(shapes) == 1):
        return _longest(shapes, range(-max(map(len, shapes.values())), 0))
    if name in _RESHAPING and len(shapes) == 1 and not any(type(value) is torch.dtype for value in given.values()):
        return [Cut({first: 0}, 0, flat=True)]
    if name in CONVOLUTIONS and rank == len(shapes["weight"]):
        return [Cut({"input": 0}, 0)] + [Cut(by_channel, 1)] * (argument(6, "groups", 1) == 1)
    if name.startswith("conv_transpose") and rank == len(shapes["weight"]):
        return [Cut({"input": 0}, 0)] + [Cut({"weight": 1, "bias": 0}, 1)] * (argument(6, "groups", 1) == 1)
    if name in ("transpose", "permute") and (order := _order(call, rank)):
        longest = max(range(rank), key=shapes[first].__getitem__)
        return [Cut({first: longest}, order.index(longest))]
    if name in ("cat", "concat") and {len(shape) for shape in shapes.values()} == {rank}:
        joined = argument(1, "dim", call.kwargs.get("axis", 0))
        return _longest(shapes, [dim for dim in range(-rank, 0) if type(joined) is int and (dim - joined) % rank])
    if name == "linear" and len(shapes["weight"]) == 2 and len(shapes.get("bias", "1")) == 1:
        return [*_longest({"input": shapes["input"]}, range(-rank, -1)), Cut(by_channel, -1)]
    if name in ("mm", "bmm", "matmul", "addmm") and len(shapes) == 2 + (name == "addmm"):
        *added, left, right = (given_as.name for given_as in given.values() if type(given_as) is Slot)
        if min(len(shapes[left]), len(shapes[right])) > 1 and not call.kwargs.keys() - {"alpha", "beta"}:
            bias = {label: shapes[label] for label in added}
            return [Cut({n: d} | _broadcast(bias, d).inputs, d) for n, d in ((left, -2), (right, -1))]
    if name == "batch_norm":
        return [Cut(dict.fromkeys(shapes, 0) | {"input": 1}, 1)]
    if name in ("layer_norm", "rms_norm"):
        normalized = given["normalized_shape"]
        return _longest({"input": shapes["input"]}, range(-rank, -1 if type(normalized) is int else -len(normalized)))
    if name == "group_norm":
        return [Cut({"input": 0}, 0)]
    if name in ("softmax", "log_softmax") and type(dim := argument(1, "dim", None)) is int:
        return _longest(shapes, [other for other in range(-rank, 0) if (other - dim) % rank])
    if name.startswith(_BY_PLANE) and len(shapes) == 1 and rank > 3 and "3d" not in name:
        return [Cut({first: 1}, 1)]
    if name in ("embedding", "embedding_bag") and given.get("max_norm") is None:
        return [Cut({"weight": 1}, -1)]
    if name == "scaled_dot_product_attention" and rank > 2:
        # Grouped heads do not line up, so then only the batch can be cut.
        heads = {shapes[label][-3] for label in ("query", "key", "value") if label in shapes}
        return _longest(shapes, range(-rank, -2 if len(heads) == 1 else -3))[:1]
    by_class = name in ("cross_entropy", "nll_loss") and rank == 2 and shapes.keys() == {"input", "target"}
    if by_class and len(shapes["target"]) == 1 and given.get("size_average") is given.get("reduce") is None:
        return [Cut({"input": 0, "target": 0}, 0 if given.get("reduction") == "none" else None)]
    return []


def cuts(call: Invocation) -> list[Cut]:
    if call.kind != "torch":
        return []
    try:
        found = _rules(call)
    except LookupError:  # one tensor in two roles has only one name
        return []
    slots = [value for value in call.given.values() if type(value) is Slot]
    if len(set(slots)) < len(slots) and not _is_elementwise(call.name) and "attention" not in call.name:
        return []
    return [replace(cut, inputs={n: dim for n, dim in cut.inputs.items() if n in call.shapes}) for cut in found]
