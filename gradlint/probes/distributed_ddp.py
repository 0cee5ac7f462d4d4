"""DistributedDataParallel."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from gradlint.probes import Workload
from gradlint.probes.distributed import DataParallel, my_rows, network, on_every_rank, single_process

if TYPE_CHECKING:
    from torch import Tensor


def ddp_gradients(
    input: Tensor, grad_output: Tensor, shares: tuple[int, ...], schedule: str, bucket_view: bool, **weights: Tensor
) -> dict[str, Tensor]:
    import torch
    import torch.distributed as dist

    module = network(**weights)
    model = torch.nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=bucket_view)
    parameters: dict[str, Any] = dict(zip(("first", "bias", "second"), module.parameters(), strict=True))
    steps = 1 if schedule == "single" or (schedule == "join" and dist.get_rank() == 0) else 2
    batches = list(zip(*(my_rows(t, shares).tensor_split(steps) for t in (input, grad_output)), strict=True))
    totals = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
    if schedule == "no_sync":
        x, dy = batches.pop()
        with model.no_sync():
            model(x).backward(dy)
    with model.join(enable=schedule == "join"):
        for x, dy in batches:
            model(x).backward(dy)
            for name, parameter in parameters.items():
                totals[name] += parameter.grad
            model.zero_grad()
    if schedule == "join":
        # Rank 0 had left before the last step.
        for total in totals.values():
            dist.broadcast(total, 1)
    return {name: on_every_rank(total) for name, total in totals.items()}


def replicated(**arguments: Any) -> dict[str, Tensor]:
    ranks = len(arguments["shares"])
    return {name: mean.expand(ranks, *mean.shape) for name, mean in single_process(**arguments).items()}


class Ddp(DataParallel):
    """DistributedDataParallel on uneven batches, against the gradient of one process on the whole batch.

    Every rank must end with the mean of the ranks' gradients: also when some were accumulated under no_sync(), and
    when a rank runs out of batches early under join().
    """

    name = "ddp"
    variants = (
        {"schedule": "no_sync"},
        {"schedule": "no_sync", "bucket_view": True, "world_size": 3},
        {"schedule": "join"},
    )

    schedule: Literal["single", "no_sync", "join"] = Field(
        "single", description="One step; two, the first under no_sync(); or two, of which rank 0 takes only one."
    )
    bucket_view: bool = Field(False, description="Make the gradients views of DDP's buckets.")

    def workload(self) -> Workload:
        options = {"shares": self.shares, "schedule": self.schedule, "bucket_view": self.bucket_view}
        scratch = (sum(self.shares) + self.world_size * self.features) * self.hidden
        return Workload(ddp_gradients, self.inputs(), options, reference=replicated, scratch=scratch)
