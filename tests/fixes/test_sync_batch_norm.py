import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gradlint import ops


def network(**options):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv1d(2, 3, 1), nn.Sequential(nn.BatchNorm1d(3, **options))).double()


def step(model, input, grad):
    input = input.clone().requires_grad_()
    output = model(input)
    output.backward(grad)
    return output, input.grad


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}])
def test_alone_it_is_ordinary_batch_norm(options):
    stock = network(**options)
    converted = ops.convert_sync_batchnorm(copy.deepcopy(stock))
    assert type(converted[1][0]) is ops.SyncBatchNorm
    for training in (True, True, False):
        input, grad = torch.randn(4, 2, 5).double(), torch.randn(4, 3, 5).double()
        own, expected = (
            (step(model.train(training), input, grad), model.state_dict(), [p.grad for p in model.parameters()])
            for model in (converted, stock)
        )
        torch.testing.assert_close(own, expected)


def test_conversion_keeps_the_parameters_and_the_mode():
    layer = nn.SyncBatchNorm(3).eval()
    converted = ops.convert_sync_batchnorm(layer)
    assert converted.weight is layer.weight
    assert converted.running_var is layer.running_var
    assert not converted.training


@pytest.mark.parametrize(("shape", "message"), [((3,), "at least 2D"), ((1, 3), "more than 1 value")])
def test_input_that_torch_refuses_is_refused(shape, message):
    with pytest.raises(ValueError, match=message):
        ops.SyncBatchNorm(3)(torch.ones(shape))


def rank_main(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    for batches in ((1, 7), (0, 5)):
        whole = network()
        wrapped = nn.parallel.DistributedDataParallel(ops.convert_sync_batchnorm(copy.deepcopy(whole)))
        input, grad = torch.randn(sum(batches), 2, 5).double(), torch.randn(sum(batches), 3, 5).double()
        own = step(wrapped, input.split(batches)[rank], grad.split(batches)[rank])
        torch.testing.assert_close(own, [tensor.split(batches)[rank] for tensor in step(whole, input, grad)])
        torch.testing.assert_close(wrapped.module.state_dict(), whole.state_dict())
        torch.testing.assert_close([2 * p.grad for p in wrapped.parameters()], [p.grad for p in whole.parameters()])
    # An empty half-precision rank, which aborts gloo under torch's own module.
    halves = torch.tensor([[1.0], [3.0]]).half()[: 2 * rank]
    assert step(ops.SyncBatchNorm(1, eps=1e-12), halves, halves)[0].tolist() == [[-1], [1]][: 2 * rank]
    dist.barrier()
    os._exit(0)  # a gloo thread that frees its last tensor during interpreter shutdown aborts the process


@pytest.mark.skipif(os.name != "posix" or not dist.is_available(), reason="needs gloo on loopback")
def test_uneven_and_empty_ranks_match_the_full_batch_under_ddp(tmp_path):
    script = "import runpy, sys; runpy.run_path(sys.argv[1])['rank_main'](int(sys.argv[2]), sys.argv[3])"
    ranks = [subprocess.Popen([sys.executable, "-c", script, __file__, rank, tmp_path / "store"]) for rank in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
