"""For each name that `patch()` takes, the ops that it replaces and their kernels, in those ops' own signatures."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradlint.native import batch_norm, embedding, grad_scaler, layer_norm, roi_align


def _embedding_backward(grad: Tensor, *arguments: Any) -> Tensor:
    if not grad.is_complex():
        return embedding.embedding_backward(grad, *arguments)
    parts = embedding.embedding_backward(torch.view_as_real(grad).flatten(-2), *arguments)
    return torch.view_as_complex(parts.unflatten(-1, (grad.shape[-1], 2)))


def _embedding_bag(weight: Tensor, indices: Tensor, offsets: Tensor, *options: Any) -> tuple[Tensor, ...]:
    pooled, *bookkeeping = embedding.embedding_bag(weight, indices, offsets, *options)
    dtype = torch.promote_types(indices.dtype, offsets.dtype)
    return pooled, *(tensor.to(dtype) for tensor in bookkeeping)


def _factor_backward(
    grad: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, bag_of: Tensor, mode: int, padding: int = -1
) -> Tensor:
    if bag_of.numel() == 0:  # torch's own forward, before the patch began, may have left it out
        bag_of = torch.searchsorted(offsets, torch.arange(indices.numel(), device=offsets.device), right=True) - 1
    return embedding.embedding_bag_factor_backward(grad, weight, indices, bag_of, padding).to(grad.dtype)


def _update_scale(scale: Tensor, *arguments: Any) -> Tensor:
    grad_scaler.update_scale(scale, *arguments)
    return scale


OVERRIDES: dict[str, dict[str, Callable[..., Any]]] = {
    "roi_align": {
        "torchvision::roi_align": roi_align.roi_align,
        "torchvision::_roi_align_backward": roi_align.roi_align_backward,
    },
    # The forward only copies rows.
    "embedding": {"aten::embedding_dense_backward": _embedding_backward},
    "embedding_bag": {
        "aten::_embedding_bag": _embedding_bag,
        "aten::_embedding_bag_forward_only": _embedding_bag,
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
