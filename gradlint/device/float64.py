"""Decides whether a device may compute its own float64 references."""

from __future__ import annotations

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from gradlint.device.backends import backend_of
from gradlint.torch_private import without_cudnn

# Float64 runs in another order differ by far less than this, and any that is float32 in disguise by far more.
_TOLERANCE = 1e-11


@torch.inference_mode(False)
def _sample(device: torch.device) -> Tensor:
    """Returns the result and the gradients of a small network of the commonest kinds of op, as one vector."""
    generator = torch.Generator().manual_seed(0)
    shapes = ((2, 3, 9, 11), (5, 3, 3, 3), (9, 13))
    drawn = [torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu") for shape in shapes]
    image, filters, weight = (tensor.to(device).requires_grad_() for tensor in drawn)
    # The first call may come from inside a checkpoint, whose hooks must not see what is saved here.
    with torch.enable_grad(), without_cudnn(), saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        hidden = F.layer_norm(F.gelu(F.conv2d(image, filters)) @ weight, (13,)).flatten(0, 2)
        rows = hidden[torch.arange(101, device=device) % 7]
        loss = (rows.softmax(-1) * rows.tanh()).sum() + hidden.logsumexp(0).square().mean()
        gradients = torch.autograd.grad(loss, (image, filters, weight))
    return torch.cat([tensor.detach().flatten() for tensor in (loss, *gradients)]).cpu()


@cache
def has_sound_float64(device: torch.device) -> bool:
    """Returns whether an accelerator has float64, and agrees in it with the host on a small sample."""
    if backend_of(device).is_lazy:  # a rounded run tells tensors apart by their memory
        return False
    try:
        got = _sample(device)
    except torch.cuda.OutOfMemoryError:  # which says nothing of its float64, and so is not kept
        raise
    except (TypeError, RuntimeError):
        return False
    expected = _sample(torch.device("cpu"))
    return got.dtype == torch.float64 and bool((got - expected).norm() <= _TOLERANCE * expected.norm())
