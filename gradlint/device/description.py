"""Describes a device, and the software around it, for a report."""

from __future__ import annotations

import platform
import re
import subprocess
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from gradlint.device.backends import backend_of
from gradlint.device.flags import flags_in_force
from gradlint.device.runtime import ask
from gradlint.results import Environment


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


def _processor_name() -> str:
    """Returns the name of the host's processor. On a Mac that is also the name of its GPU, such as "Apple M4 Pro"."""
    if platform.system() == "Darwin":
        return subprocess.getoutput("/usr/sbin/sysctl -n machdep.cpu.brand_string")
    return _search("/proc/cpuinfo", r"^model name\s*: (.+)$") or platform.processor() or platform.machine()


@cache
def _device_name(device: torch.device) -> str:
    name = ask(device, "get_device_name", device)
    return str(name or (_processor_name() if backend_of(device).name in ("cpu", "mps") else device.type))


# The versions of the runtime, the driver and the kernel libraries, by backend.
_LIBRARIES: dict[str, Callable[[torch.device], dict[str, object]]] = {
    "cpu": lambda device: {"isa": torch.backends.cpu.get_cpu_capability()},
    "cuda": lambda device: {
        "cuda": torch.version.cuda,
        "driver": _search("/proc/driver/nvidia/version", r" (\d+\.\d[\d.]*) "),
        "cudnn": torch.backends.cudnn.version(),
    },
    "rocm": lambda device: {
        "rocm": torch.version.hip,
        "driver": _search("/sys/module/amdgpu/version", r"(\S+)"),
        "miopen": torch.backends.cudnn.version(),
    },
    "mps": lambda device: {"macos": platform.mac_ver()[0]},
    "xpu": lambda device: {"driver": ask(device, "get_device_properties", device).driver_version},
    "xla": lambda device: {"torch_xla": _installed("torch_xla"), "libtpu": _installed("libtpu")},
    "hpu": lambda device: {"habana": _installed("habana-torch-plugin")},
}


@cache
def _libraries(device: torch.device) -> dict[str, str]:
    # An out-of-tree device runs on its own package, whichever row it takes.
    name = backend_of(device).name if device.type in _LIBRARIES else None
    package = f"torch_{device.type}"
    found = _LIBRARIES[name](device) if name else {package: _installed(package)}
    return {library: str(value) for library, value in found.items() if value}


def describe(device: torch.device) -> Environment:
    return Environment(
        torch=str(torch.__version__),
        device=str(device),
        backend=backend_of(device).name,
        device_name=_device_name(device),
        torchvision=_installed("torchvision"),
        gradlint=_installed("torch-gradlint"),
        python=platform.python_version(),
        platform=f"{platform.system()} {platform.machine()}",
        threads=torch.get_num_threads(),
        libraries=_libraries(device),
        flags=flags_in_force(device),
    )
