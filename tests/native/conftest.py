"""`build` runs a test on every build of the kernels: each instruction set, the one for compilers without vector
types, the GPU's source under an emulated driver, and a real GPU. It also runs it on the formulas."""

import ctypes
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from gradlint.native import batch_norm, embedding, gpu, host, nvrtc, placement
from gradlint.native.formats import FORMATS, accumulator
from gradlint.native.formulas import chunks

LEVELS = ("baseline", "avx2", "avx512")
Status = IntEnum(
    "Status", "CUDA_SUCCESS CUDA_ERROR_LAUNCH_FAILED CUDA_ERROR_ASSERT CUDA_ERROR_INVALID_CONTEXT", start=0
)


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """Builds a shared library from these arguments, once."""
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if compiler is None or os.name != "posix":
        pytest.skip("needs GCC or Clang")

    @cache
    def library(*arguments):
        path = tmp_path_factory.mktemp("build") / "gradlint_native" / "kernels.so"
        path.parent.mkdir()
        (path.parent / "__init__.py").touch()
        flags = ["-std=c++17", "-Og", "-fPIC", "-shared", "-pthread", f"-I{nvrtc.SOURCES}"]
        subprocess.run([compiler, *flags, *arguments, "-o", path], check=True)
        return path

    return library


class EmulatedDriver:
    """The part of cuda.bindings.driver that the launcher uses. Like the real one, it needs a current context."""

    def __init__(self):
        self.contexts, self.launches = [], []

    def needing_context(self, *values):
        return (Status.CUDA_SUCCESS if self.contexts else Status.CUDA_ERROR_INVALID_CONTEXT, *values)

    def cuDeviceGet(self, index):
        return Status.CUDA_SUCCESS, index

    def cuDevicePrimaryCtxRetain(self, device):
        return Status.CUDA_SUCCESS, f"context {device}"

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (Status.CUDA_SUCCESS,)

    def cuCtxPopCurrent(self):
        return Status.CUDA_SUCCESS, self.contexts.pop()

    def cuModuleLoadData(self, image):
        return self.needing_context(ctypes.CDLL(image))

    def cuModuleGetFunction(self, module, name):
        return self.needing_context(getattr(module, f"emulate_{name.decode()}"))

    def CUstream(self, handle):
        return handle

    def cuLaunchKernel(self, function, blocks, _y, _z, threads, _ty, _tz, _shared, stream, parameters, _extra):
        self.launches.append((function.__name__.removeprefix("emulate_gradlint_"), *self.contexts, stream))
        failure = function(blocks, threads, ctypes.c_void_p(parameters))
        return (Status(failure),) if failure else self.needing_context()


@pytest.fixture
def emulated(compiled, monkeypatch):
    """Sends every launch but the float64 reference's through the GPU launcher, to an emulated device 1."""
    if sys.platform != "linux":
        pytest.skip("the emulator needs Linux's ucontext")

    def image(dtype, architecture):
        storage, wide = FORMATS[dtype]
        source = Path(__file__).with_name("warp_emulator.cpp")
        return str(compiled(source, f"-DSTORAGE={storage}", f"-DACCUMULATOR={wide}"))

    def run(phase, dtype, *arguments, on_host=host.run):
        if dtype == torch.float64:
            return on_host(phase, dtype, *arguments)
        gpu.run(phase, dtype, *arguments, 1)
        return True

    def group(indices, rows, like, on_host=embedding.group_by_counting):
        return (on_host if like.dtype == torch.float64 else embedding.group_by_sorting)(indices, rows, like)

    def pieces(input, *rest, planned=batch_norm._pieces):
        return planned(SimpleNamespace(is_cpu=False), *rest)

    driver = EmulatedDriver()
    monkeypatch.setattr(gpu, "_driver", lambda: driver)
    monkeypatch.setattr(gpu, "cubin", image)
    monkeypatch.setattr(gpu, "_BLOCKS_PER_MULTIPROCESSOR", 1)
    for name in ("module", "_entry", "_primary_context"):
        monkeypatch.setattr(gpu, name, cache(getattr(gpu, name).__wrapped__))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(multi_processor_count=2))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: SimpleNamespace(cuda_stream=100 + index))
    monkeypatch.setattr(host, "run", run)
    monkeypatch.setattr(embedding, "group_by_counting", group)
    monkeypatch.setattr(batch_norm, "_pieces", pieces)
    return driver


