"""How to write a large call so that it falls into independent chunks.

Most torch functions need no entry: the axes along which they split are found by trying them. An entry is for a function
whose options hold a size, or that sums or draws across the chunks.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cache
from math import prod
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from gradlint.call.arguments import filled
from gradlint.call.replay import Named
from gradlint.call.tensors import at_least_single, strided_copy
from gradlint.op_rules.arithmetic import RECURRENT, is_pointwise
from gradlint.op_rules.dataflow import RESHAPES
from gradlint.op_rules.formulas import attention_in_blocks
from gradlint.op_rules.names import aten_overloads

# These torch functions keep far more than their inputs and outputs, so their float64 runs are held to the memory limit.
COMPOSITES = {"multi_head_attention_forward", "einsum", "cdist", *RECURRENT}
_ATTENTION = "scaled_dot_product_attention"
# Like the pointwise ops, these treat all indices of an axis alike if they treat the first few so. `triu` does not.
_UNIFORM = frozenset(
    """relu6 leaky_relu elu gelu silu mish hardswish hardsigmoid hardtanh softplus prelu glu masked_fill rsub rdiv
    to type_as float half bfloat16 double contiguous clone transpose permute T mT t movedim cat concat stack chunk split
    unbind softmax log_softmax logsumexp sum mean var std norm amax amin max min topk sort normalize einsum
    batch_norm instance_norm layer_norm rms_norm embedding embedding_bag interpolate avg_pool2d adaptive_avg_pool2d
    max_pool2d max_pool2d_with_indices adaptive_max_pool2d""".split()  # noqa: SIM905
)


class RecordedArguments(Protocol):
    """What the rules read of a call. Its arguments hold a Slot for each tensor, and `given` has them all by name."""

    name: str
    fn: Callable[..., Any]
    device: torch.device
    shapes: dict[str, torch.Size]
    complex_inputs: set[str]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    given: dict[str, Any]

    def __call__(self, /, **tensors: Tensor) -> Any: ...


@dataclass(frozen=True)
class Axis:
    """A dimension of each output and of some inputs, along which one part has nothing to do with another.

    Each of those dimensions has a multiple of `length` indices. An input that is not named stays whole.
    """

    length: int
    inputs: dict[str, int]
    outputs: dict[str, int]


@dataclass(frozen=True)
class Form:
    """A function that gives a call's results, and that takes a chunk of its tensors as it takes the whole."""

    fn: Callable[..., Any]
    # Returns the inputs as `fn` takes them. It runs on the generators' states from before the call.
    prepare: Callable[[Named], Named] = field(default=lambda inputs: inputs)
    # Every tensor is flattened first.
    is_flat: bool = False
    # With None, they are found by trying.
    axes: list[Axis] | None = None
    # It is only for the gradients of these inputs. With None, it is for any, and for the outputs.
    only_for: Collection[str] | None = None
    # The call's result is the sum of that of `fn`, times the number that this returns for the whole inputs.
    reduction: Callable[[Named], float] | None = None
    # A chunk that differs in its forward shows a fault, and not that the call does not split as it seemed to.
    is_certain: bool = True


def argument(call: RecordedArguments, position: int, keyword: str, default: Any) -> Any:
    return call.args[position] if len(call.args) > position else call.kwargs.get(keyword, default)


def _with_option(call: RecordedArguments, tensors: Named, position: int, keyword: str, value: Any) -> Any:
    """Runs the call with another value for one of its options."""
    args, kwargs = list(filled(call.args, tensors)), filled(call.kwargs, tensors)
    if len(args) > position:
        args[position] = value
    else:
        kwargs[keyword] = value
    return call.fn(*args, **kwargs)


def _itself(call: RecordedArguments) -> list[Form]:
    return [Form(call, is_certain=_is_uniform(call.name))]


