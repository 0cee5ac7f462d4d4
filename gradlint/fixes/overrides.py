"""Lists the ops that each name of `patch()` replaces, and adapts the fixed kernels to those ops' signatures."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradlint.native import batch_norm, embedding, grad_scaler, layer_norm, roi_align
from gradlint.native.formats import FORMATS, accumulator
from gradlint.torch_private import is_forward_mode, torchs_autograd_kernel


def _embedding_backward(grad: Tensor, *arguments: Any) -> Tensor:
    if not grad.is_complex():
        return embedding.embedding_backward(grad, *arguments)
    parts = embedding.embedding_backward(torch.view_as_real(grad).flatten(-2), *arguments)
    return torch.view_as_complex(parts.view(len(parts), grad.shape[-1], 2))


def _embedding_bag(
    forward_only: bool,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = embedding.SUM,
    sparse: bool = False,
    factors: Tensor | None = None,
    include_last_offset: bool = False,
    padding: int = -1,
) -> tuple[Tensor | None, ...]:
    # Torch's CPU kernel has a fast path, whose results differ in shape and in where the last bag ends.
    fast_path = (
        weight.is_cpu
        and mode != embedding.MAX
        and padding < 0
        and weight.dtype != torch.float64
        and weight.stride(-1) == 1
        and (factors is None or factors.stride(0) == 1)
    )
    # Off that path, torch's last bag runs to the last index, however short an included last offset is.
    bounds, ends = offsets, include_last_offset
    if ends and not fast_path and offsets.numel() and (not offsets.is_cpu or offsets[-1] < indices.numel()):
        bounds, ends = offsets[:-1], False
    # Compiled code asserts that the results have the shapes that torch's kernel for the device gives them, used or not.
    with_bag_of = not (fast_path and mode == embedding.SUM and weight.dtype != torch.bfloat16)
    pooled, bag_of, sizes, winners = embedding.embedding_bag(
        weight, indices, bounds, mode, factors, ends, padding, with_bag_of
    )
    assert sizes is not None
    if bag_of is None:
        bag_of = sizes.new_empty(0)
    if winners is None:
        winners = sizes.new_zeros(sizes.numel() if weight.is_cpu else 0)
    if include_last_offset and (forward_only or not weight.is_cpu):
        sizes = torch.nn.functional.pad(sizes, (0, 1))
    if indices.dtype == offsets.dtype == torch.int32:
        return pooled, bag_of.int(), sizes.int(), winners.int()
    return pooled, bag_of, sizes, winners.long()


def _factor_backward(
    grad: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, bag_of: Tensor, mode: int, padding: int = -1
) -> Tensor:
    if bag_of.numel() == 0:  # the forward leaves it out on its fast path
        bag_of = torch.searchsorted(offsets, torch.arange(indices.numel(), device=offsets.device), right=True) - 1
    return embedding.embedding_bag_factor_backward(grad, weight, indices, bag_of, padding).to(grad.dtype)


def _layer_norm_autograd(
    input: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    """Torch's formula gives a tangent the dtype of the saved statistics, which the fixed kernel keeps in float32.

    So in forward mode the op runs in float32, and one cast rounds both its result and the tangent.
    """
    op = torch.ops.aten.native_layer_norm.default
    if not is_forward_mode() or input.dtype not in FORMATS:
        return torchs_autograd_kernel(op, input, shape, weight, bias, eps)
    wide = accumulator(input.dtype)
    weight, bias = (t.to(wide) if t is not None and t.dtype == input.dtype else t for t in (weight, bias))
    normalized, mean, rstd = torchs_autograd_kernel(op, input.to(wide), shape, weight, bias, eps)
    return normalized.to(input.dtype), mean, rstd


def _update_scale(scale: Tensor, *arguments: Any) -> Tensor:
    grad_scaler.update_scale(scale, *arguments)
    return scale


OVERRIDES: dict[str, dict[str, Any]] = {
    "roi_align": {
        "torchvision::roi_align": roi_align.roi_align,
        "torchvision::_roi_align_backward": roi_align.roi_align_backward,
    },
    # The forward only copies rows, so it stays torch's.
    "embedding": {"aten::embedding_dense_backward": _embedding_backward},
    "embedding_bag": {
        "aten::_embedding_bag": partial(_embedding_bag, False),
        "aten::_embedding_bag_forward_only": partial(_embedding_bag, True),
        "aten::_embedding_bag_dense_backward": embedding.embedding_bag_backward,
        "aten::_embedding_bag_per_sample_weights_backward": _factor_backward,
    },
    # The forward is replaced too, because torch's CPU kernel rounds the statistics that it saves to the input's dtype.
    "layer_norm": {
        "aten::native_layer_norm": layer_norm.layer_norm,
        "aten::native_layer_norm_backward": layer_norm.layer_norm_backward,
    },
    "sync_batch_norm": {
        "aten::batch_norm_stats": batch_norm.batch_norm_stats,
        "aten::batch_norm_gather_stats_with_counts": batch_norm.batch_norm_gather_stats_with_counts,
        "aten::batch_norm_elemt": batch_norm.batch_norm_elemt,
        "aten::batch_norm_backward_reduce": batch_norm.batch_norm_backward_reduce,
        "aten::batch_norm_backward_elemt": batch_norm.batch_norm_backward_elemt,
    },
    "grad_scaler": {
        "aten::_amp_foreach_non_finite_check_and_unscale_": grad_scaler.non_finite_check_and_unscale_,
        "aten::_amp_update_scale_": _update_scale,
    },
}

# These ops also get a kernel in front of torch's autograd formula.
AUTOGRAD_OVERRIDES = {"aten::native_layer_norm": _layer_norm_autograd}
