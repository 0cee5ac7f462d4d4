"""Runs a phase in the host library."""

import ctypes
import hashlib
import os
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

from gradlint.native.formats import FORMATS
from gradlint.native.nvrtc import SOURCES

# With fewer elements than this, waking other threads costs more than it saves.
_PARALLEL_WORK = 1 << 16
_IMPORTING_PROCESS = os.getpid()
_REINSTALL = "install gradlint again (`pip install .` in its checkout), which compiles them"


@cache
def library() -> ctypes.CDLL:
    spec = find_spec("gradlint_native")
    folders = (spec.submodule_search_locations or []) if spec else []
    paths = [path for folder in folders for path in Path(folder).glob("kernels.*")]
    if not paths:
        raise ImportError(f"the fixed kernels are not built; {_REINSTALL}")
    # The source in a checkout may be newer than its build, and a kernel given other arguments would corrupt memory.
    headers = {hashlib.sha256(path.read_bytes()).hexdigest() for path in SOURCES.glob("*.h")}
    if headers != getattr(import_module("gradlint_native"), "HEADERS", None):
        raise ImportError(f"the fixed kernels were built from another version of their source; {_REINSTALL}")
    loaded = ctypes.CDLL(str(paths[0]))
    loaded.gradlint_find.argtypes = [ctypes.c_char_p, ctypes.c_int, ctypes.c_longlong, ctypes.c_int]
    loaded.gradlint_find.restype = ctypes.c_void_p
    loaded.gradlint_run.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int, ctypes.c_void_p]
    loaded.gradlint_prefer_huge_pages.argtypes = [ctypes.c_ulonglong, ctypes.c_longlong]
    return loaded


@cache
def instruction_set() -> int:
    """Returns 0 for baseline code, 1 for AVX2, 2 for AVX-512."""
    return library().gradlint_instruction_set()


@cache
def find(phase: str, dtype: torch.dtype, argument_bytes: int, level: int) -> int:
    found = library().gradlint_find(phase.encode(), list(FORMATS).index(dtype), argument_bytes, level)
    if not found:
        raise ImportError(f"the fixed kernels were built from another version ({phase} differs); {_REINSTALL}")
    return found


@cache
def _torch_openmp() -> "ctypes.Array[ctypes.c_void_p] | None":
    """Returns the two functions that the C++ struct OpenMp holds, from torch's own OpenMP runtime if it has one."""
    for path in (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"):
        with suppress(AttributeError):
            loaded = ctypes.CDLL(str(path))
            entries = (loaded.GOMP_parallel, loaded.omp_get_thread_num)
            return (ctypes.c_void_p * 2)(*(ctypes.cast(entry, ctypes.c_void_p) for entry in entries))
    return None


def run(phase: str, dtype: torch.dtype, arguments: bytes, work: int) -> bool:
    """Runs a phase, and returns False if it refused its input."""
    # An OpenMP team does not survive a fork, so a forked child starts threads of its own.
    threads, openmp = 1, None
    if work >= _PARALLEL_WORK:
        threads = torch.get_num_threads()
        openmp = _torch_openmp() if os.getpid() == _IMPORTING_PROCESS else None
    return (
        library().gradlint_run(find(phase, dtype, len(arguments), instruction_set()), arguments, threads, openmp) != 0
    )
