"""Runs a phase on a CUDA device, on torch's current stream."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from gradlint.native import host
from gradlint.native.nvrtc import call, cubin

_THREADS = 128
# These fill every multiprocessor twice over. If there is more work, each warp loops.
_BLOCKS_PER_MULTIPROCESSOR = 32


@cache
def _driver() -> Any:
    from cuda.bindings import driver

    call(driver.cuInit, 0)
    return driver


@cache
def _primary_context(index: int) -> Any:
    return call(_driver().cuDevicePrimaryCtxRetain, call(_driver().cuDeviceGet, index))


@contextmanager
def _on(index: int) -> Iterator[Any]:
    """Enters torch's context for a device. The thread's own may be another device's, or none in a backward pass."""
    driver = _driver()
    call(driver.cuCtxPushCurrent, _primary_context(index))
    try:
        yield driver
    finally:
        call(driver.cuCtxPopCurrent)


@cache
def module(index: int, dtype: torch.dtype) -> Any:
    major, minor = torch.cuda.get_device_capability(index)
    image = cubin(dtype, f"sm_{major}{minor}")
    with _on(index) as driver:
        return call(driver.cuModuleLoadData, image)


@cache
def _entry(index: int, dtype: torch.dtype, phase: str, argument_bytes: int) -> tuple[Any, int]:
    """Returns the phase's GPU kernel, and the most blocks worth launching."""
    host.find(phase, dtype, argument_bytes, 0)  # the driver would read past arguments that are too short
    loaded = module(index, dtype)
    with _on(index) as driver:
        function = call(driver.cuModuleGetFunction, loaded, f"gradlint_{phase}".encode())
    return function, torch.cuda.get_device_properties(index).multi_processor_count * _BLOCKS_PER_MULTIPROCESSOR


def run(phase: str, dtype: torch.dtype, arguments: bytes, work: int, index: int) -> None:
    function, most_blocks = _entry(index, dtype, phase, len(arguments))
    blocks = min(work // _THREADS + 1, most_blocks)
    # The kernel's one parameter is the phase's struct, by value.
    struct = ctypes.create_string_buffer(arguments)
    parameters = ctypes.c_void_p(ctypes.addressof(struct))
    with _on(index) as driver:
        stream = driver.CUstream(torch.cuda.current_stream(index).cuda_stream)
        call(driver.cuLaunchKernel, function, blocks, 1, 1, _THREADS, 1, 1, 0, stream, ctypes.addressof(parameters), 0)
