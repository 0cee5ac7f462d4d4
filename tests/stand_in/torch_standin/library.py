"""Builds and loads the C++ half of the device. A build is kept until its source or torch changes."""

import ctypes
import hashlib
import os
import subprocess
from pathlib import Path

import torch
from filelock import FileLock

SOURCES = Path(__file__).parent / "csrc"
TORCH = Path(torch.__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gradlint-stand-in"
SETTINGS = ("device_count", "has_float64", "has_kernel_image", "corrupts_peer_copies", "falls_back_to_cpu", "capturing")
COUNTERS = ("kernels", "syncs", "syncs_in_capture", "bytes_to_host", "bytes_to_device")


class State(ctypes.Structure):
    """Mirrors the struct of the same name in csrc/runtime.h."""

    _fields_ = tuple((name, ctypes.c_int64) for name in SETTINGS + COUNTERS)


def built():
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir()))
    target = CACHE / f"{torch.__version__}-{hashlib.sha256(sources).hexdigest()[:16]}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            partial = target.with_suffix(".partial")
            compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-O1", "-shared", "-fPIC", f"-I{TORCH}/include"]
            libraries = [f"-L{TORCH}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([*compiler, SOURCES / "library.cpp", *libraries, "-o", partial], check=True)
            partial.rename(target)
    return target


native = ctypes.CDLL(built())
native.standin_state.restype = ctypes.POINTER(State)
state = native.standin_state().contents


def register(op, key, kernel):
    """Gives an op, such as "aten::add.out", one of the kernels that csrc/library.cpp names."""
    name, _, overload = op.partition(".")
    native.standin_register(name.encode(), overload.encode(), key.encode(), kernel.encode())


def register_fallback(key, kernel):
    native.standin_register_fallback(key.encode(), kernel.encode())
