"""The dimensions along which each op can be judged a few indices at a time, and the memory that some ops add."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from math import prod
from typing import Any, Protocol

import torch
from torch import Tensor

from gradlint.call.arguments import Slot
from gradlint.op_rules.arithmetic import RECURRENT, is_pointwise
from gradlint.op_rules.names import aten_overloads
from gradlint.torch_private import tree_flatten

Shapes = dict[str, torch.Size]

CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
_ATTENTION = "scaled_dot_product_attention"
# These are elementwise, though aten does not tag all of them as pointwise.
_ELEMENTWISE = {"relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish", "hardswish", "hardsigmoid", "hardtanh"}
_ELEMENTWISE |= {"softplus", "masked_fill", "float", "half", "bfloat16", "contiguous", "clone", "rsub", "rdiv"}
_RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "ravel")
_MAX_POOLS = ("max_pool2d", "max_pool2d_with_indices", "adaptive_max_pool2d", "adaptive_max_pool2d_with_indices")


class CallShapes(Protocol):
    """What the rules read of a call. Its arguments hold a Slot for each tensor, and `given` has them all by name."""

    name: str
    shapes: Shapes
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    given: dict[str, Any]


@dataclass(frozen=True)
class SliceAxis:
    """One way to slice a call: a dimension of its output, and the matching dimension of some of its inputs.

    An index of the output depends only on the same index of those inputs, and the reverse holds for their gradients.
    """

    inputs: dict[str, int]
    # This is None for a loss that is reduced over the axis, of which only the gradient can be judged.
    output: int | None
    # The op only reshapes, so on flattened tensors it is the identity.
    flat: bool = False

    def length(self, call: CallShapes) -> int:
        name, dim = next(iter(self.inputs.items()))
        return prod(call.shapes[name]) if self.flat else call.shapes[name][dim]


def _first(call: CallShapes) -> str:
    return next(iter(call.shapes))


def _rank(call: CallShapes) -> int:
    return len(call.shapes[_first(call)])


def _argument(call: CallShapes, position: int, keyword: str, default: object) -> object:
    return call.args[position] if len(call.args) > position else call.kwargs.get(keyword, default)


def _broadcast(shapes: Shapes, dim: int) -> SliceAxis:
    """Returns the axis for a negative `dim`. Tensors that are broadcast along it stay whole."""
    return SliceAxis({name: dim for name, shape in shapes.items() if len(shape) >= -dim and shape[dim] > 1}, dim)


def _longest(shapes: Shapes, dims: range | list[int]) -> list[SliceAxis]:
    """Returns an axis along each tensor's longest dimension among `dims`, unless an earlier axis slices that tensor."""
    axes: list[SliceAxis] = []
    for name, shape in sorted(shapes.items(), key=lambda item: -prod(item[1])):
        own = [dim for dim in dims if len(shape) >= -dim and shape[dim] > 1]
        if own and not any(name in axis.inputs for axis in axes):
            axes.append(_broadcast(shapes, max(own, key=lambda dim: shape[dim])))
    return axes


def _all_but(call: CallShapes, dim: object) -> list[SliceAxis]:
    if type(dim) is not int:
        return []
    return _longest(call.shapes, [other for other in range(-_rank(call), 0) if (other - dim) % _rank(call)])


def _elementwise(call: CallShapes) -> list[SliceAxis]:
    return _longest(call.shapes, range(-max(map(len, call.shapes.values())), 0))


def _reshape(call: CallShapes) -> list[SliceAxis]:
    if len(call.shapes) > 1 or any(type(value) is torch.dtype for value in call.given.values()):
        return []
    return [SliceAxis({_first(call): 0}, 0, flat=True)]


def _convolution(call: CallShapes, output_channels: int = 0) -> list[SliceAxis]:
    if _rank(call) != len(call.shapes["weight"]):
        return []
    axes = [SliceAxis({"input": 0}, 0)]
    if _argument(call, 6, "groups", 1) == 1:
        axes.append(SliceAxis({"weight": output_channels, "bias": 0}, 1))
    return axes


