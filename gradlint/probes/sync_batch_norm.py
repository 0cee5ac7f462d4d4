"""SyncBatchNorm over several ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any

from pydantic import Field, field_validator, model_validator

from gradlint.probes import Input, Probe, Unsupported, Workload, draws, size

if TYPE_CHECKING:
    from torch import Generator, Tensor, device

EPS, MOMENTUM = 1e-5, 0.25


def opposed(shape: tuple[int, ...], generator: Generator, batches: tuple[int, ...]) -> Tensor:
    """Draws values with a mean of +1 on even ranks and -1 on odd ones, so that the ranks' weighting matters."""
    import torch

    means = torch.tensor([(-1.0) ** rank for rank, batch in enumerate(batches) for _ in range(batch)])
    return torch.randn(shape, generator=generator) + means[:, None, None, None]


def on_this_rank(input: Tensor, grad_output: Tensor, batches: tuple[int, ...], **state: Tensor) -> dict[str, Tensor]:
    """Runs forward and backward on this rank's share of the batch, and returns the results of all ranks together."""
    import torch
    import torch.distributed as dist
    from torch.nn.modules.batchnorm import sync_batch_norm

    rank = dist.get_rank()
    mine = slice(sum(batches[:rank]), sum(batches[: rank + 1]))
    layer = torch.nn.SyncBatchNorm(input.shape[1], EPS, MOMENTUM, device=input.device)
    layer.load_state_dict(state, strict=False)
    shard = input[mine].detach().requires_grad_()
    if input.is_cpu:
        # The module refuses CPU tensors; this is the Function that it calls.
        tensors = (layer.weight, layer.bias, layer.running_mean, layer.running_var)
        output = sync_batch_norm.apply(shard, *tensors, EPS, MOMENTUM, dist.group.WORLD, len(batches))
    else:
        output = layer(shard)
    output.backward(grad_output[mine])

    def summed(local: Tensor | None, shape: tuple[int, ...], where: Any = ...) -> Tensor:
        total = torch.zeros(shape, device=input.device)
        if local is not None:
            total[where] = local.detach()
        dist.all_reduce(total)
        return total

    per_rank = (len(batches), input.shape[1])
    return {
        "input": summed(shard.grad, input.shape, mine).to(input.dtype),
        "weight": summed(layer.weight.grad, layer.weight.shape),
        "bias": summed(layer.bias.grad, layer.bias.shape),
        "output": summed(output, input.shape, mine).to(input.dtype),
        "running_mean": summed(layer.running_mean, per_rank, rank),
        "running_var": summed(layer.running_var, per_rank, rank),
    }


def full_batch(input: Tensor, grad_output: Tensor, batches: tuple[int, ...], **state: Tensor) -> dict[str, Tensor]:
    axes, count = (0, 2, 3), input.numel() // input.shape[1]
    weight, bias = state["weight"][:, None, None], state["bias"][:, None, None]
    mean = input.mean(axes, keepdim=True)
    variance = (input - mean).square().mean(axes, keepdim=True)
    invstd = (variance + EPS).rsqrt()
    normalised = (input - mean) * invstd
    sum_dy, sum_dy_x = grad_output.sum(axes, keepdim=True), (grad_output * normalised).sum(axes, keepdim=True)
    unbiased = variance.flatten() * count / (count - 1)
    return {
        "input": weight * invstd * (grad_output - sum_dy / count - normalised * sum_dy_x / count),
        "weight": sum_dy_x.flatten(),
        "bias": sum_dy.flatten(),
        "output": normalised * weight + bias,
        "running_mean": state["running_mean"].lerp(mean.flatten(), MOMENTUM).expand(len(batches), -1),
        "running_var": state["running_var"].lerp(unbiased, MOMENTUM).expand(len(batches), -1),
    }


def all_reduce(sums: Tensor, counts: Tensor) -> Tensor:
    """Returns the whole batch's sums, given each rank's as [ranks, channels]."""
    return sums.sum(0)


