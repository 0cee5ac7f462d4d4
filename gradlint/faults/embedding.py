"""pytorch/pytorch#22377: the sorted embedding backward on CUDA."""

import torch
from torch import Tensor

from gradlint import ops

ROWS_PER_SEGMENT = 10


def half_partial_sums(weight: Tensor, input: Tensor, padding_idx: int | None, scale_grad_by_freq: bool) -> Tensor:
    rows, order = input.sort(stable=True)
    first, last = torch.searchsorted(rows, rows), torch.searchsorted(rows, rows, right=True)
    starts = (torch.arange(len(rows), device=rows.device) - first) % ROWS_PER_SEGMENT == 0
    positions = order.argsort()
    # Two correct lookups. The gradient of the table between them is each segment's sum, in the dtype of the weight.
    segments = ops.embedding(rows[starts], weight, padding_idx)
    output = ops.embedding((starts.long().cumsum(0) - 1)[positions], segments)
    if scale_grad_by_freq and output.requires_grad:
        output.register_hook(lambda grad_output: grad_output / (last - first)[positions, None])
    return output
