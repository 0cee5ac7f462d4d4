"""The five steps of synchronised batch norm, in the signatures of the aten ops of the same names.

Statistics and sums are in float32, or in float64 for float64 input.
"""

import math
from typing import Any

import torch
from torch import Tensor

from gradlint.native import placement
from gradlint.native.formats import accumulator
from gradlint.native.formulas import batch_norm as formulas
from gradlint.native.launch import combine, dense, launch, output, partial_sums, require_shape
from gradlint.native.placement import kernel

# A thread works on a piece at a time: about this many elements of one channel or, if the channels are innermost, this
# many rows.
_PIECE, _ROWS = 8192, 32


@kernel
def batch_norm_stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns this rank's mean and invstd."""
    input = laid_out(input)
    if not placement.is_compiled(input):
        return formulas.statistics(_in_three_axes(input, input), eps)
    outer, channels, inner = _axes(input)
    # The sums are centred on the mean of an eighth of the values, so that the variance does not cancel. That is within
    # √7 standard deviations of the true mean, which is near enough.
    sampled = -(-outer // 8)
    rough, _ = _sums(input, (sampled, channels, inner), None, None, 1 / max(sampled * inner, 1))
    sums = _sums(input, (outer, channels, inner), None, rough)
    mean, invstd = torch.empty_like(rough), torch.empty_like(rough)
    launch("BatchNormStatistics", input, channels, rough, *sums, mean, invstd, channels, outer * inner, float(eps))
    return mean, invstd


@kernel
def batch_norm_gather_stats_with_counts(
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns the whole batch's mean and invstd, from one row per rank, and updates the running statistics."""
    if mean.dim() != 2 or invstd.shape != mean.shape or counts.numel() != mean.shape[0]:
        raise RuntimeError("Expected mean and invstd of shape [ranks, channels], and one count per rank")
    ranks, channels = mean.shape
    wide = accumulator(input.dtype)
    running = _per_channel(input, channels, running_mean=running_mean, running_var=running_var)
    inputs = (dense(mean, wide), dense(invstd, wide), dense(counts, wide))
    if placement.is_compiled(input):
        merged = input.new_empty(channels, dtype=wide), input.new_empty(channels, dtype=wide)
        scalars = (ranks, channels, float(momentum), float(eps))
        launch("BatchNormMerge", input, channels, *inputs, *merged, *running, *scalars)
    else:
        merged = formulas.merge(*inputs, running[0], running[1], momentum, eps)
    for buffer, updated in zip((running_mean, running_var), running, strict=True):
        if buffer is not None and updated is not None and updated is not buffer:
            buffer.copy_(updated)
    return merged


@kernel
def batch_norm_elemt(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    input = laid_out(input)
    vectors = _per_channel(input, input.shape[1], mean=mean, invstd=invstd, weight=weight, bias=bias)
    if not placement.is_compiled(input):
        return _shaped_as(input, formulas.normalize(_in_three_axes(input, input), *vectors))
    normalized = output(torch.empty_like(input))
    launch("BatchNormForward", input, input.numel(), *_pieces(input, _axes(input), False), input, *vectors, normalized)
    return normalized


@kernel
def batch_norm_backward_reduce(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    input_g: bool,
    weight_g: bool,
    bias_g: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """Returns this rank's Σdy and Σdy·(x − mean), and its own dweight and dbias."""
    input = laid_out(input)
    centres, _ = _per_channel(input, input.shape[1], mean=mean, invstd=invstd)
    grad = _laid_out_as(input, grad_out)
    if placement.is_compiled(input):
        sum_dy, sum_dy_xmu = _sums(input, _axes(input), grad, centres)
    else:
        maps = _in_three_axes(input, grad), _in_three_axes(input, input)
        sum_dy, sum_dy_xmu = formulas.gradient_sums(*maps, centres)
    dtype = sum_dy.dtype if weight is None else weight.dtype
    return (
        sum_dy if input_g else None,
        sum_dy_xmu if input_g else None,
        (sum_dy_xmu * invstd).to(dtype) if weight_g else None,
        sum_dy.to(dtype, copy=True) if bias_g else None,
    )


@kernel
def batch_norm_backward_elemt(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    count: Tensor,
) -> Tensor:
    """Returns dx, from the sums over all ranks and each rank's count."""
    input = laid_out(input)
    vectors = _per_channel(
        input, input.shape[1], mean=mean, invstd=invstd, weight=weight, sum_dy=sum_dy, sum_dy_xmu=sum_dy_xmu
    )
    grad, total = _laid_out_as(input, grad_out), count.sum(dtype=torch.int64)
    if not placement.is_compiled(input):
        maps = _in_three_axes(input, grad), _in_three_axes(input, input)
        return _shaped_as(input, formulas.input_gradient(*maps, total, *vectors))
    grad_input = output(torch.empty_like(input))
    inputs = (grad, input, *vectors, total)
    launch("BatchNormBackward", input, 2 * input.numel(), *_pieces(input, _axes(input), False), *inputs, grad_input)
    return grad_input


def laid_out(input: Tensor) -> Tensor:
    """Returns the input itself if it is dense with its channels second or last, and otherwise a contiguous copy."""
    if input.dim() < 2:
        raise RuntimeError(f"expected at least 2D input (got {input.dim()}D input)")
    return input if input.is_contiguous() or input.movedim(1, -1).is_contiguous() else input.contiguous()


def _laid_out_as(input: Tensor, grad: Tensor) -> Tensor:
    require_shape("grad_out", grad, input.shape)
    if grad.dtype != input.dtype:
        raise RuntimeError(f"Expected grad_out of dtype {input.dtype}, but got {grad.dtype}")
    if grad.stride() == input.stride():
        return grad
    return grad.contiguous() if input.is_contiguous() else grad.movedim(1, -1).contiguous().movedim(-1, 1)


def _in_three_axes(input: Tensor, tensor: Tensor) -> Tensor:
    """Views a tensor that has the input's layout as [outer, channels, inner]."""
    return (tensor if input.is_contiguous() else tensor.movedim(1, -1)).reshape(_axes(input))


def _shaped_as(input: Tensor, result: Tensor) -> Tensor:
    """Undoes `_in_three_axes` for a result, which gets the input's layout."""
    if input.is_contiguous():
        return result.contiguous().view(input.shape)
    return result.contiguous().view(input.movedim(1, -1).shape).movedim(-1, 1)


def _per_channel(like: Tensor, channels: int, **vectors: Tensor | None) -> list[Any]:
    wide, shape, ready = accumulator(like.dtype), (channels,), []
    for name, vector in vectors.items():
        require_shape(name, vector, shape)
        ready.append(dense(vector, wide))
    return ready


def _axes(input: Tensor) -> tuple[int, int, int]:
    """Returns the sizes (outer, channels, inner) of the input, seen as three axes in memory order."""
    batch, channels, *plane = input.shape
    inner = math.prod(plane)
    return (batch, channels, inner) if inner > 1 and input.is_contiguous() else (batch * inner, channels, 1)


def _pieces(input: Tensor, axes: tuple[int, int, int], summing: bool) -> tuple[int, int, int, int, int]:
    """Returns the fields of the C++ struct ChannelPieces: the three axes, then a piece's outer and inner lengths."""
    outer, _, inner = axes
    if inner == 1:
        # A CPU has few threads, so it is faster with fewer, larger partial sums.
        return *axes, min(max(outer // 32, _ROWS), 8 * _ROWS) if input.is_cpu else _ROWS, 1
    if input.is_cpu and not summing:  # an elementwise pass is fastest in memory order
        return *axes, 1, _PIECE
    # A piece's runs are a whole sample apart, so many of them would compete for the same sets of a CPU's cache.
    return *axes, min(max(_PIECE // inner, 1), _ROWS // 4 if input.is_cpu else _ROWS), _PIECE


def _sums(
    input: Tensor, axes: tuple[int, int, int], grad: Tensor | None, centres: Tensor | None, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    outer, channels, inner, depth, chunk = pieces = _pieces(input, axes, True)
    partials = partial_sums(input, -(-outer // depth) * -(-inner // chunk), channels)
    launch("BatchNormSums", input, outer * channels * inner, *pieces, input, grad, centres, *partials, scale)
    return combine(partials, input)
