"""Each function here is a workload's `prepare`, which skips a case that this installation or device cannot run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec

from gradlint.errors import Unsupported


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
def path_present(device: object, refusal: str, lacking: str) -> Iterator[None]:
    """Skips the case if torch raises a plain error with the words of `refusal`, as some ops do for a missing path."""
    try:
        yield
    except RuntimeError as error:
        if refusal in str(error):
            raise Unsupported(f"{lacking} on {device}") from error
        raise
