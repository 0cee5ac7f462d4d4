"""Layer norm, in the signatures of the aten ops that it replaces."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradlint.native import placement
from gradlint.native.formats import accumulator
from gradlint.native.formulas import layer_norm as formulas
from gradlint.native.launch import combine, dense, launch, output, partial_sums, require_shape
from gradlint.native.placement import kernel

# One partial sum of dweight and dbias covers at least this many rows.
_BLOCK = 32


@kernel
def layer_norm(
    input: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, and each row's mean and reciprocal standard deviation in float32 or better."""
    rows, columns = _matrix(input, shape, weight, bias)
    wide, per_row = accumulator(input.dtype), statistics_shape(input, shape)
    input, parameters = input.contiguous(), (dense(weight, wide), dense(bias, wide))
    if not placement.is_compiled(input):
        normalized, mean, rstd = formulas.layer_norm(input.view(rows, columns), *parameters, eps)
        return normalized.view(input.shape), mean.view(per_row), rstd.view(per_row)
    normalized = output(torch.empty_like(input, memory_format=torch.contiguous_format))
    mean = input.new_empty(*per_row, dtype=wide)
    rstd = torch.empty_like(mean)
    fields = (input, *parameters, normalized, mean, rstd, rows, columns, float(eps))
    launch("LayerNormForward", input, rows * columns, *fields)
    return normalized, mean, rstd


@kernel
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
    grad, input = grad.contiguous(), input.contiguous()
    vectors = (dense(mean, wide), dense(rstd, wide), dense(weight, wide))
    if placement.is_compiled(input):
        grad_input = output(torch.empty_like(input, memory_format=torch.contiguous_format)) if wanted[0] else None
        # A CPU has few threads, so it is faster with fewer, larger partial sums.
        block = min(max(rows // 128, _BLOCK), 4 * _BLOCK) if input.is_cpu else _BLOCK
        partials = partial_sums(input, -(-rows // block), columns) if wanted[1] or wanted[2] else None
        fields = (grad, input, *vectors, grad_input, *(partials or (None, None)), rows, columns, block)
        launch("LayerNormBackward", input, 2 * rows * columns, *fields)
        if partials is None:
            return grad_input, None, None
        dweight, dbias = combine(partials, input)
    else:
        dy, x = grad.view(rows, columns), input.view(rows, columns)
        dx, (dweight, dbias) = formulas.layer_norm_backward(dy, x, *vectors, wanted)
        grad_input = None if dx is None else dx.view(input.shape)

    def shaped_as(parameter: Tensor | None, sums: Tensor) -> Tensor | None:
        return dense(sums.view(shape) if len(shape) > 1 else sums, (input if parameter is None else parameter).dtype)

    return grad_input, shaped_as(weight, dweight) if wanted[1] else None, shaped_as(bias, dbias) if wanted[2] else None


def statistics_shape(input: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(input.shape)[: -len(shape)] + (1,) * len(shape)


def _matrix(input: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None) -> tuple[int, int]:
    """Checks the arguments, and returns the number of rows and of columns."""
    sizes, shape = tuple(input.shape), tuple(shape)
    if not shape or sizes[-len(shape) :] != shape:
        raise RuntimeError(f"Given normalized_shape={list(shape)}, expected input to end in it, but got {list(sizes)}")
    for name, parameter in (("weight", weight), ("bias", bias)):
        require_shape(name, parameter, shape)
        if parameter is not None and parameter.dtype != input.dtype and parameter.dtype != accumulator(input.dtype):
            raise RuntimeError(f"mixed dtype: {name} is {parameter.dtype}, which cannot go with {input.dtype} input")
    return math.prod(sizes[: -len(shape)]), math.prod(shape)
