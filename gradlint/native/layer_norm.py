"""Layer norm, in the signatures of the aten ops that it replaces."""

import math
from collections.abc import Sequence

from torch import Tensor

from gradlint.native.formats import accumulator
from gradlint.native.launch import combine, dense, launch, output, require_shape
from gradlint.native.placement import kernel

# Rows in one partial sum of dweight and dbias.
_BLOCK = 32


@kernel()
def layer_norm(
    input: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, with each row's mean and reciprocal standard deviation in the accumulator's dtype."""
    rows, columns = _matrix(input, shape, weight, bias)
    wide = accumulator(input.dtype)
    normalized = output(input.new_empty(input.shape))
    mean, rstd = (input.new_empty(statistics_shape(input, shape), dtype=wide) for _ in range(2))
    inputs = (input.contiguous(), dense(weight, wide), dense(bias, wide))
    launch("LayerNormForward", input, input.numel(), *inputs, normalized, mean, rstd, rows, columns, float(eps))
    return normalized, mean, rstd


@kernel()
def layer_norm_backward(
    grad: Tensor,
    input: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    rows, columns = _matrix(input, shape, weight, bias)
    require_shape("grad_out", grad, input.shape)
    if grad.dtype != input.dtype or mean.numel() != rows or rstd.numel() != rows:
        raise RuntimeError(f"Expected grad_out of dtype {input.dtype}, and a mean and an rstd for each of {rows} rows")
    wide = accumulator(input.dtype)
    grad_input = output(input.new_empty(input.shape)) if wanted[0] else None
    partials = input.new_empty((-(-rows // _BLOCK), 2, *shape), dtype=wide) if wanted[1] or wanted[2] else None
    inputs = (grad.contiguous(), input.contiguous(), dense(mean, wide), dense(rstd, wide), dense(weight, wide))
    launch("LayerNormBackward", input, 2 * input.numel(), *inputs, grad_input, partials, rows, columns, _BLOCK)
    if partials is None:
        return grad_input, None, None
    sums = combine(partials, input)
    grad_weight, grad_bias = (
        sums[i].to((input if parameter is None else parameter).dtype, copy=True) if wanted[i + 1] else None
        for i, parameter in enumerate((weight, bias))
    )
    return grad_input, grad_weight, grad_bias


def statistics_shape(input: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    return (*input.shape[: -len(shape)], *[1] * len(shape))


def _matrix(input: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None) -> tuple[int, int]:
    """Checks the arguments, and gives the number of rows and of columns."""
    if len(shape) == 0 or input.shape[-len(shape) :] != tuple(shape):
        raise RuntimeError(
            f"Given normalized_shape={list(shape)}, expected input to end in it, but got {list(input.shape)}"
        )
    for name, parameter in (("weight", weight), ("bias", bias)):
        require_shape(name, parameter, shape)
        if parameter is not None and parameter.dtype not in (input.dtype, accumulator(input.dtype)):
            raise RuntimeError(f"mixed dtype: {name} is {parameter.dtype}, which cannot go with {input.dtype} input")
    return math.prod(input.shape[: -len(shape)]), math.prod(shape)
