"""Plain formulas for ops that have no float64 kernel, or whose float64 run would not fit in memory."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from gradlint.torch_private import Given

# A block of queries has about this many scores. A device needs larger ones to be kept busy.
_BLOCK_SCORES, _DEVICE_BLOCK_SCORES = 1 << 19, 1 << 23
# Past this many scores in all, a block's are computed again in the backward pass, and not kept.
_MOST_KEPT_SCORES = 1 << 24


def attention_in_blocks(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False, **options: Any
) -> Tensor:
    """Computes `scaled_dot_product_attention` for a few queries at a time."""
    length, keys = query.shape[-2], key.shape[-2]
    scores_per_query = query[..., 0, 0].numel() * keys
    step = max((_BLOCK_SCORES if query.is_cpu else _DEVICE_BLOCK_SCORES) // scores_per_query, 16)

    def block(start: int, queries: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        stop = start + queries.shape[-2]
        if is_causal:
            key, value = key[..., :stop, :], value[..., :stop, :]
            mask = torch.ones(stop - start, key.shape[-2], dtype=torch.bool, device=query.device).tril(start)
        return F.scaled_dot_product_attention(queries, key, value, mask, **options)

    parts = query.split(step, -2)
    has_rows = attn_mask is not None and attn_mask.dim() > 1 and attn_mask.shape[-2] > 1
    masks = attn_mask.split(step, -2) if attn_mask is not None and has_rows else [attn_mask] * len(parts)
    results = []
    for index, (queries, mask) in enumerate(zip(parts, masks, strict=True)):
        arguments = (index * step, queries, key, value, mask)
        if scores_per_query * length > _MOST_KEPT_SCORES:
            results.append(checkpoint(block, *arguments, use_reentrant=False, preserve_rng_state=False))
        else:
            results.append(block(*arguments))
    return torch.cat(results, -2)


def _grouped_mm(given: Given) -> Tensor:
    """`offs` ends each group along the one dimension that is not a batch. What lies past the last is not defined."""
    left, right = given["self"], given["mat2"]
    if given.get("offs") is None:
        return left @ right
    groups = [slice(*ends) for ends in pairwise([0, *given["offs"].tolist()])]
    if left.dim() == right.dim():
        return torch.stack([left[:, group] @ right[group] for group in groups])
    result = left.new_full((left.shape[-2], right.shape[-1]), torch.nan)
    for index, group in enumerate(groups):
        if left.dim() == 2:
            result[group] = left[group] @ right[index]
        else:
            result[:, group] = left[index] @ right[:, group]
    return result


# These aten ops have no float64 kernel. An entry takes the op's arguments, and returns its result.
WITHOUT_FLOAT64: dict[str, Callable[[Given], Tensor]] = {"_grouped_mm": _grouped_mm}
