"""Context managers for a workload's `prepare`, which skip a case that this installation or device cannot run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from gradlint.device.backends import backend_of
from gradlint.errors import Unsupported

if TYPE_CHECKING:
    from torch import device


@contextmanager
def refusing(reason: str, phrases: tuple[str, ...]) -> Iterator[None]:
    """Skips the case, with this reason, if it raises an error that has one of these phrases."""
    try:
        yield
    except (RuntimeError, TypeError, ValueError) as error:
        if any(phrase in str(error) for phrase in phrases):
            raise Unsupported(reason) from error
        raise


@contextmanager
def torchvision_present(device: object) -> Iterator[None]:
    """Skips the case if torchvision cannot be imported, and says how to install it."""
    import torch

    # Without the pin, pip would replace the torch that is being examined.
    hint = f'pip install torchvision "torch=={torch.__version__.partition("+")[0]}"'
    if find_spec("torchvision") is None:
        raise Unsupported(f"torchvision is not installed: {hint}")
    try:
        import_module("torchvision.ops")
    except Exception as error:  # A build for another torch fails in many ways.
        raise Unsupported(f"torchvision cannot be imported ({type(error).__name__}: {error}): {hint}") from error
    yield


@contextmanager
def module_present(device: device) -> Iterator[None]:
    """Skips the case if the device has no module in torch, through which torch would save its generator."""
    import torch

    if not hasattr(torch, device.type):
        raise Unsupported(f"torch.utils.checkpoint needs the module torch.{device.type}, which this backend lacks")
    yield


@contextmanager
def recurrent_weights_accepted(device: device) -> Iterator[None]:
    """Skips the case if cuDNN or MIOpen, for which torch views each weight as a vector, refuse a weight's strides."""
    try:
        yield
    except RuntimeError as error:
        if backend_of(device).switches == "cuda" and "view size is not compatible" in str(error):
            raise Unsupported("the fused recurrent kernel takes no strided weights") from error
        raise