def fixed(
    input: Tensor,
    grad_output: Tensor,
    batches: tuple[int, ...],
    reduce: Callable[[Tensor, Tensor], Tensor] = all_reduce,
    **state: Tensor,
) -> dict[str, Tensor]:
    """Runs the five fixed kernels on one rank's share after another."""
    import torch

    from gradlint.native import batch_norm as kernels

    shards = [
        pair for pair in zip(input.split(list(batches)), grad_output.split(list(batches)), strict=True) if len(pair[0])
    ]
    weight, bias = state["weight"], state["bias"]
    running = state["running_mean"].clone(), state["running_var"].clone()
    counts = weight.new_tensor([x.numel() // x.shape[1] for x, _ in shards])
    means, invstds = map(torch.stack, zip(*(kernels.batch_norm_stats(x, EPS) for x, _ in shards), strict=True))
    stats = kernels.batch_norm_gather_stats_with_counts(input, means, invstds, *running, MOMENTUM, EPS, counts)
    local = [kernels.batch_norm_backward_reduce(dy, x, *stats, weight, True, True, True) for x, dy in shards]
    sum_dy, sum_dy_xmu, grad_weight, grad_bias = map(torch.stack, zip(*local, strict=True))
    totals = reduce(sum_dy, counts), reduce(sum_dy_xmu, counts), counts.int()
    return {
        "input": kernels.batch_norm_backward_elemt(grad_output, input, *stats, weight, *totals),
        "weight": grad_weight.sum(0),
        "bias": grad_bias.sum(0),
        "output": kernels.batch_norm_elemt(input, weight, bias, *stats, EPS),
        "running_mean": running[0].expand(len(batches), -1),
        "running_var": running[1].expand(len(batches), -1),
    }


@contextmanager
def kernels_present(where: device | str) -> Iterator[str | None]:
    """Patches in the fixed kernels on a device that has none of its own, and yields a note that says so."""
    import torch

    import gradlint
    from gradlint.device.runtime import collective_backends

    kind = torch.device(where).type
    if not collective_backends(torch.device(where)):
        raise Unsupported(f"torch.distributed has no collectives for {kind} tensors")
    try:
        torch.batch_norm_stats(torch.ones(2, 1, device=where), EPS)
        lacking = False
    except NotImplementedError:
        lacking = True
    if not lacking:
        yield None
        return
    with gradlint.patch("sync_batch_norm"):
        yield f"Only torch's cross-rank logic was examined: it has no SyncBatchNorm kernels for {kind}."


class SyncBatchNorm(Probe):
    """SyncBatchNorm on real ranks, against batch norm of the whole batch.

    Each rank's statistics must count in proportion to its share of the batch. Averaging the ranks is right only
    while their batches are equal, so the last, uneven batch of an epoch is where it shows.
    """

    name = "sync_batch_norm"
    cure = "sync_batch_norm"
    # An empty half-precision rank sends fewer bytes than its peers, which aborts gloo.
    variants = ({"batches": "4+4"}, {"batches": "1+2+5"}, {"batches": "0+5", "dtype": "float32"})

    batches: str = Field("1+7", description="The batch size of each rank, joined by +.")
    channels: int = size(6, "Channels.")
    height: int = size(3, "Height of each image.")
    width: int = size(5, "Width of each image.")

    @field_validator("batches", mode="before")
    @classmethod
    def _sizes_joined_by_plus(cls, value: object) -> str:
        sizes = [part.strip() for part in str(value).split("+")]
        if not (len(sizes) >= 2 and all(part.isdecimal() for part in sizes)):
            raise ValueError("expected the batch sizes of two or more ranks, such as 1+7")
        return "+".join(str(int(part)) for part in sizes)

    @model_validator(mode="after")
    def _has_a_variance(self) -> SyncBatchNorm:
        if sum(self.shares) * self.height * self.width < 2:
            raise ValueError("batch norm needs at least two values in each channel")
        return self

    @property
    def shares(self) -> tuple[int, ...]:
        return tuple(map(int, self.batches.split("+")))

    @property
    def ranks(self) -> int:
        return len(self.shares)

    def at_ranks(self, world_size: int) -> SyncBatchNorm:
        if world_size < 2:
            return self
        return self.model_copy(update={"batches": "+".join(map(str, islice(cycle(self.shares), world_size)))})

    def workload(self) -> Workload:
        shape = (sum(self.shares), self.channels, self.height, self.width)
        # Parameters and buffers stay float32, as in mixed-precision training: torch keeps the counts in their dtype.
        per_channel = partial(Input, (self.channels,), dtype="float32", grad=False)
        inputs = {
            "input": Input(shape, grad=False),
            "grad_output": Input(shape, partial(opposed, batches=self.shares), grad=False),
            **dict.fromkeys(("weight", "bias", "running_mean"), per_channel()),
            "running_var": per_channel(partial(draws.uniform, low=0.5, high=1.5)),
        }
        return Workload(
            on_this_rank,
            inputs,
            {"batches": self.shares},
            reference=full_batch,
            fixed=fixed,
            outputs=("output", "running_mean", "running_var"),
            prepare=kernels_present,
        )
