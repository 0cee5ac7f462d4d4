"""Compiles the kernel source for a CUDA architecture, with a cache on disk. It needs no GPU and no toolkit."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from gradlint.native.formats import FORMATS

SOURCES = Path(__file__).parent / "csrc"


class CudaError(RuntimeError):
    """A call to NVRTC or to the CUDA driver failed."""


def call(function: Any, *arguments: Any) -> Any:
    """Calls a function of cuda.bindings, checks its return code, and returns what else it returned."""
    status, *values = function(*arguments)
    if status != 0:
        raise CudaError(f"{function.__name__} returned {status.name}")
    return values[0] if len(values) == 1 else values


def cubin(dtype: torch.dtype, architecture: str) -> bytes:
    """Returns every phase for one dtype, built for an architecture such as "sm_90"."""
    from cuda.bindings import nvrtc

    storage, accumulator = FORMATS[dtype]
    options = [f"-arch={architecture}", "-std=c++17", "-default-device"]
    options += [f"-DSTORAGE={storage}", f"-DACCUMULATOR={accumulator}"]
    sources = {path.name: path.read_bytes() for path in sorted([*SOURCES.glob("*.h"), SOURCES / "gpu.cu"])}
    key = hashlib.sha256(repr((call(nvrtc.nvrtcVersion), options, sources)).encode()).hexdigest()
    path = Path(torch.hub.get_dir(), "gradlint", f"{key}.cubin")

    # The driver trusts an image's own sizes, so a file that is cut short or half written must never reach it.
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    image = _compile(sources, options)
    with suppress(OSError):  # a read-only home only costs the time to compile again
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(image).digest() + image)
    return image


def _compile(sources: dict[str, bytes], options: list[str]) -> bytes:
    from cuda.bindings import nvrtc

    headers = {name.encode(): text for name, text in sources.items() if name.endswith(".h")}
    program = call(
        nvrtc.nvrtcCreateProgram, sources["gpu.cu"], b"gpu.cu", len(headers), [*headers.values()], [*headers]
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status != 0:
            log = bytearray(call(nvrtc.nvrtcGetProgramLogSize, program))
            call(nvrtc.nvrtcGetProgramLog, program, log)
            text = log.decode(errors="replace").strip("\0\n")
            raise CudaError(f"{status.name}: {text}")
        image = bytearray(call(nvrtc.nvrtcGetCUBINSize, program))
        call(nvrtc.nvrtcGetCUBIN, program, image)
        return bytes(image)
    finally:
        call(nvrtc.nvrtcDestroyProgram, program)
