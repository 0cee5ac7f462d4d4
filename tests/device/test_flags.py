import subprocess
import sys

import pytest
import torch

from gradlint.device.description import describe
from gradlint.device.flags import TF32_KINDS, apply_flags, has_autocast, tf32_enabled, tf32_requested, without_tf32
from gradlint.device.runtime import supported_dtype
from gradlint.results import Flags

CPU = torch.device("cpu")


def test_flags_take_effect_and_are_described(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    assert describe(CPU).flags == {"deterministic": False}
    try:
        apply_flags(Flags(deterministic=True, tf32=True))
        assert describe(CPU).flags == {"deterministic": True}
        assert tf32_requested("matmul") and not tf32_enabled(CPU, "matmul")
        apply_flags(Flags(tf32=False))
        assert not any(map(tf32_requested, ("matmul", "conv", "rnn")))
    finally:
        apply_flags(Flags(deterministic=False, tf32=False))
        torch.backends.cudnn.allow_tf32 = True


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this torch has only allow_tf32")
def test_tf32_is_read_after_it_was_set_through_fp32_precision():
    # In a process of its own, since torch has no way back from mixing the two interfaces.
    script = """
import torch
from gradlint.device.flags import tf32_requested
print(tf32_requested("matmul"), tf32_requested("conv"))
torch.backends.fp32_precision = "tf32"
torch.backends.cudnn.conv.fp32_precision = "ieee"
print(tf32_requested("matmul"), tf32_requested("conv"))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [
        "False",
        "True",
        "True",
        "False",
    ]


def test_dtypes_are_measured():
    assert supported_dtype(CPU, "bfloat16")
    assert not supported_dtype(CPU, "bits8")


@pytest.mark.parametrize(
    ("hip", "capability", "has_tf32"),
    [
        (None, (7, 5), False),
        (None, (9, 0), True),
        ("6.4", (9, 0), False),
        ("6.4", (9, 4), True),
        ("6.4", (11, 0), False),
    ],
)
def test_only_a_gpu_that_has_tf32_is_allowed_its_error(monkeypatch, hip, capability, has_tf32):
    monkeypatch.setattr("gradlint.device.flags.tf32_requested", lambda kind: True)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert tf32_enabled(torch.device("cuda", 0), "conv") == has_tf32


def test_tf32_is_off_inside_the_block_and_restored_after_an_error():
    before = [tf32_requested(kind) for kind in TF32_KINDS]
    with pytest.raises(KeyError), without_tf32():
        assert not any(map(tf32_requested, TF32_KINDS))
        raise KeyError
    assert [tf32_requested(kind) for kind in TF32_KINDS] == before == [False, True, True]


def test_autocast_is_measured():
    assert has_autocast("cpu", torch.bfloat16)
    # For the first torch warns and carries on without autocast, and for the second it raises.
    assert not has_autocast("cpu", torch.float64)
    assert not has_autocast("meta", torch.bfloat16)


def test_a_mac_is_named_by_its_chip(monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("subprocess.getoutput", lambda command: "Apple M4 Pro" if "brand_string" in command else "")
    assert describe(torch.device("mps", 1)).device_name == "Apple M4 Pro"
