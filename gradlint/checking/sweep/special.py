"""Exact points at which a hand-written backward often divides by zero or takes another branch.

A level of the axis is named `POINT-TENSOR`, such as `identity-x`.
"""

from __future__ import annotations

import torch

from gradlint.call.replay import Named

AXIS = "special"
SOME_ZEROS = "some_zeros"
_MOST_TENSORS = 3


def levels(tensors: Named) -> list[str]:
    trained = [name for name, tensor in tensors.items() if tensor.requires_grad][:_MOST_TENSORS]
    found = []
    for name in trained:
        shape = tensors[name].shape
        found += [f"{point}-{name}" for point in (SOME_ZEROS, "zeros", "ones")]
        if len(shape) >= 2 and shape[-1] == shape[-2]:
            found.append(f"identity-{name}")
        if _twin(tensors, name):
            found.append(f"equal-{name}")
    return found


def _twin(tensors: Named, name: str) -> str | None:
    """Returns a later floating-point input of the same shape, such as the target of a loss."""
    later = list(tensors)[list(tensors).index(name) + 1 :]
    twins = (
        other for other in later if tensors[other].is_floating_point() and tensors[other].shape == tensors[name].shape
    )
    return next(twins, None)


def move_to(level: str, tensors: Named) -> None:
    """Overwrites one of the tensors with the values of a level."""
    point, _, name = level.partition("-")
    values = tensors[name].detach()
    if point == SOME_ZEROS:
        values.masked_fill_((torch.arange(values.numel()) % 4 == 1).view(values.shape).to(values.device), 0)
    elif point == "identity":
        values.copy_(torch.eye(values.shape[-1]))
    elif point == "equal":
        values.copy_(tensors[str(_twin(tensors, name))].detach())
    else:
        values.fill_(point == "ones")
