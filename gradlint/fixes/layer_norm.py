"""Layer norm as a drop-in op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradlint.device.backends import backend_of
from gradlint.fixes.registry import define, register_autograd
from gradlint.native import layer_norm as kernels
from gradlint.native.formats import accumulator


def _fake(input: Tensor, shape: Sequence[int], *_: Any) -> tuple[Tensor, ...]:
    mean = input.new_empty(kernels.statistics_shape(input, shape), dtype=accumulator(input.dtype))
    return input.new_empty(input.shape), mean, torch.empty_like(mean)


def _fake_backward(grad: Tensor, input: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    *_, weight, bias, wanted = arguments
    return tuple(
        t.new_empty(t.shape) if needed else None for t, needed in zip((input, weight, bias), wanted, strict=True)
    )


_forward = define(
    "layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight, Tensor? bias, float eps) "
    "-> (Tensor, Tensor, Tensor)",
    kernels.layer_norm,
    _fake,
)
_backward = define(
    "layer_norm_backward(Tensor grad, Tensor input, SymInt[] normalized_shape, Tensor mean, Tensor rstd, "
    "Tensor? weight, Tensor? bias, bool[3] output_mask) -> (Tensor, Tensor, Tensor)",
    kernels.layer_norm_backward,
    _fake_backward,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    input, ctx.shape, weight, bias, _ = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(input, *output[1:], weight, bias)


def _gradients(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 5
    input, mean, rstd, weight, bias = ctx.saved_tensors
    needed = ctx.needs_input_grad
    backward = _differentiable_backward if torch.is_grad_enabled() else _backward
    dx, dweight, dbias = backward(grad, input, ctx.shape, mean, rstd, weight, bias, [needed[0], needed[2], needed[3]])
    return dx, None, dweight, dbias, None


def _differentiable_backward(*arguments: Any) -> list[Tensor | None]:
    """Returns the fixed kernel's gradients, with the derivative of torch's formula attached for a double backward."""
    with torch.no_grad():
        grads = _backward(*arguments)
    grad, input, shape, mean, rstd, weight, bias, wanted = arguments
    grad, input, weight, bias = (t if t is None else t.to(mean.dtype) for t in (grad, input, weight, bias))
    if weight is None:  # without one, that formula leaves out the derivative of dbias
        weight = mean.new_ones(shape)
    stock = torch.ops.aten.native_layer_norm_backward(grad, input, shape, mean, rstd, weight, bias, wanted)
    return [g if g is None else g + (s - s.detach()).to(g.dtype) for g, s in zip(grads, stock, strict=True)]


register_autograd(_forward, _gradients, _save)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Runs `torch.nn.functional.layer_norm` on the fixed kernels. Parameters may be float32 beside half input."""
    kind = input.device.type
    if backend_of(kind).autocast_widens_layer_norm and not input.is_meta and torch.is_autocast_enabled(kind):
        input = input.to(accumulator(input.dtype))
        weight, bias = (t if t is None else t.to(accumulator(t.dtype)) for t in (weight, bias))
    return _forward(input, normalized_shape, weight, bias, eps)[0]