def _permutation(call: CallShapes) -> list[SliceAxis]:
    rank = _rank(call)
    dims = [dim % max(rank, 1) for dim in tree_flatten((call.args, call.kwargs))[0] if type(dim) is int]
    # For each dimension of the output, `order` has the dimension of the input that it is.
    order = dims
    if call.name == "transpose":
        order = [sum(dims) - dim if dim in dims else dim for dim in range(rank)] if len(dims) == 2 else []
    if not order:
        return []
    longest = max(range(rank), key=call.shapes[_first(call)].__getitem__)
    return [SliceAxis({_first(call): longest}, order.index(longest))]


def _concatenation(call: CallShapes) -> list[SliceAxis]:
    if len(set(map(len, call.shapes.values()))) > 1:
        return []
    return _all_but(call, _argument(call, 1, "dim", call.kwargs.get("axis", 0)))


def _linear(call: CallShapes) -> list[SliceAxis]:
    shapes = call.shapes
    if len(shapes["weight"]) != 2 or ("bias" in shapes and len(shapes["bias"]) != 1):
        return []
    return [*_longest({"input": shapes["input"]}, range(-_rank(call), -1)), SliceAxis({"weight": 0, "bias": 0}, -1)]


def _matrix_product(call: CallShapes) -> list[SliceAxis]:
    shapes = call.shapes
    if len(shapes) != (3 if call.name == "addmm" else 2) or call.kwargs.keys() - {"alpha", "beta"}:
        return []
    *added, left, right = (value.name for value in call.given.values() if type(value) is Slot)
    if min(len(shapes[left]), len(shapes[right])) < 2:
        return []
    bias = {name: shapes[name] for name in added}
    return [SliceAxis({name: dim} | _broadcast(bias, dim).inputs, dim) for name, dim in ((left, -2), (right, -1))]


def _layer_norm(call: CallShapes) -> list[SliceAxis]:
    normalized = call.given["normalized_shape"]
    normalized_dims = 1 if type(normalized) is int else len(normalized)
    return _longest({"input": call.shapes["input"]}, range(-_rank(call), -normalized_dims))


def _by_channel(call: CallShapes) -> list[SliceAxis]:
    return [SliceAxis({_first(call): 1}, 1)] if len(call.shapes) == 1 and _rank(call) > 3 else []


def _embedding(call: CallShapes) -> list[SliceAxis]:
    return [SliceAxis({"weight": 1}, -1)] if call.given.get("max_norm") is None else []


def _attention(call: CallShapes) -> list[SliceAxis]:
    if _rank(call) < 3:
        return []
    # Grouped heads do not line up, so with those only the batch can be sliced.
    heads = {call.shapes[name][-3] for name in ("query", "key", "value") if name in call.shapes}
    return _longest(call.shapes, range(-_rank(call), -2 if len(heads) == 1 else -3))[:1]


def _class_loss(call: CallShapes) -> list[SliceAxis]:
    given = call.given
    if _rank(call) != 2 or call.shapes.keys() != {"input", "target"} or len(call.shapes["target"]) != 1:
        return []
    if given.get("size_average") is not None or given.get("reduce") is not None:
        return []
    return [SliceAxis({"input": 0, "target": 0}, 0 if given.get("reduction") == "none" else None)]


