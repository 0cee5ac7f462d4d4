"""The steps of synchronised batch norm, a chunk of channels at a time.

Maps are [outer, channels, inner]. Every other tensor has a value for each channel, in the accumulator dtype.
"""

import torch
from torch import Tensor

from gradlint.native.formats import accumulator
from gradlint.native.formulas.chunks import chunks, joined
from gradlint.native.formulas.moments import centred

_OTHER_AXES = [0, 2]


def statistics(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    count, means, variances = input.shape[0] * input.shape[2], [], []
    for chunk in _channels(input):
        _, mean, variance = centred(input[:, chunk].to(accumulator(input.dtype)), _OTHER_AXES, count)
        means.append(mean.flatten())
        variances.append(variance.flatten())
    return joined(means), (joined(variances) + eps).rsqrt()


def merge(
    means: Tensor,
    invstds: Tensor,
    counts: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Joins the ranks' statistics, which have a row for each rank. An empty rank's may be NaN, and are left out."""
    counts = counts.reshape(-1, 1)
    count = counts.sum()

    def summed(terms: Tensor) -> Tensor:
        return (terms * counts).masked_fill_(counts <= 0, 0).sum(0)

    mean = summed(means) / count.clamp(min=1)
    squares = summed((1 / (invstds * invstds) - eps).clamp(min=0) + (means - mean).square())
    for running, statistic in ((running_mean, mean), (running_var, squares / (count - 1))):
        if running is not None:
            running.copy_(torch.where(count > 0, (1 - momentum) * running + momentum * statistic, running))
    return mean, (squares / count.clamp(min=1) + eps).rsqrt()


def normalize(input: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    gain, pieces = invstd if weight is None else invstd * weight, []
    for chunk in _channels(input):
        normalized = _offsets(input, mean, chunk) * gain[chunk, None]
        if bias is not None:
            normalized += bias[chunk, None]
        pieces.append(normalized.to(input.dtype))
    return joined(pieces, 1)


def gradient_sums(grad: Tensor, input: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """Returns Σdy and Σdy·(x − mean)."""
    plain, weighted = [], []
    for chunk in _channels(input):
        dy = grad[:, chunk].to(mean.dtype)
        plain.append(dy.sum(_OTHER_AXES))
        weighted.append((dy * _offsets(input, mean, chunk)).sum(_OTHER_AXES))
    return joined(plain), joined(weighted)


def input_gradient(
    grad: Tensor,
    input: Tensor,
    count: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
) -> Tensor:
    gain, pieces = invstd if weight is None else invstd * weight, []
    shift, slope = sum_dy / count, sum_dy_xmu / count * invstd * invstd
    for chunk in _channels(input):
        dx = grad[:, chunk].to(mean.dtype) - shift[chunk, None] - _offsets(input, mean, chunk) * slope[chunk, None]
        pieces.append((dx * gain[chunk, None]).to(input.dtype))
    return joined(pieces, 1)


def _channels(input: Tensor) -> list[slice]:
    outer, channels, inner = input.shape
    return chunks(channels, outer * inner)


def _offsets(input: Tensor, mean: Tensor, chunk: slice) -> Tensor:
    return input[:, chunk].to(mean.dtype) - mean[chunk, None]
