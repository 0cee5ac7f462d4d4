"""Clipping and steps on DTensors, as the first of two ranks sees them. The other rank is only pretended."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh

from gradlint.torch_private import shard_offset

dtensor = pytest.importorskip("torch.distributed.tensor")
fake = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
pytestmark = pytest.mark.skipif(not hasattr(dtensor, "DTensor"), reason="this torch has no public DTensor")


class Normalised(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.add_(param.grad / param.grad.norm(), alpha=-0.1)


@pytest.fixture
def sharded_weight():
    dist.init_process_group("fake", store=fake.FakeStore(), rank=0, world_size=2)
    mesh = init_device_mesh("cpu", (2,))

    def sharded_weight():
        values, gradient = (dtensor.DTensor.from_local(torch.randn(25, 70), mesh, [dtensor.Shard(0)]) for _ in range(2))
        weight = nn.Parameter(values)
        weight.grad = gradient
        return weight

    yield sharded_weight
    dist.destroy_process_group()


@pytest.mark.parametrize("norm_type", [2, "inf"])
def test_local_shards_are_judged_with_no_further_collective(audit, sharded_weight, monkeypatch, norm_type):
    collectives, all_reduce = [], functional.all_reduce
    monkeypatch.setattr(functional, "all_reduce", lambda *args, **kw: collectives.append(1) or all_reduce(*args, **kw))

    def program():
        weight = sharded_weight()
        nn.utils.clip_grad_norm_(weight, 1.0, norm_type)
        torch.optim.AdamW([weight]).step()
        Normalised([weight], {}).step()

    program()
    own = len(collectives)
    results = {result.op: result for result in audit(program).results if result.gradients}
    assert {op: result.status for op, result in results.items()} == dict.fromkeys(
        ("clip_grad_norm_", "AdamW.step", "Normalised.step"), "pass"
    )
    assert "this rank's part" in results["clip_grad_norm_"].note
    assert len(collectives) == 2 * own > 0


@pytest.mark.parametrize("norm_type", [2, "inf"])
def test_a_gradient_that_is_not_scaled_is_found(audit, sharded_weight, monkeypatch, norm_type):
    monkeypatch.setattr(torch, "_foreach_mul_", lambda *args: None)
    [finding] = audit(lambda: nn.utils.clip_grad_norm_(sharded_weight(), 1.0, norm_type, foreach=True)).findings
    assert finding.message.startswith("the clipped gradient")


def test_a_gradient_that_the_step_sums_over_the_ranks_is_listed(audit, sharded_weight):
    def program():
        mesh = sharded_weight().device_mesh
        weight = nn.Parameter(dtensor.DTensor.from_local(torch.randn(70), mesh, [dtensor.Replicate()]))
        weight.grad = dtensor.DTensor.from_local(torch.randn(70), mesh, [dtensor.Partial()])
        torch.optim.SGD([weight], 0.1).step()

    [result] = audit(program).results
    assert (result.op, result.status) == ("SGD.step", "skip") and "between ranks" in result.message


@pytest.mark.parametrize(("rank", "first_row"), [(0, 0), (1, 2), (2, 4), (3, 5)])
def test_a_shard_begins_at_its_row_of_the_whole(rank, first_row):
    dist.init_process_group("fake", store=fake.FakeStore(), rank=rank, world_size=4)
    try:
        mesh = init_device_mesh("cpu", (4,))
        rows = dtensor.empty(5, 4, device_mesh=mesh, placements=[dtensor.Shard(0)])
        columns = dtensor.empty(5, 4, device_mesh=mesh, placements=[dtensor.Shard(1)])
        assert shard_offset(rows) == first_row and shard_offset(columns) is None
    finally:
        dist.destroy_process_group()
