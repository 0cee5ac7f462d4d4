"""The mean and variance that both norms need."""

from torch import Tensor


def centred(values: Tensor, dims: list[int], count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the values less their mean, the mean, and the biased variance, over `count` elements along `dims`.

    This is the corrected two-pass method: the mean is a rough one plus a residue, so a large one costs no digits.
    """
    rough = values.sum(dims, keepdim=True) / count
    offsets = values - rough
    residue = offsets.sum(dims, keepdim=True) / count
    offsets -= residue
    return offsets, rough + residue, (offsets * offsets).sum(dims, keepdim=True) / count