Rule = Callable[[CallShapes], list[SliceAxis]]
_RULES: list[tuple[Iterable[str], Rule]] = [
    (["to"], lambda call: _elementwise(call) if len(call.shapes) == 1 else []),
    (_RESHAPES, _reshape),
    (CONVOLUTIONS, _convolution),
    (["conv_transpose1d", "conv_transpose2d", "conv_transpose3d"], lambda call: _convolution(call, output_channels=1)),
    (["transpose", "permute"], _permutation),
    (["cat", "concat"], _concatenation),
    (["linear"], _linear),
    (["mm", "bmm", "matmul", "addmm"], _matrix_product),
    (["batch_norm"], lambda call: [SliceAxis(dict.fromkeys(call.shapes, 0) | {"input": 1}, 1)]),
    (["layer_norm", "rms_norm"], _layer_norm),
    (["group_norm"], lambda call: [SliceAxis({"input": 0}, 0)]),
    (["softmax", "log_softmax"], lambda call: _all_but(call, _argument(call, 1, "dim", None))),
    ([*_MAX_POOLS, "avg_pool2d", "adaptive_avg_pool2d", "interpolate"], _by_channel),
    (["embedding", "embedding_bag"], _embedding),
    ([_ATTENTION], _attention),
    (["cross_entropy", "nll_loss"], _class_loss),
]


@cache
def _rule_for(name: str) -> Rule | None:
    plain = name.removesuffix("_")
    if plain in _ELEMENTWISE or any(map(is_pointwise, aten_overloads(plain))):
        return _elementwise
    return next((rule for names, rule in _RULES if name in names), None)


def slice_axes(call: CallShapes) -> list[SliceAxis]:
    """Returns the ways in which this call of a torch function can be sliced."""
    rule = _rule_for(call.name)
    slots = [value for value in call.given.values() if type(value) is Slot]
    # A tensor that is passed in two roles can be sliced only if the op slices all of its inputs alike.
    if rule is None or (len(set(slots)) < len(slots) and rule not in (_elementwise, _attention)):
        return []
    try:
        axes = rule(call)
    except LookupError:  # The call does not have the tensors that the rule expects.
        return []
    return [replace(axis, inputs={n: dim for n, dim in axis.inputs.items() if n in call.shapes}) for axis in axes]


def loss_weight(call: CallShapes, inputs: dict[str, torch.Tensor], indices: torch.Tensor) -> float:
    """Returns the factor that turns the loss of these rows alone into their part of the whole call's loss."""
    if call.given.get("reduction", "mean") != "mean":
        return 1.0
    counted = (inputs["target"] != call.given.get("ignore_index", -100)).cpu()
    return float(counted[indices].sum() / counted.sum())


def hidden_elements(call: CallShapes, share: float, output_elements: int) -> float:
    """Estimates how many elements an op keeps beside its inputs and outputs, when `share` of it is judged."""
    if call.name == _ATTENTION and "key" in call.shapes:  # It keeps its scores.
        return share * prod(call.shapes["query"][:-1]) * call.shapes["key"][-2] / 2
    if call.name in RECURRENT:  # Each layer keeps its gates, and has about four weights.
        return output_elements * len(call.shapes) / 2
    return 0


def as_transposed_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    """Computes a convolution with few filters as a transposed one, or returns None where that is no faster.

    In float64 a convolution unfolds its input, and a transposed one its output.
    """
    rank = weight.dim() - 2

    def each(option: Any) -> list[int]:
        return ([option] * rank if type(option) is int else list(option) * rank)[:rank]

    spans = [step * (size - 1) for step, size in zip(each(dilation), weight.shape[2:], strict=True)]
    pads = [span // 2 for span in spans] if padding == "same" else each(0 if padding == "valid" else padding)
    rest = [span - pad for span, pad in zip(spans, pads, strict=True)]
    lopsided = padding == "same" and rest != pads
    if len(weight) >= input.shape[1] or groups > 1 or max(each(stride)) > 1 or min(rest) < 0 or lopsided:
        return None
    mirrored = weight.transpose(0, 1).flip(list(range(2, weight.dim())))
    return torch.convolution(input, mirrored, bias, each(1), rest, each(dilation), True, each(0), 1)


# These torch functions keep far more than their inputs and outputs, so their float64 runs are held to the memory limit.
COMPOSITES = {"multi_head_attention_forward", "einsum", "cdist", *RECURRENT}
