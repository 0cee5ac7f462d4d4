"""torchvision's ops, which run its CPU kernels. They may be registered before torchvision is imported."""

from functools import partial

import torch

from torch_standin.imitations.registry import HALVES
from torch_standin.library import register
from torch_standin.profiles import chosen

DIFFERENTIABLE = ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d")
library = torch.library.Library("torchvision", "IMPL")


def in_float32(name, input, *others):
    """Under autocast on CUDA, torchvision computes in float32 and casts back (its _autograd_registrations.py)."""
    arguments = [value.float() if getattr(value, "dtype", None) in HALVES else value for value in (input, *others)]
    with torch.autocast(input.device.type, enabled=False):
        results = getattr(torch.ops.torchvision, name)(*arguments)
    return results.to(input.dtype) if torch.is_tensor(results) else tuple(each.to(input.dtype) for each in results)


register("torchvision::nms", "PrivateUse1", "host")
for name in DIFFERENTIABLE:
    register(f"torchvision::{name}", "PrivateUse1", "host")
    # torchvision/csrc/ops/mps/deform_conv2d_kernel.mm has only the forward.
    if (chosen.backend, name) != ("mps", "deform_conv2d"):
        register(f"torchvision::_{name}_backward", "PrivateUse1", "host")
    if chosen.backend != "mps":
        library.impl(name, partial(in_float32, name), "AutocastPrivateUse1")
