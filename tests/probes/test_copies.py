"""Faults that are planted in a copy are found, down to one bit of one element."""

import pytest
import torch

from gradlint.probes.copies import Copy
from gradlint.repro.script import code
from gradlint.results import Environment

pytestmark = pytest.mark.usefixtures("one_thread")
LARGE = {"rows": 1031, "columns": 1033}


@pytest.fixture
def plant(monkeypatch):
    """Calls `fault(destination, source, non_blocking)` after each copy that the probe examines."""

    def planted(fault):
        real = torch.Tensor.copy_

        def copy_(destination, source, **options):
            result = real(destination, source, **options)
            if options:
                fault(destination.data, source.data, options["non_blocking"])
            return result

        monkeypatch.setattr(torch.Tensor, "copy_", copy_)

    return planted


def flip_the_last_bit(destination, *_):
    destination.view(torch.int16 if destination.itemsize == 2 else torch.int32)[-1, -1] ^= 1


@pytest.mark.parametrize("dtype", Copy.dtypes)
def test_one_flipped_bit_in_a_million_elements_fails(dtype, plant, examined):
    plant(flip_the_last_bit)
    result = examined("copy", dtype=dtype, **LARGE)
    assert (result.status, result.worst_comparison.name) == ("fail", "changed_elements")


def test_one_lost_element_of_a_large_gradient_fails(monkeypatch, examined):
    real = torch.Tensor.cpu

    def cpu(tensor):
        if tensor.grad_fn is not None:
            tensor.register_hook(lambda grad: grad.index_put((torch.tensor(7), torch.tensor(7)), grad.new_zeros(())))
        return real(tensor)

    monkeypatch.setattr(torch.Tensor, "cpu", cpu)
    result = examined("copy", dtype="bfloat16", **LARGE)
    assert (result.status, result.worst_comparison.name) == ("fail", "input")


def never_arrives(destination, source, non_blocking):
    destination.zero_()


def stops_after_two_mebibytes(destination, source, non_blocking):
    if destination.is_contiguous():
        destination.view(-1)[2**21 // destination.itemsize :] = 0


def ignores_strides(destination, source, non_blocking):
    destination[:] = source.as_strided(source.shape, (source.shape[1], 1))


def truncates(destination, source, non_blocking):
    if (source.dtype, destination.dtype) == (torch.float32, torch.bfloat16):
        destination[:] = (source.view(torch.int32) & -65536).view(torch.float32)


def is_unfinished(destination, source, non_blocking):
    if non_blocking:
        destination[-1] = 0


@pytest.mark.parametrize("fault", [never_arrives, stops_after_two_mebibytes, ignores_strides, truncates, is_unfinished])
def test_a_default_variant_finds_each_kind_of_fault(fault, plant, examined):
    plant(fault)
    assert any(examined("copy", **variant).status == "fail" for variant in Copy.variants)


@pytest.mark.parametrize(
    ("target", "reason"),
    [("to_device", "the CPU is the host"), ("to_host", "the CPU is the host"), ("peer", "needs 2 cpu devices")],
)
def test_a_copy_with_a_missing_end_is_a_skip(target, reason, examined):
    result = examined("copy", target=target)
    assert result.status == "skip" and reason in result.message


def test_the_reproducer_shows_one_flipped_bit(plant, examined, monkeypatch):
    plant(flip_the_last_bit)
    script = {}
    exec(code(examined("copy"), Environment(torch=torch.__version__, device="cpu")), script)
    assert script["main"]() == 1
    monkeypatch.undo()
    assert script["main"]() == 0
