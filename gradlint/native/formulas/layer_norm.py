"""Layer norm of a matrix, a chunk of rows at a time. Parameters and statistics are in the accumulator dtype."""

from collections.abc import Sequence

from torch import Tensor

from gradlint.native.formats import accumulator
from gradlint.native.formulas.chunks import chunks, joined
from gradlint.native.formulas.moments import centred


def layer_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    rows, columns = input.shape
    outputs, means, rstds = [], [], []
    for chunk in chunks(rows, columns):
        normalized, mean, variance = centred(input[chunk].to(accumulator(input.dtype)), [1], max(columns, 1))
        rstd = (variance + eps).rsqrt()
        normalized *= rstd
        if weight is not None:
            normalized *= weight.flatten()
        if bias is not None:
            normalized += bias.flatten()
        outputs.append(normalized.to(input.dtype))
        means.append(mean)
        rstds.append(rstd)
    return joined(outputs), joined(means), joined(rstds)


def layer_norm_backward(
    grad: Tensor, input: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, wanted: Sequence[bool]
) -> tuple[Tensor | None, tuple[Tensor, Tensor]]:
    """Returns dx if it is wanted, and the unrounded dweight and dbias, each of which is zero unless it is wanted."""
    rows, columns = input.shape
    mean, rstd = mean.reshape(rows, 1), rstd.reshape(rows, 1)
    pieces, dweight, dbias = [], mean.new_zeros(columns), mean.new_zeros(columns)
    for chunk in chunks(rows, columns):
        dy, xhat = grad[chunk].to(mean.dtype), (input[chunk].to(mean.dtype) - mean[chunk]) * rstd[chunk]
        if wanted[0]:
            g = dy if weight is None else dy * weight.flatten()
            shift, slope = g.sum(1, keepdim=True) / columns, (g * xhat).sum(1, keepdim=True) / columns
            pieces.append(((g - shift - xhat * slope) * rstd[chunk]).to(input.dtype))
        if wanted[1]:
            dweight += (dy * xhat).sum(0)
        if wanted[2]:
            dbias += dy.sum(0)
    return joined(pieces) if wanted[0] else None, (dweight, dbias)
