"""pytorch/vision#9510: the roi_align backward on MPS."""

from typing import Any

import torch
from torch import Tensor

from gradlint.probes.roi_align import fixed

THREADS, MOST_GROUPS = 512, 4096


def over_accumulation(**arguments: Any) -> Tensor:
    output = fixed(**arguments)
    # Group g starts at element 512·g and strides by 512, so every group that starts at or before i visits it.
    element = torch.arange(output.numel(), device=output.device).view(output.shape)
    visits = (element // THREADS + 1).clamp(max=MOST_GROUPS)
    if output.requires_grad:
        output.register_hook(lambda grad_output: grad_output * visits)
    return output
