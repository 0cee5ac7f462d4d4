"""The GPU launcher, the first-use check, and the way back to the formulas."""

import re

import pytest
import torch

from gradlint import native, ops
from gradlint.native import first_use, gpu, grad_scaler, nvrtc, placement
from gradlint.native.formats import FORMATS
from gradlint.torch_private import tree_flatten
from tests.native.kernels import KERNELS

CPU = torch.device("cpu")
needs_gpu = pytest.mark.skipif(not (torch.cuda.is_available() and torch.version.cuda), reason="needs a CUDA device")


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(placement, "_failures", {})
    monkeypatch.setattr(placement, "_checked", set())


@pytest.mark.parametrize("dtype", list(FORMATS)[1:], ids=str)
def test_the_first_use_check_runs_every_phase_in_the_devices_context_and_stream(emulated, dtype):
    for kernel in KERNELS:
        first_use.check(kernel, dtype, CPU)
    phases = set(re.findall(r"X\((\w+)\)", (nvrtc.SOURCES / "phases.h").read_text())) - {"GroupByIndex"}
    assert set(emulated.launches) == {(phase, "context 1", 101) for phase in phases}
    assert emulated.contexts == []


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.__name__)
def test_the_first_use_check_sees_a_result_that_is_one_percent_off(kernel):
    def faulty(*arguments):
        results = kernel(*arguments)
        written = tree_flatten(arguments if results is None else results)[0][0]
        if written.dtype != torch.float64:
            written.mul_(1.01)
        return results

    faulty.__name__ = kernel.__name__
    with pytest.raises(RuntimeError, match="disagrees with the host reference"):
        first_use.check(faulty, torch.float16, CPU)


def test_a_failed_launch_is_an_error_and_leaves_the_context(emulated):
    def cuLaunchKernel(*_):
        return (type(emulated.cuDeviceGet(0)[0]).CUDA_ERROR_LAUNCH_FAILED,)

    emulated.cuLaunchKernel = cuLaunchKernel
    with pytest.raises(nvrtc.CudaError, match="cuLaunchKernel returned CUDA_ERROR_LAUNCH_FAILED"):
        ops.layer_norm(torch.ones(2, 2), [2])
    assert emulated.contexts == []


class Remote(torch.Tensor):
    """Host memory that says it is on a GPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cpu, device = False, torch.device("cuda", 0)


@pytest.fixture
def nvidia(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(gpu, "module", lambda index, dtype: None)


def test_a_kernel_is_checked_once_for_each_dtype(nvidia, monkeypatch):
    checks = []
    monkeypatch.setattr(first_use, "check", lambda function, dtype, device: checks.append(dtype))
    placed = placement.kernel(lambda tensor: type(tensor))
    for dtype in (torch.float32, torch.float16, torch.float32):
        assert placed(torch.ones(1, dtype=dtype).as_subclass(Remote)) is Remote
    assert checks == [torch.float32, torch.float16]
    assert native.where("cuda:0") == "GPU build"


def test_after_a_failed_check_the_formulas_serve_and_the_report_says_why(nvidia, monkeypatch):
    def check(*_):
        raise RuntimeError("it disagrees\nat length")

    monkeypatch.setattr(first_use, "check", check)
    scale, tracker, found = (
        t.as_subclass(Remote) for t in (torch.tensor(8.0), torch.tensor(0).int(), torch.tensor(1.0))
    )
    with pytest.warns(UserWarning, match="it disagrees"):
        grad_scaler.update_scale(scale, tracker, found, 2.0, 0.5, 3)
    assert scale.item() == 4
    assert native.where("cuda:0") == "torch ops; the GPU build failed: it disagrees"
    assert not native.on_device("cuda:0")
    assert native.on_device("cuda:1")


def test_other_devices_use_the_formulas(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.2")
    assert [native.where(device) for device in ("cpu", "mps", "xpu", "cuda")] == ["host build", *["torch ops"] * 3]
    assert [native.on_device(device) for device in ("cpu", "mps", "xpu", "cuda")] == [True, False, False, False]


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_every_kernel_agrees_with_the_host_on_every_gpu(dtype):
    for index in range(torch.cuda.device_count()):
        for kernel in KERNELS:
            first_use.check(kernel, dtype, torch.device("cuda", index))


@pytest.mark.gpu
@needs_gpu
def test_roi_align_backward_gives_the_same_bits_on_every_run_and_stream():
    with torch.device("cuda"):
        maps, boxes = torch.randn(2, 256, 50, 68, requires_grad=True), [20 * torch.rand(256, 4).cumsum(1)] * 2
    gradients = []
    for stream in (torch.cuda.Stream() for _ in range(5)):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            pooled = ops.roi_align(maps, boxes, 7)
            gradients.append(torch.autograd.grad(pooled, maps, pooled.detach())[0].cpu())
    assert all(torch.equal(gradient, gradients[0]) for gradient in gradients)
    assert native.where("cuda") == "GPU build"
