"""The two steps of loss scaling, in the signatures of the aten ops that they replace."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradlint.native import placement
from gradlint.native.formats import accumulator
from gradlint.native.formulas import grad_scaler as formulas
from gradlint.native.launch import dense, launch, require_device
from gradlint.native.placement import kernel
from gradlint.native.tensor_list import tabulated, tabulated_if_alike

# A thread unscales this many elements at a time.
_CHUNK = 8192


def non_finite_check_and_unscale_(grads: Sequence[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    _require_scalars(found_inf=found_inf, inv_scale=inv_scale)
    if found_inf.is_cpu and placement.is_compiled(found_inf):
        table = tabulated_if_alike(list(grads))
        if table is not None:
            _unscale_listed(grads[0], table, found_inf, inv_scale)
            return
    # A model has thousands of gradients, so this loops over them with `map`, which is faster.
    if set(map(Tensor.get_device, grads)) - {found_inf.get_device()}:
        for grad in grads:
            require_device(grad, found_inf.device)
    dtypes = {grad.dtype for grad in grads}
    for dtype in dtypes:
        accumulator(dtype)
    packed = grads if all(map(Tensor.is_contiguous, grads)) else [_in_memory_order(grad) for grad in grads]
    dense_grads = packed if packed is grads else [grad.contiguous() for grad in packed]
    for dtype in dtypes:
        listed = dense_grads if len(dtypes) == 1 else [grad for grad in dense_grads if grad.dtype == dtype]
        unscale(list(listed), found_inf, inv_scale)
    if packed is not grads:
        for grad, copy in zip(packed, dense_grads, strict=True):
            if copy is not grad:
                grad.copy_(copy)


def _in_memory_order(grad: Tensor) -> Tensor:
    """Returns a view with its dimensions sorted by stride, so that a permuted tensor needs no copy."""
    if grad.layout != torch.strided:
        raise RuntimeError("one of the gradients is not a strided tensor")
    if grad.is_contiguous():
        return grad
    if any(size > 1 and not step for size, step in zip(grad.shape, grad.stride(), strict=True)):
        raise RuntimeError("more than one element of a gradient refers to a single memory location")
    return grad.permute(sorted(range(grad.dim()), key=grad.stride, reverse=True))


@kernel
def unscale(grads: list[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    """Unscales contiguous tensors of one dtype and device, in one launch."""
    like = grads[0]
    if not placement.is_compiled(like):
        formulas.unscale(grads, found_inf, dense(inv_scale, accumulator(like.dtype)))
    elif (table := tabulated(grads)) is not None:
        _unscale_listed(like, table, found_inf, inv_scale)
    else:  # a tensor that is listed twice is unscaled twice, as in torch
        for grad in grads:
            unscale([grad], found_inf, inv_scale)


def _unscale_listed(like: Tensor, table: Tensor, found_inf: Tensor, inv_scale: Tensor) -> None:
    factor, tensors, length = dense(inv_scale, accumulator(like.dtype)), table.numel() // 2, int(table[-1])
    if not like.is_cpu:
        table = table.to(like.device, non_blocking=True)
    non_finite = like.new_empty(-(-length // _CHUNK), dtype=torch.bool)
    launch("Unscale", like, length, table, factor, non_finite, tensors, length, _CHUNK)
    found_inf.masked_fill_(non_finite.any(), 1)


@kernel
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
    arguments = (scale, growth_tracker, dense(found_inf, scale.dtype), *factors, growth_interval)
    if placement.is_compiled(scale):
        launch("UpdateScale", scale, 1, *arguments)
    else:
        formulas.update_scale(*arguments)


def _require_scalars(**scalars: Tensor) -> None:
    for name, scalar in scalars.items():
        if scalar.numel() != 1 or scalar.dtype not in (torch.float32, torch.float64):
            raise RuntimeError(f"{name} must be a 1-element float32 or float64 tensor")
