"""The two steps of loss scaling, in the signatures of the aten ops that they replace."""

from array import array
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from gradlint.native.formats import accumulator
from gradlint.native.launch import dense, launch, require_device
from gradlint.native.placement import kernel

# Elements in one item.
_CHUNK = 8192


def non_finite_check_and_unscale_(grads: Sequence[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    _require_scalars(found_inf=found_inf, inv_scale=inv_scale)
    device = found_inf.device
    # A launch takes one dtype. A tensor that is listed twice is unscaled twice, as in torch, and so in two launches.
    groups: dict[torch.dtype, dict[int, Tensor]] = defaultdict(dict)
    repeated = []
    for grad in grads:
        if grad.layout is not torch.strided:
            raise RuntimeError("one of the gradients is not a strided tensor")
        require_device(grad, device)
        if not grad.is_contiguous() and any(
            size > 1 and not step for size, step in zip(grad.shape, grad.stride(), strict=True)
        ):
            raise RuntimeError("more than one element of a gradient refers to a single memory location")
        group, address = groups[grad.dtype], grad.data_ptr()
        if address in group:
            repeated.append([grad])
        else:
            group[address] = grad
    for dtype in groups:
        accumulator(dtype)
    for listed in [*([*group.values()] for group in groups.values()), *repeated]:
        unscale(listed, found_inf, inv_scale)


@kernel(0, 1)
def unscale(grads: list[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    """One launch for tensors of one dtype and device."""
    like = grads[0]
    entries: list[int] = []
    chunks, copies = 0, []
    for grad in grads:
        if not grad.is_contiguous():
            # The order of the elements does not matter, so a permuted tensor needs no copy.
            grad = grad.permute(sorted(range(grad.dim()), key=grad.stride, reverse=True))
            if not grad.is_contiguous():
                copies.append((grad, grad := grad.contiguous()))
        size = grad.numel()
        entries += (grad.data_ptr(), size, chunks)
        chunks += -(-size // _CHUNK)
    table = torch.frombuffer(array("q", entries), dtype=torch.int64)
    if not like.is_cpu:
        table = table.to(like.device, non_blocking=True)
    non_finite = like.new_empty(chunks, dtype=torch.bool)
    factor = dense(inv_scale, accumulator(like.dtype))
    launch("Unscale", like, sum(entries[1::3]), table, factor, non_finite, len(grads), chunks, _CHUNK)
    found_inf.masked_fill_(non_finite.any(), 1)
    for grad, copy in copies:
        grad.copy_(copy)


@kernel(0, 1)
def update_scale(
    scale: Tensor,
    growth_tracker: Tensor,
    found_inf: Tensor,
    growth_factor: float,
    backoff_factor: float,
    growth_interval: int,
) -> None:
    _require_scalars(scale=scale, found_inf=found_inf)
    if growth_tracker.numel() != 1 or growth_tracker.dtype != torch.int32:
        raise RuntimeError("growth_tracker must be a 1-element int32 tensor")
    factors = (float(growth_factor), float(backoff_factor))
    launch("UpdateScale", scale, 1, scale, growth_tracker, dense(found_inf, scale.dtype), *factors, growth_interval)


def _require_scalars(**scalars: Tensor) -> None:
    for name, scalar in scalars.items():
        if scalar.numel() != 1 or scalar.dtype not in (torch.float32, torch.float64):
            raise RuntimeError(f"{name} must be a 1-element float32 or float64 tensor")
