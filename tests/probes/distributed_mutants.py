"""The distributed probes, each with the bug that it is there to find planted in torch."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

from gradlint.probes.distributed_collectives import Collective
from gradlint.probes.distributed_ddp import Ddp
from gradlint.probes.distributed_fsdp import Fsdp
from gradlint.probes.distributed_scaler import DistributedScaler


def mutant(probe, target, replacement):
    class Mutant(probe):
        name = f"broken_{probe.name}"

        def workload(self):
            @contextmanager
            def prepare(device):
                with patch(target, replacement):
                    yield

            return replace(super().workload(), prepare=prepare)

    return Mutant


@contextmanager
def forgets_what_it_accumulated(model):
    yield
    model.zero_grad()


def clips_by_its_own_shards(parameters, limit):
    import torch

    gradients = [parameter.grad for parameter in parameters]
    shards = [gradient.to_local() for gradient in gradients]
    whole = torch.stack([gradient.norm() for gradient in gradients]).norm()
    factor = limit / torch.cat([shard.flatten() for shard in shards]).norm()
    for shard in shards:
        shard.detach().mul_(factor)
    return whole


def reaches_only_rank_0(tensor):
    import torch.distributed as dist

    dist.reduce(tensor if dist.get_rank() == 0 else tensor.clone(), 0)


def keeps_its_overflow_to_itself(tensor, **options):
    import torch.distributed as dist

    return dist.barrier(async_op=True)


PROBES = [
    mutant(Ddp, "torch.nn.parallel.DistributedDataParallel.no_sync", forgets_what_it_accumulated),
    mutant(Fsdp, "torch.nn.utils.clip_grad_norm_", clips_by_its_own_shards),
    mutant(Collective, "torch.distributed.all_reduce", reaches_only_rank_0),
    mutant(DistributedScaler, "torch.distributed.all_reduce", keeps_its_overflow_to_itself),
]
