"""What the audit needs to know about a program's tensors, whatever their kind or device."""

from __future__ import annotations

import math
from enum import IntEnum

import torch
from torch import Tensor


class NonFinite(IntEnum):
    """The worst kind of value in a tensor. A finite tensor has NONE, which is falsy."""

    NONE = 0
    INF = 1
    NAN = 2


def nonfinite_kind(tensor: Tensor | None) -> NonFinite:
    if tensor is None or not tensor.is_floating_point() or tensor.element_size() < 2:
        return NonFinite.NONE
    values = tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach()
    # One sum settles the usual case. The sum itself may overflow, so it proves nothing when it is not finite.
    if math.isfinite(values.sum()):
        return NonFinite.NONE
    if values.isnan().any():
        return NonFinite.NAN
    return NonFinite.INF if values.isinf().any() else NonFinite.NONE


def is_plain(tensor: Tensor) -> bool:
    """Returns whether the tensor holds dense real numbers that can be copied to the host."""
    exotic = tensor.is_nested or tensor.is_meta or tensor.is_quantized or tensor.is_complex()
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not exotic


def local_shard(tensor: Tensor) -> Tensor:
    """Returns this rank's shard of a DTensor, and any other tensor as it is."""
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor  # type: ignore[attr-defined]
