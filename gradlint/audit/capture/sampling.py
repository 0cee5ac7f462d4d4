"""Copies the same few elements from every tensor of one shape, in memory that does not grow with the tensor."""

from __future__ import annotations

from functools import lru_cache

import numpy
import torch
from torch import Tensor

from gradlint.audit.capture.tensors import local_shard

SAMPLE_ELEMENTS = 2048
# Vectorised kernels treat the last elements separately, so this many of them are always in a sample.
_TAIL = 64


@lru_cache(maxsize=256)
def _indices(shape: torch.Size, count: int) -> tuple[Tensor, ...]:
    total = shape.numel()
    tail = max(total - _TAIL, 0)
    flat = numpy.concatenate([numpy.arange(0, tail, total // count + 1), numpy.arange(tail, total)])
    return tuple(torch.from_numpy(index.copy()) for index in numpy.unravel_index(flat, shape))


def sample(tensor: Tensor, count: int = SAMPLE_ELEMENTS) -> Tensor:
    """Returns on the host an even spread of about `count` elements, and the last ones. A scalar stays a scalar."""
    local = local_shard(tensor).detach()
    return local[_indices(local.shape, count)].cpu() if local.dim() else local.to("cpu", copy=True)
