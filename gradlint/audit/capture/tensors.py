"""What the audit needs to know about a program's tensors, whatever their kind or device."""

from __future__ import annotations

import math
from enum import IntEnum

import torch
from torch import Tensor
from torch.optim import Optimizer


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


def is_dtensor(tensor: Tensor | None) -> bool:
    return hasattr(tensor, "placements")


def is_partial(tensor: Tensor | None) -> bool:
    """Returns whether this is a DTensor whose value is a sum over the ranks that is still to be made."""
    return any(placement.is_partial() for placement in getattr(tensor, "placements", ()))


def local_shard(tensor: Tensor) -> Tensor:
    """Returns this rank's shard of a DTensor, and any other tensor as it is."""
    if not hasattr(tensor, "to_local"):
        return tensor
    # Any op on the DTensor itself may make a collective. Even `detach` does, on a norm that is still to be reduced.
    with torch.no_grad():
        return tensor.to_local().detach()


def plain(tensor: Tensor) -> Tensor:
    """Returns the real numbers that this rank holds of a tensor: a DTensor's shard, and a complex number as two."""
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        tensor = local_shard(tensor)
        # The result of a collective is wrapped until its first use, which waits for it.
        tensor = tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor
    is_complex = tensor.is_complex() and tensor.layout == torch.strided
    return torch.view_as_real(tensor.detach().resolve_conj()) if is_complex else tensor


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def has_memory(tensor: Tensor) -> bool:
    """Returns False for a tensor whose storage has been freed, as FSDP does to a weight between its uses."""
    return not tensor.numel() or bool(tensor.untyped_storage().nbytes())