def _reshape(call: RecordedArguments) -> list[Form]:
    if any(type(value) is torch.dtype for value in call.given.values()):
        return []
    name, shape = next(iter(call.shapes.items()))
    axis = Axis(prod(shape), dict.fromkeys(call.shapes, 0), {"output": 0})
    return [Form(lambda **tensors: tensors[name].view(-1), is_flat=True, axes=[axis])]


def _expand(call: RecordedArguments) -> list[Form]:
    ((name, shape),) = call.shapes.items()
    given = [*call.args[1:], *call.kwargs.values()]
    sizes = list(given[0] if isinstance(given[0], tuple | list) else given)
    for dim in range(-len(shape), 0):
        sizes[dim] = sizes[dim] if shape[dim] == 1 else -1
    return [Form(lambda **tensors: tensors[name].expand(sizes))]


def _total(call: RecordedArguments) -> list[Form]:
    """A sum or a mean of all elements adds up the results of its chunks."""
    ((name, shape),) = call.shapes.items()
    dims = argument(call, 1, "dim", call.kwargs.get("axis"))
    if dims is not None and (1 if type(dims) is int else len(dims)) < len(shape):
        return _itself(call)
    factor = 1 / prod(shape) if call.name == "mean" else 1.0
    return [Form(lambda **tensors: tensors[name], reduction=lambda inputs: factor)]


def _loss(call: RecordedArguments) -> list[Form]:
    given = call.given
    if given.get("size_average") is not None or given.get("reduce") is not None:
        return []
    if (reduction := given.get("reduction", "mean")) == "none":
        return [Form(call)]

    def factor(inputs: Named) -> float:
        input, target = inputs["input"], inputs["target"]
        if reduction != "mean":
            return 1 / len(input) if reduction == "batchmean" else 1.0
        if call.name in ("mse_loss", "l1_loss") and "weight" in inputs:
            return 1 / float(inputs["weight"].sum())
        if call.name not in ("cross_entropy", "nll_loss"):
            return 1 / prod(torch.broadcast_shapes(input.shape, target.shape))
        if target.is_floating_point():
            return input.shape[1] / input.numel()
        labels = target[target != given.get("ignore_index", -100)].cpu().long()
        total = float(inputs["weight"].cpu().double()[labels].sum()) if "weight" in inputs else len(labels)
        return 1 / total if total else torch.nan

    def unreduced(**tensors: Tensor) -> Any:
        return _with_option(call, tensors, len(call.args), "reduction", "none")

    return [Form(unreduced, reduction=factor)]


def _dropout(call: RecordedArguments) -> list[Form]:
    """Draws can be repeated only for the whole tensor, so the mask is read from a call on ones."""
    name, rate = next(iter(call.shapes)), argument(call, 1, "p", 0.5)
    if not (0 < rate < 1 and argument(call, 2, "training", call.kwargs.get("train", True))):
        return [Form(call)]

    def with_mask(inputs: Named) -> Named:
        ones = strided_copy(inputs[name], device=call.device).fill_(1)
        return inputs | {"kept": (call(**{name: ones}) != 0).to(inputs[name].device)}

    return [Form(lambda kept, **tensors: tensors[name] * kept / (1 - rate), with_mask)]


