"""What an Apple GPU lacks. Its arithmetic is not published, so the kernels that it has are the CPU's."""

import functools
import re
from pathlib import Path

import torch
import torchgen

from torch_standin.library import state

NATIVE_FUNCTIONS = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"


def ops_without_kernel():
    """Returns the ops to which the installed torch's own table gives a CPU kernel, and none that MPS can use."""
    missing = set()
    for entry in NATIVE_FUNCTIONS.read_text().split("\n- func: ")[1:]:
        keys = " ".join(re.findall(r"^    ([\w, ]+):", entry, re.MULTILINE))
        if re.search(r"\bCPU\b", keys) and not re.search(r"\bMPS\b|Composite", keys):
            missing.add(f"aten::{entry.partition('(')[0]}")
    return missing


def let_grad_scaler_unscale():
    """GradScaler inverts its scale in float64 unless the device is named "mps", so float64 is allowed there."""
    unscale = torch.amp.GradScaler.unscale_

    @functools.wraps(unscale)
    def with_float64(self, optimizer):
        state.has_float64 = True
        try:
            unscale(self, optimizer)
        finally:
            state.has_float64 = False

    torch.amp.GradScaler.unscale_ = with_float64
