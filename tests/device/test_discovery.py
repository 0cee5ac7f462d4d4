import sys
from dataclasses import replace

import pytest
import torch

from gradlint.device.backends import BACKENDS, PACKAGES, backend_of
from gradlint.device.discovery import resolve_device
from gradlint.device.runtime import collective_backends
from gradlint.errors import InputError
from tests.stand_in.launch import needs_stand_in, script

CPU = torch.device("cpu")
no_accelerator = pytest.mark.skipif(resolve_device(None) != CPU, reason="this machine has an accelerator")


def test_devices_as_people_write_them():
    assert resolve_device(" CPU ") == resolve_device("cpu:0") == CPU
    assert (resolve_device(None).type == "cuda") == torch.cuda.is_available()


@pytest.mark.parametrize(
    ("name", "said"),
    [("cdua", "did you mean 'cuda'"), ("cuda:x", "a number"), ("cuda:99", "not available"), ("meta", "not available")],
)
def test_a_bad_device_is_refused(name, said):
    with pytest.raises(InputError, match=said):
        resolve_device(name)


def test_each_device_has_a_row(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    assert [backend_of(name).name for name in ("cpu", "cuda:1", "xla", "mtia")] == ["cpu", "cuda", "xla", "mtia"]
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert backend_of(torch.device("cuda", 0)) is BACKENDS["rocm"]


def test_collectives_are_those_that_torch_has_for_the_device():
    assert collective_backends(CPU) == ("gloo",)
    assert collective_backends(torch.device("mps")) == collective_backends(torch.device("mtia")) == ()


@no_accelerator
def test_a_gpu_that_torch_cannot_use_is_not_passed_over(monkeypatch, tmp_path):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setitem(BACKENDS, "cuda", replace(BACKENDS["cuda"], device_files=str(tmp_path / "nvidia[0-9]*")))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(
        InputError, match=r"^cuda:0 cannot start \(\w+Error: .+\); to examine the CPU, pass --device cpu$"
    ):
        resolve_device(None)
    assert resolve_device("cpu") == CPU
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert resolve_device(None) == CPU


@no_accelerator
def test_a_backends_package_that_is_missing_or_broken_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(PACKAGES, "npu", "vendor_package")
    with pytest.raises(InputError, match="it needs the package vendor_package"):
        resolve_device("npu")
    (tmp_path / "vendor_package.py").write_text("raise ImportError('libvendor.so: cannot open')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("npu", None):
        with pytest.raises(InputError, match=r"npu cannot start \(ImportError: libvendor.so: cannot open\)"):
            resolve_device(name)
    assert "vendor_package" not in sys.modules


@needs_stand_in
def test_an_out_of_tree_device_without_its_driver_is_not_passed_over():
    source = """
        import pytest
        from gradlint.device.discovery import resolve_device
        from gradlint.errors import InputError

        with pytest.raises(InputError, match="standin.*pass --device cpu"):
            resolve_device(None)
    """
    script("h100", source, STAND_IN_FAULT="no_driver")
