"""Passes over large tensors, a chunk at a time.

A new float64 tensor costs ten times as much in page faults as a pass over it. The temporaries of a chunk are small
enough for the allocator to hand the same memory out again.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from torch import Tensor
from torch.linalg import vector_norm

# Elements. Smaller chunks are no faster, and on a busy machine each parallel op waits for its threads to get a core.
CHUNK = 1 << 19


def chunks(*tensors: Tensor, width: int = 0) -> Iterable[Sequence[Tensor]]:
    """Matching parts of tensors of one shape: flat, or whole rows of `width`. Those of a dense tensor are views."""
    flat = [tensor.reshape(-1, width) if width else tensor.flatten() for tensor in tensors]
    if tensors[0].numel() <= CHUNK:
        return [flat]
    return zip(*(tensor.split(max(CHUNK // (width or 1), 1)) for tensor in flat), strict=True)


def dot(left: Tensor, right: Tensor) -> float:
    """In float64, over the products that are finite."""
    total = 0.0
    for ours, theirs in chunks(left, right):
        part = float(ours.double() @ theirs.double())
        total += part if math.isfinite(part) else float(product(ours, theirs).sum())
    return total


def joint_norm(tensors: Iterable[Tensor]) -> float:
    """Of all their finite elements, on the host."""
    return math.sqrt(sum(dot(tensor, tensor) for tensor in map(Tensor.cpu, tensors)))


def product(left: Tensor, right: Tensor) -> Tensor:
    """In float64, with zeros where it is not finite."""
    return (left.double() * right).nan_to_num(0.0, 0.0, 0.0)


def norm_of_product(left: Tensor, right: Tensor) -> float:
    return math.hypot(*(float(vector_norm(product(*pair))) for pair in chunks(left, right)))
