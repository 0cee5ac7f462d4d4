"""Notices when a backend runs an op on the CPU for want of a kernel, so that the CPU cannot pass for the device."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradlint.device import xla
from gradlint.device.backends import backend_of

# MPS and NPU name the op. XPU does so only with PYTORCH_DEBUG_XPU_FALLBACK=1.
_WARNING = r".*(?:operator '([\w:.]+).* fall(?:ing)? back to run on the CPU|fallback from XPU to CPU)"


@contextmanager
def _by_warnings() -> Iterator[list[str]]:
    found: list[str] = []
    show_others, warned_always = warnings.showwarning, torch.is_warn_always_enabled()

    def show(message: Warning | str, *details: Any, **more: Any) -> None:
        if match := re.match(_WARNING, str(message)):
            found.append(match[1] or "an op")
        else:
            show_others(message, *details, **more)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _WARNING)
        warnings.showwarning = show
        # Otherwise torch warns only of the first fallback in the process.
        torch.set_warn_always(True)
        try:
            yield found
        finally:
            torch.set_warn_always(warned_always)


@contextmanager
def cpu_fallbacks(device: torch.device) -> Iterator[list[str]]:
    """Yields a list, which after the block names the ops that ran on the CPU in place of `device`."""
    sign = backend_of(device).fallback_sign
    if sign is None:
        yield []
        return
    with _by_warnings() if sign == "warning" else xla.counted_fallbacks() as found:
        yield found