@pytest.fixture
def by_formula(monkeypatch):
    """Makes the kernels treat the CPU as a device without a build."""
    monkeypatch.setattr(placement, "is_compiled", lambda like: False)


@pytest.fixture(params=["compiled", "formulas"])
def either_way(request):
    """Runs a test on the host build and on the formulas."""
    if request.param == "formulas":
        request.getfixturevalue("by_formula")


@dataclass
class Build:
    device: str = "cpu"
    dtypes: tuple = tuple(FORMATS)

    def dtype(self, seed):
        return self.dtypes[seed % len(self.dtypes)]

    def close(self, actual, exact, scale=0.0):
        """One rounding to the result's dtype, and sums in its accumulator. `scale` is the size of cancelled terms."""
        largest = max(float(exact.detach().abs().max()) if exact.numel() else 0.0, scale)
        info, summing = torch.finfo(actual.dtype), 32 * torch.finfo(accumulator(actual.dtype)).eps * largest
        tolerances = {"rtol": info.eps / 2, "atol": summing + info.tiny * info.eps}
        torch.testing.assert_close(actual.cpu().double(), exact, **tolerances)

    def agree(self, fixed, formula, inputs, *constants, scale=0.0):
        """Holds the output and every gradient of `fixed` against those of `formula` in float64."""
        own = [tensor.to(self.device).detach().requires_grad_() for tensor in inputs]
        exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
        output = fixed(*own, *(constant.to(self.device) for constant in constants))
        expected = formula(*exact, *constants)
        assert output.dtype == inputs[0].dtype
        self.close(output, expected, scale)
        grad = torch.randn(output.shape[::-1]).to(output.dtype).permute(*range(output.dim())[::-1])
        references = torch.autograd.grad(expected, exact, grad.double())
        for actual, reference in zip(torch.autograd.grad(output, own, grad.to(self.device)), references, strict=True):
            self.close(actual, reference, scale)


@pytest.fixture(
    params=[*LEVELS, "no vector types", "emulated GPU", "formulas", pytest.param("GPU", marks=pytest.mark.gpu)]
)
def build(request, monkeypatch):
    torch.manual_seed(0)
    chosen = Build()
    if request.param in LEVELS:
        if LEVELS.index(request.param) > host.instruction_set():
            pytest.skip(f"this CPU or this build has no {request.param}")
        monkeypatch.setattr(host, "instruction_set", lambda: LEVELS.index(request.param))
    elif request.param == "no vector types":
        sources = (nvrtc.SOURCES / "host.cpp", nvrtc.SOURCES / "host_phases.cpp")
        library = request.getfixturevalue("compiled")(
            *sources, "-DGRADLINT_NO_VECTOR_TYPES", "-DGRADLINT_TARGET=baseline"
        )
        monkeypatch.setattr(
            host, "find_spec", lambda name: SimpleNamespace(submodule_search_locations=[library.parent])
        )
        for name in ("library", "instruction_set", "find"):
            monkeypatch.setattr(host, name, cache(getattr(host, name).__wrapped__))
    elif request.param == "emulated GPU":
        request.getfixturevalue("emulated")
        chosen = Build(dtypes=tuple(FORMATS)[1:])
    elif request.param == "formulas":
        request.getfixturevalue("by_formula")
        monkeypatch.setattr(chunks, "ELEMENTS", 5000)
    elif torch.cuda.is_available() and torch.version.cuda:
        chosen = Build("cuda")
    else:
        pytest.skip("needs a CUDA device")
    # In this mode torch fills new tensors with NaN or the largest integer, so an element left unwritten shows.
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield chosen
    torch.use_deterministic_algorithms(False)
    assert placement.on_device(chosen.device), placement.where(chosen.device)
