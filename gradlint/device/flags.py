"""Reads and sets the switches of torch that change a device's arithmetic."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, Literal, get_args

import torch

from gradlint.device.backends import backend_of
from gradlint.device.runtime import capability
from gradlint.results import Flags
from gradlint.torch_private import fp32_precision

Tf32Kind = Literal["matmul", "conv", "rnn"]
TF32_KINDS: tuple[Tf32Kind, ...] = get_args(Tf32Kind)
_REDUCTION_FLAGS = (
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)


def _mkldnn_tf32() -> bool | None:
    """Returns oneDNN's TF32 switch, which only a build for XPU has."""
    return getattr(torch.backends.mkldnn, "allow_tf32", None)


def _cuda_tf32(kind: Tf32Kind) -> bool:
    # From torch 2.9, reading `allow_tf32` raises once `fp32_precision` has been set.
    if hasattr(torch.backends, "fp32_precision"):
        return fp32_precision(kind) == "tf32"
    return torch.backends.cuda.matmul.allow_tf32 if kind == "matmul" else torch.backends.cudnn.allow_tf32


def _set_tf32(matmul: bool, cudnn: bool, mkldnn: bool) -> None:
    # These setters keep torch's two TF32 interfaces in step; `fp32_precision` does not.
    torch.backends.cuda.matmul.allow_tf32 = matmul
    torch.backends.cudnn.allow_tf32 = cudnn
    if _mkldnn_tf32() is not None:
        torch.backends.mkldnn.allow_tf32 = mkldnn  # type: ignore[assignment]


def apply_flags(flags: Flags) -> None:
    if flags.tf32 is not None:
        _set_tf32(flags.tf32, flags.tf32, flags.tf32)
    if flags.deterministic is not None:
        if flags.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(flags.deterministic)
    if flags.cudnn_benchmark is not None:
        torch.backends.cudnn.benchmark = flags.cudnn_benchmark


# These are the switches of matrix products, of cuDNN and of oneDNN.
Tf32Switches = tuple[bool, ...]


def tf32_switches() -> Tf32Switches:
    return _cuda_tf32("matmul"), _cuda_tf32("conv"), bool(_mkldnn_tf32())


@contextmanager
def with_tf32(switches: Tf32Switches) -> Iterator[None]:
    """Sets the switches inside the block. If they are so already, it touches nothing."""
    if (before := tf32_switches()) == switches:
        yield
        return
    _set_tf32(*switches)
    try:
        yield
    finally:
        _set_tf32(*before)


def without_tf32() -> AbstractContextManager[None]:
    """Turns TF32 off for every kind of op inside the block."""
    return with_tf32((False, False, False))


def tf32_requested(kind: Tf32Kind) -> bool:
    """Returns whether CUDA's switches allow TF32 for this kind of op, on a GPU that has it."""
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False
    if kind == "matmul" and os.environ.get("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE") == "1":
        return True
    return _cuda_tf32(kind)


def tf32_enabled(device: torch.device, kind: Tf32Kind) -> bool:
    """Returns whether float32 ops of this kind may round their operands to TF32 on `device`."""
    backend = backend_of(device)
    if backend.switches is None or not backend.has_tf32(capability(device)):
        return False
    return tf32_requested(kind) if backend.switches == "cuda" else kind != "matmul" and bool(_mkldnn_tf32())


def flags_in_force(device: torch.device) -> dict[str, Any]:
    """Returns the switches and the environment variables that decide which kernels run on `device`."""
    backend = backend_of(device)
    flags: dict[str, Any] = {"deterministic": torch.are_deterministic_algorithms_enabled()}
    if backend.switches:
        flags |= {f"tf32_{kind}": tf32_enabled(device, kind) for kind in TF32_KINDS}
    if backend.switches == "cuda":
        matmul = torch.backends.cuda.matmul
        flags["cudnn_benchmark"] = torch.backends.cudnn.benchmark
        flags |= {name: getattr(matmul, name) for name in _REDUCTION_FLAGS if hasattr(matmul, name)}
    return flags | {name: os.environ[name] for name in backend.variables if name in os.environ}


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """Returns the dtype of the autocast region that is active for this type of device, if any."""
    active = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if active else None


def has_autocast(device_type: str, dtype: torch.dtype) -> bool:
    """Returns whether autocast to this dtype works here. For a dtype that it lacks, torch warns and turns it off."""
    with suppress(RuntimeError, AssertionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.autocast(device_type, dtype):
            return autocast_dtype(device_type) == dtype
    return False
