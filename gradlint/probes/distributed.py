"""What the probes of distributed training share: their ranks, and a small network with a known gradient."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from pydantic import Field

from gradlint.probes import Input, Probe, Unsupported, draws, size

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module


def network(first: Tensor, bias: Tensor, second: Tensor) -> Module:
    from torch import nn

    hidden = nn.Linear(first.shape[1], len(first), device="meta")
    output = nn.Linear(second.shape[1], len(second), bias=False, device="meta")
    hidden.weight, hidden.bias, output.weight = (nn.Parameter(t.contiguous()) for t in (first, bias, second))
    return nn.Sequential(hidden, nn.Tanh(), output)


def my_rows(batch: Tensor, shares: tuple[int, ...]) -> Tensor:
    import torch.distributed as dist

    return batch.split(list(shares))[dist.get_rank()]


def on_every_rank(local: Tensor) -> Tensor:
    """Returns every rank's copy of a tensor, stacked, so that a rank that differs shows."""
    import torch
    import torch.distributed as dist

    copies = [torch.empty_like(local) for _ in range(dist.get_world_size())]
    dist.all_gather(copies, local.contiguous())
    return torch.stack(copies)


def single_process(
    input: Tensor, grad_output: Tensor, first: Tensor, bias: Tensor, second: Tensor, shares: tuple[int, ...], **_: Any
) -> dict[str, Tensor]:
    """Returns the gradients of `network` on the whole batch, divided by the number of ranks, as DDP and FSDP do."""
    import torch

    # The products must run in a backward pass, where some devices multiply in another way.
    weights = {"first": first, "bias": bias, "second": second}
    first, bias, second = (weight.detach().requires_grad_() for weight in weights.values())
    sums = torch.autograd.grad((input @ first.mT + bias).tanh() @ second.mT, (first, bias, second), grad_output)
    return {name: total / len(shares) for name, total in zip(weights, sums, strict=True)}


def sharder(like: Tensor) -> Callable[..., Any]:
    """Returns FSDP2's `fully_shard`, bound to a mesh of all ranks."""
    import torch.distributed as dist
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import DeviceMesh

    if not hasattr(fsdp, "fully_shard"):
        raise Unsupported("this torch has no torch.distributed.fsdp.fully_shard")
    # gloo's coalesced all-gather reads device memory from the host, and crashes: pytorch/pytorch#152645.
    if not like.is_cpu and dist.get_backend() == "gloo":
        raise Unsupported("FSDP2 needs the device's own collectives, such as NCCL, and so a device for each rank")
    assert dist.group.WORLD
    return partial(fsdp.fully_shard, mesh=DeviceMesh.from_group(dist.group.WORLD, like.device.type))


class Distributed(Probe):
    world_size: int = Field(2, ge=2, description="Ranks. Under torchrun or --device all, every device is one.")

    @property
    def ranks(self) -> int:
        return self.world_size

    def at_ranks(self, count: int) -> Probe:
        return self.model_copy(update={"world_size": count})


class DataParallel(Distributed):
    batch: int = size(5, "Rows on rank 0. The ranks have one, two and three times as many, in turn.", least=2)
    features: int = size(24, "Inputs of the network.")
    hidden: int = size(37, "Hidden units of the network.")

    @property
    def shares(self) -> tuple[int, ...]:
        return tuple(self.batch * (1 + rank % 3) for rank in range(self.world_size))

    def inputs(self) -> dict[str, Input]:
        rows, outputs = sum(self.shares), 7
        # Scaled to keep tanh out of saturation, where half precision has no derivative left.
        weights = partial(draws.normal, std=0.5 / self.features**0.5)
        return {
            "input": Input((rows, self.features), partial(draws.uniform, low=-1.0, high=2.0), grad=False),
            "grad_output": Input((rows, outputs), grad=False),
            "first": Input((self.hidden, self.features), weights, grad=False),
            "bias": Input((self.hidden,), weights, grad=False),
            "second": Input((outputs, self.hidden), weights, grad=False),
        }
