"""What the probes of torchvision's kernels share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec

from gradlint.errors import Unsupported


@contextmanager
def torchvision_present(device: object) -> Iterator[None]:
    """A workload's `prepare`: skips the case, with the way to install torchvision, where it cannot be imported."""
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