def _row_norm(call: RecordedArguments) -> list[Form]:
    """The input's gradient splits by rows. That of a weight or a bias splits by columns, given each row's moments."""
    shape = call.given["normalized_shape"]
    rank, is_centred = 1 if type(shape) is int else len(shape), call.name == "layer_norm"

    def with_moments(inputs: Named) -> Named:
        input = inputs["input"]
        rows = input.reshape(-1, prod(input.shape[-rank:]))
        moments = []
        for part in rows.split(max((1 << 20) // rows.shape[1], 1)):
            wide = at_least_single(part)
            mean = wide.mean(1) if is_centred else wide.new_zeros(len(part))
            moments.append(torch.stack([mean, (wide - mean[:, None]).square().mean(1)]))
        mean, variance = torch.cat(moments, 1).view(2, *input.shape[:-rank], *[1] * rank)
        eps = argument(call, 4 if is_centred else 3, "eps", 1e-5 if is_centred else None)
        return inputs | {
            "mean": mean,
            "rstd": (variance + (torch.finfo(mean.dtype).eps if eps is None else eps)).rsqrt(),
        }

    def affine(input: Tensor, mean: Tensor, rstd: Tensor, weight: Any = 1.0, bias: Any = 0.0) -> Tensor:
        return (input - mean) * rstd * weight + bias

    return [Form(call), Form(affine, with_moments, only_for=("weight", "bias"))]


def _by_groups(call: RecordedArguments, position: int, keyword: str) -> list[Form]:
    """A group norm or a grouped convolution splits by its groups, whose number is an option."""
    groups, shape = argument(call, position, keyword, 1), call.shapes["input"]
    if call.name != "group_norm" and len(shape) != len(call.shapes["weight"]):
        return []

    def fn(**tensors: Tensor) -> Any:
        return _with_option(call, tensors, position, keyword, tensors["input"].shape[1] * groups // shape[1])

    by_group = Axis(groups, dict.fromkeys(call.shapes, 0) | {"input": 1}, {"output": 1})
    return [Form(fn, axes=[by_group, Axis(shape[0], {"input": 0}, {"output": 0})])]


def _attention(call: RecordedArguments) -> list[Form]:
    """Attention splits by batch and head. A key's head goes with all the query heads that share it."""
    names = [call.given[role].name for role in ("query", "key", "value")]
    if len({len(call.shapes[name]) for name in names}) > 1:
        return []
    axes = []
    for dim in range(-len(call.shapes[names[0]]), -2):
        split = {name: dim for name, shape in call.shapes.items() if len(shape) >= -dim and shape[dim] > 1}
        if split:
            axes.append(Axis(min(call.shapes[name][dim] for name in split), split, {"output": dim}))

    def fn(**tensors: Tensor) -> Tensor:
        given = filled(call.given, tensors)
        return F.scaled_dot_product_attention(**given) if given.get("dropout_p") else attention_in_blocks(**given)

    return [Form(fn, axes=axes)]


_LOSSES = ("cross_entropy", "nll_loss", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div")
_RULES: dict[str, Callable[[RecordedArguments], list[Form]]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    "expand": _expand,
    **dict.fromkeys(("sum", "mean"), _total),
    **dict.fromkeys((*_LOSSES, "binary_cross_entropy", "binary_cross_entropy_with_logits"), _loss),
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d", "dropout3d"), _dropout),
    **dict.fromkeys(("layer_norm", "rms_norm"), _row_norm),
    "group_norm": lambda call: _by_groups(call, 1, "num_groups"),
    **{
        f"conv{kind}{rank}d": lambda call: _by_groups(call, 6, "groups")
        for kind in ("", "_transpose")
        for rank in (1, 2, 3)
    },
    _ATTENTION: _attention,
}


@cache
def _is_uniform(name: str) -> bool:
    plain = name.removesuffix("_")
    return plain in _UNIFORM or any(map(is_pointwise, aten_overloads(plain)))


def forms_of(call: RecordedArguments) -> list[Form]:
    """Returns the ways to write this call of a torch function, the plainest first."""
    if call.complex_inputs and call.name not in RESHAPES:
        return _itself(call)
    try:
        return _RULES.get(call.name, _itself)(call)
    except (LookupError, ValueError):  # The call does not have the arguments that the rule expects.
        return [replace(form, is_certain=False) for form in _itself(call)]


def hidden_elements(call: RecordedArguments, output_elements: int) -> int:
    """Estimates how many elements an op keeps beside its inputs and outputs."""
    if call.name == _ATTENTION and "key" in call.shapes:  # It keeps its scores.
        return prod(call.shapes["query"][:-1]) * call.shapes["key"][-2] // 2
    if call.name in RECURRENT:  # Each layer keeps its gates, and has about four weights.
        return output_elements * len(call.shapes) // 2
    return 0
