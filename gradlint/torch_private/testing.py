"""Imports the helpers of torch's own test suite, such as OpInfo."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

import torch


def import_from_torch_tests(module: str) -> Any:
    """Imports a module of torch.testing._internal, and leaves torch's settings and generator as they were."""
    from unittest.mock import patch

    # The import freezes the backend flags, which leaving this block undoes. Older releases also parse sys.argv.
    unfreezing = getattr(torch.backends, "__allow_nonbracketed_mutation")
    with unfreezing(), torch.random.fork_rng([]), patch.object(sys, "argv", sys.argv[:1]):
        return import_module(f"torch.testing._internal.{module}")
