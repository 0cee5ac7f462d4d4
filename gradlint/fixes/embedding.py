"""Embedding and embedding bag as drop-in ops."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gradlint.fixes.registry import define, register_autograd
from gradlint.native import embedding as kernels
from gradlint.native.formats import FORMATS, accumulator

_MODES = {"sum": kernels.SUM, "mean": kernels.MEAN, "max": kernels.MAX}


def _pool(weight: Tensor, indices: Tensor, offsets: Tensor, mode: int, *options: Any) -> tuple[Tensor | None, ...]:
    """As in torch, a CPU leaves each index's bag for the backward to work out, so that inference never pays for it."""
    factors, include_last_offset, padding, _ = options
    wanted = not weight.is_cpu, mode == kernels.MEAN
    return kernels.embedding_bag(weight, indices, offsets, mode, factors, include_last_offset, padding, *wanted)


def _fake_bag(weight: Tensor, indices: Tensor, offsets: Tensor, *options: Any) -> tuple[Tensor | None, ...]:
    mode, _, include_last_offset, *_ = options
    bags, columns = offsets.shape[0] - int(include_last_offset), weight.shape[1]
    bag_of = None if weight.device.type == "cpu" else indices.new_empty(indices.numel(), dtype=torch.int64)
    winners = indices.new_empty((bags, columns), dtype=torch.int32) if mode == kernels.MAX else None
    sizes = indices.new_empty(bags, dtype=torch.int64) if mode == kernels.MEAN else None
    return weight.new_empty((bags, columns)), bag_of, sizes, winners


def _bags_of(indices: Tensor, offsets: Tensor, rows: int, include_last_offset: bool) -> Tensor | None:
    """Pools a table of no columns, which leaves only each index's bag to work out."""
    table = indices.new_empty(rows, 0, dtype=torch.float32)
    return kernels.embedding_bag(table, indices, offsets, kernels.SUM, None, include_last_offset, -1, True, False)[1]


