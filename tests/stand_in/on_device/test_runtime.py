"""The stand-in behaves as an accelerator does. Nothing here uses gradlint."""

import threading

import pytest
import torch
import torch.nn.functional as F

from tests.stand_in.on_device.common import DEVICE, only_on


def test_the_backward_pass_runs_on_another_thread_and_may_raise():
    threads = []

    def hook(gradient):
        threads.append(threading.get_ident())
        raise ValueError("from the hook")

    leaf = torch.ones(2, device=DEVICE, requires_grad=True)
    leaf.register_hook(hook)
    with pytest.raises(ValueError, match="from the hook"):
        leaf.sum().backward()
    assert threads != [threading.get_ident()]


def test_a_freed_block_comes_back_with_its_contents_until_the_cache_is_emptied():
    size = 16 << 20
    torch.standin.empty_cache()
    torch.full([size], 7, dtype=torch.uint8, device=DEVICE)
    assert torch.empty(size // 2, dtype=torch.uint8, device=DEVICE).min() == 7
    torch.standin.empty_cache()
    assert torch.empty(size, dtype=torch.uint8, device=DEVICE).max() == 0


def test_memory_is_counted_and_runs_out():
    before = torch.standin.memory_allocated()
    kept = torch.ones(1024, device=DEVICE).cumsum(0)
    assert torch.standin.memory_allocated() - before == kept.nbytes
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 32, device=DEVICE)


def test_host_tensors_are_refused_except_for_scalars_and_indices():
    ones = torch.ones(3, device=DEVICE)
    assert (ones * torch.tensor(2.0))[torch.tensor([0])].tolist() == [2.0]
    with pytest.raises(RuntimeError, match="same device"):
        torch.cat([ones, torch.ones(3)])
    with pytest.raises(RuntimeError, match="device type for generator"):
        ones.normal_(generator=torch.Generator())


@only_on("h100", "mi250")
def test_a_second_device_takes_copies_and_does_not_mix_with_the_first():
    first = torch.arange(3.0, device=DEVICE)
    second = first.to("standin:1") + 1
    assert (second.device.index, second.tolist()) == (1, [1, 2, 3])
    with pytest.raises(RuntimeError, match="same device"):
        first + second


@pytest.mark.parametrize("wait", [torch.Tensor.cpu, torch.nonzero, lambda x: x.sum().item(), lambda x: x[x > 0]])
def test_a_sync_is_counted_and_is_refused_during_capture(wait):
    ones = torch.ones(100, device=DEVICE)
    with torch.standin.counted() as counts:
        wait(ones)
        with torch.standin.capture(), pytest.raises(RuntimeError, match="stream is capturing"):
            wait(ones)
    assert (counts.syncs, counts.syncs_in_capture) == (2, 1)


def test_a_non_blocking_copy_to_the_host_lands_at_the_next_sync():
    host = torch.zeros(100, pin_memory=True)
    with torch.standin.counted() as counts:
        host.copy_(torch.ones(100, device=DEVICE), non_blocking=True)
    assert (counts.syncs, counts.bytes_to_host, host.sum()) == (0, 400, 0)
    torch.standin.synchronize()
    assert host.sum() == 100


def test_the_device_has_a_generator_of_its_own():
    torch.manual_seed(0)
    host_state, device_state = torch.get_rng_state(), torch.standin.get_rng_state()
    first = F.dropout(torch.ones(64, device=DEVICE))
    assert torch.equal(torch.get_rng_state(), host_state)
    assert not torch.equal(first.cpu(), F.dropout(torch.ones(64)))
    torch.standin.set_rng_state(device_state)
    assert torch.equal(first, F.dropout(torch.ones(64, device=DEVICE)))


def test_autocast_narrows_products_and_widens_losses():
    ones = torch.ones(2, 2, device=DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        product = ones @ ones
        assert (product.dtype, F.mse_loss(product, product).dtype) == (torch.bfloat16, torch.float32)
