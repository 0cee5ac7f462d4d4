"""The collectives that sum gradients."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gradlint.probes import Input, Workload, size
from gradlint.probes.distributed import Distributed, on_every_rank

if TYPE_CHECKING:
    from torch import Tensor


def all_reduce(grad_output: Tensor) -> dict[str, Tensor]:
    """`grad_output` is [ranks, elements]: each rank contributes its row."""
    import torch.distributed as dist

    total = grad_output[dist.get_rank()].contiguous().clone()
    dist.all_reduce(total)
    return {"sum": on_every_rank(total)}


def reduce_scatter(grad_output: Tensor) -> dict[str, Tensor]:
    import torch
    import torch.distributed as dist

    ranks, elements = grad_output.shape
    # Shards are equal, so the row is padded.
    mine = torch.nn.functional.pad(grad_output[dist.get_rank()], (0, -elements % ranks)).contiguous()
    shard = mine.new_empty(len(mine) // ranks)
    dist.reduce_scatter_tensor(shard, mine)
    return {"sum": on_every_rank(shard).flatten()[:elements]}


def summed(grad_output: Tensor) -> dict[str, Tensor]:
    return {"sum": grad_output.sum(0)}


def summed_everywhere(grad_output: Tensor) -> dict[str, Tensor]:
    return {"sum": grad_output.sum(0).expand_as(grad_output)}


class Collective(Distributed):
    """All-reduce and reduce-scatter, against the exact sum of the ranks' gradients.

    A ring rounds its partial sum at every hop, so in half precision the error grows with the number of ranks.
    """

    name = "collective"
    targets = ("all_reduce", "reduce_scatter")
    variants = ({"world_size": 3}, {"elements": 20011})

    elements: int = size(1031, "Elements that each rank contributes.")

    def workload(self) -> Workload:
        inputs = {"grad_output": Input((self.world_size, self.elements), grad=False)}
        if self.target == "all_reduce":
            return Workload(all_reduce, inputs, reference=summed_everywhere)
        return Workload(reduce_scatter, inputs, reference=summed)
