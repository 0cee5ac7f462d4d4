"""Passes over large tensors, a chunk at a time.

A new float64 tensor costs ten times as much in page faults as a pass over it. The temporaries of a chunk are small
enough for the allocator to hand the same memory out again.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

# Elements. Smaller chunks are no faster, and on a busy machine each parallel op waits for its threads to get a core.
CHUNK = 1 << 19
# On a device each chunk costs a sync, and its size only bounds the memory.
DEVICE_CHUNK = 1 << 26


def chunks(*tensors: Tensor, width: int = 0) -> Iterable[Sequence[Tensor]]:
    """Returns matching parts of tensors of one shape, flat or in rows of `width`. Those of a dense tensor are views."""
    flat = [tensor.reshape(-1, width) if width else tensor.flatten() for tensor in tensors]
    size = CHUNK if tensors[0].is_cpu else DEVICE_CHUNK
    if tensors[0].numel() <= size:
        return [flat]
    return zip(*(tensor.split(max(size // (width or 1), 1)) for tensor in flat), strict=True)


def dot(left: Tensor, right: Tensor) -> float:
    """Returns the sum, in float64, of the products that are finite."""
    total = 0.0
    for ours, theirs in chunks(left, right):
        part = float(ours.double() @ theirs.double())
        total += part if math.isfinite(part) else float(product(ours, theirs).sum())
    return total


def joint_norm(tensors: Iterable[Tensor]) -> float:
    """Returns the norm of all their finite elements."""
    return math.sqrt(sum(dot(tensor, tensor) for tensor in tensors))


def product(left: Tensor, right: Tensor) -> Tensor:
    """Returns the product in float64, with zeros where it is not finite."""
    return (left.double() * right).nan_to_num(0.0, 0.0, 0.0)


def norm_of_product(left: Tensor, right: Tensor) -> float:
    """Returns the norm, in float64, of the products that are finite."""
    parts = []
    for ours, theirs in chunks(left, right):
        part = float(vector_norm(theirs.to(torch.float64, copy=True).mul_(ours)))
        parts.append(part if math.isfinite(part) else float(vector_norm(product(ours, theirs))))
    return math.hypot(*parts)
