"""GradScaler when one rank overflows."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from gradlint.probes import Input, Workload, draws, size
from gradlint.probes.distributed import Distributed, on_every_rank, sharder
from gradlint.probes.grad_scaler import scaler_works

if TYPE_CHECKING:
    from torch import Tensor

SCALE = 1024.0
OVERFLOWING_STEP = 1


def steps_with_one_overflow(gradients: Tensor, wrapper: str) -> dict[str, Tensor]:
    """Runs SGD from zero on `gradients` of [steps, ranks, elements]. Returns every rank's parameters and scales."""
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    rank, (_, ranks, elements) = dist.get_rank(), gradients.shape
    mine = gradients[:, rank].clone()
    if rank == ranks - 1:
        # In the last element, so that under sharding no other rank ever sees it.
        mine[OVERFLOWING_STEP, -1] = torch.inf
    layer = torch.nn.Linear(1, elements, bias=False, device=mine.device)
    torch.nn.init.zeros_(layer.weight)
    model: Any = torch.nn.parallel.DistributedDataParallel(layer) if wrapper == "ddp" else layer
    if wrapper == "fsdp":
        sharder(mine)(layer)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1.0)
    scaler = (ShardedGradScaler if wrapper == "sharded" else torch.amp.GradScaler)(mine.device.type, SCALE)
    scales = []
    for gradient in mine:
        optimizer.zero_grad()
        output = model(torch.ones(1, 1, device=mine.device))
        scaler.scale((output.to(gradient.dtype) * gradient).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    weight: Any = layer.weight.detach()
    parameters = (weight.full_tensor() if wrapper == "fsdp" else weight).flatten()
    return {"parameters": on_every_rank(parameters), "scale": on_every_rank(parameters.new_tensor(scales))}


def all_skip_that_step(gradients: Tensor, wrapper: str) -> dict[str, Tensor]:
    steps, ranks, _ = gradients.shape
    total = -gradients[[step for step in range(steps) if step != OVERFLOWING_STEP]].double().sum(0)
    scales = total.new_tensor([SCALE if step < OVERFLOWING_STEP else SCALE / 2 for step in range(steps)])
    # With the sharded scaler, each rank's parameters are its own shard.
    parameters = total if wrapper == "sharded" else total.mean(0).expand(ranks, -1)
    return {"parameters": parameters, "scale": scales.expand(ranks, -1)}


class DistributedScaler(Distributed):
    """GradScaler with an overflow on one rank only: under DDP, under FSDP2, and as ShardedGradScaler.

    Every rank must skip that step and halve its scale. A rank that steps alone, or keeps its scale, diverges from
    the others for good.
    """

    name = "distributed_scaler"
    targets = ("ddp", "fsdp", "sharded")
    dtypes = ("float32", "float16")
    variants = ({"world_size": 3, "dtype": "float16"},)

    elements: int = size(67, "Elements in the parameter.", most=4096)

    def workload(self) -> Workload:
        # Small enough for float16 to hold them scaled.
        gradients = Input((3, self.world_size, self.elements), partial(draws.uniform, low=0.5, high=1.5), grad=False)
        return Workload(
            steps_with_one_overflow,
            {"gradients": gradients},
            {"wrapper": self.target},
            reference=all_skip_that_step,
            step=True,
            prepare=scaler_works,
        )
