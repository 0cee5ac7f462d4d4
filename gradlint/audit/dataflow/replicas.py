"""Finds the weights of which other ranks may hold a replica, and makes a small digest of each."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradlint.audit.dataflow.weights import Weight, Weights, live_instances

# A prime number of sums, so that none of them follows a column of a matrix.
_SUMS = 7


def ddp_groups(weights: Weights) -> dict[Weight, list[int]]:
    """Returns the weights whose gradients a DistributedDataParallel averages, each with the ranks that take part."""
    found = {}
    for wrapper in live_instances(DistributedDataParallel):
        if hasattr(wrapper, "reducer"):
            ranks = dist.get_process_group_ranks(wrapper.process_group)
            for name, param in wrapper.module.named_parameters():
                if param.requires_grad and name not in wrapper.parameters_to_ignore:
                    found[weights.of(param)] = ranks
    return found


def digest(values: Tensor) -> Tensor:
    """Returns a few sums that hold each element once. Two digests are about as far apart as their tensors are."""
    flat = values.reshape(-1)
    whole = len(flat) // _SUMS * _SUMS
    # Long rows first, which is several times as fast as a sum down seven columns.
    rows = len(flat) // (_SUMS * 512) * _SUMS * 512
    sums = flat[:rows].view(-1, _SUMS * 512).sum(0, dtype=torch.float32).view(-1, _SUMS).sum(0)
    sums += flat[rows:whole].view(-1, _SUMS).sum(0, dtype=torch.float32)
    sums[: len(flat) - whole] += flat[whole:]
    return sums