_forward = define(
    "embedding(Tensor weight, Tensor indices, SymInt padding_idx, bool scale_grad_by_freq) -> Tensor",
    lambda weight, indices, *_: kernels.embedding(weight, indices),
    lambda weight, indices, *_: weight.new_empty((*indices.shape, weight.shape[1])),
)
_backward = define(
    "embedding_backward(Tensor grad, Tensor indices, SymInt num_weights, SymInt padding_idx, "
    "bool scale_grad_by_freq) -> Tensor",
    kernels.embedding_backward,
    lambda grad, indices, rows, *_: grad.new_empty((rows, grad.shape[-1])),
)
_bag = define(
    "embedding_bag(Tensor weight, Tensor indices, Tensor offsets, int mode, Tensor? per_sample_weights, "
    "bool include_last_offset, SymInt padding_idx, bool scale_grad_by_freq) -> (Tensor, Tensor, Tensor, Tensor)",
    _pool,
    _fake_bag,
)
_offset2bag = define(
    "offset2bag(Tensor indices, Tensor offsets, SymInt num_weights, bool include_last_offset) -> Tensor",
    _bags_of,
    lambda indices, *_: indices.new_empty(indices.numel(), dtype=torch.int64),
)
_bag_backward = define(
    "embedding_bag_backward(Tensor grad, Tensor indices, Tensor offset2bag, Tensor? bag_size, Tensor? maximum_indices, "
    "SymInt num_weights, bool scale_grad_by_freq, int mode, Tensor? per_sample_weights, SymInt padding_idx) -> Tensor",
    kernels.embedding_bag_backward,
    lambda grad, indices, bag_of, sizes, winners, rows, *_: grad.new_empty((rows, grad.shape[1])),
)
_factor_backward = define(
    "embedding_bag_factor_backward(Tensor grad, Tensor weight, Tensor indices, Tensor offset2bag, "
    "SymInt padding_idx) -> Tensor",
    kernels.embedding_bag_factor_backward,
    lambda grad, weight, indices, *_: grad.new_empty(indices.numel(), dtype=accumulator(grad.dtype)),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.shape, (ctx.padding, ctx.by_frequency) = inputs[0].shape, inputs[-2:]


def _weight_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _backward(grad, *ctx.saved_tensors, ctx.shape[0], ctx.padding, ctx.by_frequency), None, None, None


def _second_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (indices,) = ctx.saved_tensors
    rows = _forward(grad, indices, -1, False).masked_fill((indices == ctx.padding).unsqueeze(-1), 0)
    if ctx.by_frequency:
        rows = rows / torch.bincount(indices.flatten())[indices].unsqueeze(-1)
    return rows.reshape(ctx.shape), None, None, None, None


def _save_bag(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    weight, indices, offsets, ctx.mode, factors, ctx.include_last_offset, ctx.padding, ctx.by_frequency = inputs
    ctx.rows = weight.shape[0]
    ctx.set_materialize_grads(False)
    table = weight if factors is not None and factors.requires_grad else None
    ctx.save_for_backward(table, factors, indices, offsets, *output[1:])


def _bag_gradients(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    weight, factors, indices, offsets, bag_of, sizes, winners = ctx.saved_tensors
    grads: list[Tensor | None] = [None] * 8
    if grad is None:
        return tuple(grads)
    if bag_of is None:
        bag_of = _offset2bag(indices, offsets, ctx.rows, ctx.include_last_offset)
    if ctx.needs_input_grad[0]:
        options = (ctx.rows, ctx.by_frequency, ctx.mode, factors, ctx.padding)
        grads[0] = _bag_backward(grad, indices, bag_of, sizes, winners, *options)
    if ctx.needs_input_grad[4]:
        grads[4] = _factor_backward(grad, weight, indices, bag_of, ctx.padding).to(factors.dtype)
    return tuple(grads)


def _no_second_gradient(ctx: Any, grad: Tensor) -> None:
    raise NotImplementedError("the derivative of embedding_bag's backward is not implemented")


register_autograd(_forward, _weight_gradient, _save)
register_autograd(_backward, _second_gradient, _save)
register_autograd(_bag, _bag_gradients, _save_bag)
for _op in (_bag_backward, _factor_backward):
    register_autograd(_op, _no_second_gradient)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Runs `torch.nn.functional.embedding` on the fixed kernels. With `sparse` or another dtype, it calls torch."""
    if sparse or weight.dtype not in FORMATS:
        return functional.embedding(input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
    padding = _padding_row(padding_idx, weight, AssertionError)
    _renorm(weight, input, max_norm, norm_type)
    return _forward(weight, input, padding, scale_grad_by_freq)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """Runs `torch.nn.functional.embedding_bag` on the fixed kernels. With `sparse`, it calls torch."""
    factors = per_sample_weights
    if sparse:
        options = (scale_grad_by_freq, mode, sparse, factors, include_last_offset, padding_idx)
        return functional.embedding_bag(input, weight, offsets, max_norm, norm_type, *options)
    if mode not in _MODES:
        raise ValueError("mode has to be one of sum, mean or max")
    if mode == "max" and scale_grad_by_freq:
        raise ValueError("max mode does not support scaling the gradient by the frequency")
    if weight.dim() != 2:
        raise ValueError(f"weight has to be a 2D Tensor, but got Tensor of dimension {weight.dim()}")
    if factors is not None and factors.shape != input.shape:
        raise ValueError(f"per_sample_weights {list(factors.shape)} must have the shape of input {list(input.shape)}")
    if factors is not None and mode != "sum":
        raise NotImplementedError(f"per_sample_weights is only supported for mode='sum' (got mode='{mode}')")
    if input.dim() == 2 and offsets is None:
        offsets, include_last_offset = torch.arange(input.shape[0], device=input.device) * input.shape[1], False
        input, factors = input.reshape(-1), None if factors is None else factors.reshape(-1)
    elif input.dim() != 1 or offsets is None or offsets.dim() != 1:
        raise ValueError("input has to be 2D with offsets=None, or 1D with offsets a 1D Tensor")
    padding = _padding_row(padding_idx, weight, RuntimeError)
    _renorm(weight, input, max_norm, norm_type)
    return _bag(weight, input, offsets, _MODES[mode], factors, include_last_offset, padding, scale_grad_by_freq)[0]


def _padding_row(padding_idx: int | None, weight: Tensor, error: type[Exception]) -> int:
    if padding_idx is None:
        return -1
    if not -weight.shape[0] <= padding_idx < weight.shape[0]:
        raise error("Padding_idx must be within num_embeddings")
    return padding_idx % weight.shape[0]


def _renorm(weight: Tensor, indices: Tensor, max_norm: float | None, norm_type: float) -> None:
    if max_norm is not None:
        torch.embedding_renorm_(weight.detach(), indices.contiguous(), max_norm, norm_type)
