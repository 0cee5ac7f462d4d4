"""Reads and sets the flags of device backends."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def fp32_precision(kind: str) -> str:
    """Returns the CUDA setting for "matmul", "conv" or "rnn", which exists from torch 2.9.

    Before 2.11, the first nn.LSTM on a GPU imports a module that hides `torch.backends.cudnn.rnn.fp32_precision`.
    """
    return str(torch._C._get_fp32_precision_getter("cuda", kind))


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Turns cuDNN and MIOpen off. The public `torch.backends.cudnn.flags` would reset their TF32 flag too."""
    before = torch.backends.cudnn.enabled
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(before)


def private_use_name() -> str:
    """Returns the type of device that an out-of-tree backend has named PrivateUse1, or else "privateuseone"."""
    return str(torch._C._get_privateuse1_backend_name())
