"""Decorators that register a Python kernel, if the chosen profile has one of the given backends."""

import torch

from torch_standin.library import register
from torch_standin.profiles import chosen

CUDA_AND_ROCM = ("cuda", "rocm")
EVERY_BACKEND = ("cuda", "rocm", "mps")
HALVES = (torch.float16, torch.bfloat16)
aten = torch.ops.aten
library = torch.library.Library("aten", "IMPL")


def _registering(op, keys, backends):
    def decorate(function):
        if chosen.backend in backends:
            for key in keys:
                library.impl(op, function, key)
        return function

    return decorate


def kernel(op, backends=CUDA_AND_ROCM):
    """The function gets host aliases of the op's tensors, and nothing that it does is seen from outside."""
    if chosen.backend in backends:
        register(f"aten::{op}", "PrivateUse1", "host")
    return _registering(op, ["PrivateUse2"], backends)


def composite(op, backends=CUDA_AND_ROCM):
    """The function gets the device's tensors, and autograd differentiates the ops that it calls."""
    return _registering(op, ["AutogradPrivateUse1", "PrivateUse1"], backends)


def under_autocast(op, backends=CUDA_AND_ROCM):
    return _registering(op, ["AutocastPrivateUse1"], backends)


def widened(tensor):
    """Returns the tensor in the dtype that a GPU computes in, which is float32 for half precision. None stays None."""
    return tensor.float() if tensor is not None and tensor.dtype in HALVES else tensor
