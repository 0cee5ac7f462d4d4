import re
import shutil

import pytest
import torch

from gradlint.native import nvrtc
from gradlint.native.formats import FORMATS

PHASES = re.findall(r"X\((\w+)\)", (nvrtc.SOURCES / "phases.h").read_text())


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    return tmp_path / "hub" / "gradlint"


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A small stand-in for gpu.cu."""
    monkeypatch.setattr(nvrtc, "SOURCES", tmp_path)
    (tmp_path / "gpu.cu").write_text('extern "C" __global__ void first() {}')
    return tmp_path / "gpu.cu"


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_every_phase_compiles(dtype, architecture):
    image = nvrtc.cubin(dtype, architecture)
    assert image.startswith(b"\x7fELF")
    assert b"__assertfail" in image
    assert {name.decode() for name in re.findall(rb"\.text\.gradlint_(\w+)", image)} == set(PHASES) != set()


def test_an_image_is_kept_until_its_source_changes(source, monkeypatch):
    image = nvrtc.cubin(torch.float32, "sm_80")
    monkeypatch.setattr(nvrtc, "_compile", lambda *_: b"compiled again")
    assert nvrtc.cubin(torch.float32, "sm_80") == image
    assert nvrtc.cubin(torch.float32, "sm_90") == b"compiled again"
    source.write_text("// changed")
    assert nvrtc.cubin(torch.float32, "sm_80") == b"compiled again"


def test_a_damaged_or_unwritable_cache_only_costs_time(source, cache):
    image = nvrtc.cubin(torch.float32, "sm_80")
    (stored,) = cache.iterdir()
    stored.write_bytes(stored.read_bytes()[:-100])
    assert nvrtc.cubin(torch.float32, "sm_80") == image
    shutil.rmtree(cache)
    cache.touch()
    assert nvrtc.cubin(torch.float32, "sm_80") == image


def test_a_failure_gives_the_compilers_words(source):
    with pytest.raises(nvrtc.CudaError, match="arch"):
        nvrtc.cubin(torch.float32, "sm_10")
    source.write_text("no_such_type x;")
    with pytest.raises(nvrtc.CudaError, match="no_such_type"):
        nvrtc.cubin(torch.float32, "sm_80")
