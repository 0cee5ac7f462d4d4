"""For each name that `patch()` takes, the ops that it replaces and their kernels, in those ops' own signatures."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradlint.native import batch_norm, embedding, grad_scaler, layer_norm, roi_align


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
) -> tuple[Tensor, ...]:
    pooled, bag_of, sizes, winners = embedding.embedding_bag(
        weight, indices, offsets, by_frequency, mode, sparse, factors, include_last_offset, padding
    )
    # Compiled code asserts that these have the shapes that torch's kernel for the device gives them, used or not.
    if mode != embedding.MAX:
        winners = sizes.new_zeros(len(sizes) if weight.is_cpu else 0)
    if include_last_offset and (forward_only or not weight.is_cpu):
        sizes = torch.nn.functional.pad(sizes, (0, 1))
    unit_strides = weight.stride(1) == 1 and (factors is None or factors.stride(0) == 1)
    fast_path = (
        unit_strides and mode == embedding.SUM and padding < 0 and weight.dtype in (torch.float32, torch.float16)
    )
    if fast_path and weight.is_cpu:
        bag_of = bag_of[:0]
    dtype = torch.promote_types(indices.dtype, offsets.dtype)
    return pooled, bag_of.to(dtype), sizes.to(dtype), winners.to(dtype)


def _factor_backward(
    grad: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, bag_of: Tensor, mode: int, padding: int = -1
) -> Tensor:
    if bag_of.numel() == 0:  # the forward leaves it out on its fast path
        bag_of = torch.searchsorted(offsets, torch.arange(indices.numel(), device=offsets.device), right=True) - 1
    return embedding.embedding_bag_factor_backward(grad, weight, indices, bag_of, padding).to(grad.dtype)


def _update_scale(scale: Tensor, *arguments: Any) -> Tensor:
    grad_scaler.update_scale(scale, *arguments)
    return scale


OVERRIDES: dict[str, dict[str, Any]] = {
    "roi_align": {
        "torchvision::roi_align": roi_align.roi_align,
        "torchvision::_roi_align_backward": roi_align.roi_align_backward,
    },
    # The forward only copies rows.
    "embedding": {"aten::embedding_dense_backward": embedding.embedding_backward},
    "embedding_bag": {
        "aten::_embedding_bag": partial(_embedding_bag, False),
        "aten::_embedding_bag_forward_only": partial(_embedding_bag, True),
        "aten::_embedding_bag_dense_backward": embedding.embedding_bag_backward,
        "aten::_embedding_bag_per_sample_weights_backward": _factor_backward,
    },
    # The forward too, because torch's CPU kernel rounds the statistics that it saves to the input's dtype.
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
