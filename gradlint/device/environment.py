"""The device under examination, and the software and settings around it."""

from __future__ import annotations

import os
import platform
import re
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Literal, get_args

import torch

from gradlint.errors import InputError, unknown
from gradlint.results import Environment, Flags
from gradlint.torch_private import fp32_precision

# ROCm builds call their devices "cuda" too.
ACCELERATORS = ("cuda", "xpu", "mps")
Tf32Kind = Literal["matmul", "conv", "rnn"]
TF32_KINDS: tuple[Tf32Kind, ...] = get_args(Tf32Kind)
_REDUCTION_FLAGS = (
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)


def device_count(kind: str) -> int:
    if kind == "cpu":
        return 1
    if kind == "mps":
        return int(torch.backends.mps.is_available())
    module = torch.get_device_module(kind)
    return module.device_count() if module.is_available() else 0


def resolve_device(name: str | None) -> torch.device:
    """The device called `name`. By default, the local accelerator, or else the CPU."""
    if name is None:
        name = next((kind for kind in ACCELERATORS if device_count(kind)), "cpu")
    kind, colon, index = name.strip().lower().partition(":")
    kind = {"rocm": "cuda", "hip": "cuda"}.get(kind, kind)
    if kind not in (*ACCELERATORS, "cpu"):
        raise InputError(unknown("device", kind, (*ACCELERATORS, "cpu")))
    if colon and not index.isdecimal():
        raise InputError(f"device {name!r}: expected a number after the colon, as in {kind}:0")
    count = device_count(kind)
    if int(index or 0) >= count:
        raise InputError(
            f"device {name!r} is not available: torch {torch.__version__} sees {count or 'no'} {kind} devices"
        )
    return torch.device(kind) if kind == "cpu" else torch.device(kind, int(index or 0))


def apply_flags(flags: Flags) -> None:
    if flags.tf32 is not None:
        # These setters keep torch's two TF32 interfaces in step; `fp32_precision` does not.
        torch.backends.cuda.matmul.allow_tf32 = flags.tf32
        torch.backends.cudnn.allow_tf32 = flags.tf32
    if flags.deterministic is not None:
        if flags.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(flags.deterministic)
    if flags.cudnn_benchmark is not None:
        torch.backends.cudnn.benchmark = flags.cudnn_benchmark


def tf32_requested(kind: Tf32Kind) -> bool:
    """Whether the settings allow TF32 for this kind of op on a GPU that has it."""
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False
    if kind == "matmul" and os.environ.get("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE") == "1":
        return True
    # From torch 2.9, reading `allow_tf32` raises once `fp32_precision` has been set.
    if hasattr(torch.backends, "fp32_precision"):
        return fp32_precision(kind) == "tf32"
    return torch.backends.cuda.matmul.allow_tf32 if kind == "matmul" else torch.backends.cudnn.allow_tf32


def _has_tf32(device: torch.device) -> bool:
    capability = torch.cuda.get_device_capability(device)
    # On ROCm this is the gfx number, and only gfx94x and gfx95x take TF32.
    return capability in ((9, 4), (9, 5)) if torch.version.hip else capability >= (8, 0)


def tf32_enabled(device: torch.device, kind: Tf32Kind) -> bool:
    """Whether float32 ops of this kind may round their operands to TF32 on `device`."""
    if device.type == "xpu":
        return kind != "matmul" and bool(getattr(torch.backends.mkldnn, "allow_tf32", False))
    return device.type == "cuda" and _has_tf32(device) and tf32_requested(kind)


@cache
def supported_dtype(device: torch.device, name: str) -> bool:
    """Whether `device` can hold and add values of this dtype. A wrong sum is for the probes to find."""
    try:
        ones = torch.ones(2, dtype=getattr(torch, name)).to(device)
        (ones + ones).cpu()
    except torch.cuda.OutOfMemoryError:
        raise
    except (TypeError, RuntimeError):
        return False
    return True


def _search(path: str, pattern: str) -> str | None:
    with suppress(OSError):
        found = re.search(pattern, Path(path).read_text(), re.MULTILINE)
        return found[1] if found else None
    return None


@cache
def _installed(distribution: str) -> str | None:
    with suppress(PackageNotFoundError):
        return version(distribution)
    return None


@cache
def _device_name(device: torch.device) -> str:
    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device.type).get_device_name(device)
    return _search("/proc/cpuinfo", r"^model name\s*: (.+)$") or platform.machine()


@cache
def _libraries(kind: str) -> dict[str, str]:
    found: dict[str, object] = {}
    if kind == "cuda" and torch.version.hip:
        found = {"rocm": torch.version.hip, "driver": _search("/sys/module/amdgpu/version", r"(\S+)")}
        found["miopen"] = torch.backends.cudnn.version()
    elif kind == "cuda":
        found = {"cuda": torch.version.cuda, "driver": _search("/proc/driver/nvidia/version", r" (\d+\.\d[\d.]*) ")}
        found["cudnn"] = torch.backends.cudnn.version()
    elif kind == "xpu":
        found = {"driver": torch.xpu.get_device_properties(0).driver_version}
    elif kind == "mps":
        found = {"macos": platform.mac_ver()[0]}
    else:
        found = {"isa": torch.backends.cpu.get_cpu_capability()}
    return {name: str(value) for name, value in found.items() if value}


def _flags(device: torch.device) -> dict[str, Any]:
    flags: dict[str, Any] = {"deterministic": torch.are_deterministic_algorithms_enabled()}
    if device.type in ("cuda", "xpu"):
        flags |= {f"tf32_{kind}": tf32_enabled(device, kind) for kind in TF32_KINDS}
    if device.type == "cuda":
        matmul = torch.backends.cuda.matmul
        flags["cudnn_benchmark"] = torch.backends.cudnn.benchmark
        flags |= {name: getattr(matmul, name) for name in _REDUCTION_FLAGS if hasattr(matmul, name)}
    return flags


def describe(device: torch.device) -> Environment:
    return Environment(
        torch=str(torch.__version__),
        device=str(device),
        device_name=_device_name(device),
        torchvision=_installed("torchvision"),
        gradlint=_installed("torch-gradlint"),
        python=platform.python_version(),
        platform=f"{platform.system()} {platform.machine()}",
        threads=torch.get_num_threads(),
        libraries=_libraries(device.type),
        flags=_flags(device),
    )


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """Returns the dtype of the autocast region that is active for this type of device, if any."""
    active = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if active else None
