"""SyncBatchNorm on the fixed kernels, for any device."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from gradlint.fixes.registry import define, is_functionalized
from gradlint.native import batch_norm as kernels
from gradlint.native.formats import accumulator
from gradlint.torch_private import BatchNormBase


def _fake_vectors(input: Tensor, count: int) -> tuple[Tensor, ...]:
    return tuple(input.new_empty(input.shape[1], dtype=accumulator(input.dtype)) for _ in range(count))


_stats = define(
    "batch_norm_stats(Tensor input, float eps) -> (Tensor, Tensor)",
    kernels.batch_norm_stats,
    lambda input, eps: _fake_vectors(input, 2),
)
_gather_stats = define(
    "batch_norm_gather_stats_with_counts(Tensor input, Tensor mean, Tensor invstd, Tensor(a!)? running_mean, "
    "Tensor(b!)? running_var, float momentum, float eps, Tensor counts) -> (Tensor, Tensor)",
    kernels.batch_norm_gather_stats_with_counts,
    lambda input, *_: _fake_vectors(input, 2),
    mutates=("running_mean", "running_var"),
)
_normalize = define(
    "batch_norm_elemt(Tensor input, Tensor? weight, Tensor? bias, Tensor mean, Tensor invstd, float eps) -> Tensor",
    kernels.batch_norm_elemt,
    lambda input, *_: torch.empty_like(kernels.laid_out(input)),
)
_backward_reduce = define(
    "batch_norm_backward_reduce(Tensor grad, Tensor input, Tensor mean, Tensor invstd) -> (Tensor, Tensor)",
    lambda dy, x, mean, invstd: kernels.batch_norm_backward_reduce(dy, x, mean, invstd, None, True, False, False)[:2],
    lambda grad, input, *_: _fake_vectors(input, 2),
)
_backward = define(
    "batch_norm_backward_elemt(Tensor grad, Tensor input, Tensor mean, Tensor invstd, Tensor? weight, Tensor sum_dy, "
    "Tensor sum_dy_xmu, Tensor count) -> Tensor",
    kernels.batch_norm_backward_elemt,
    lambda grad, input, *_: torch.empty_like(kernels.laid_out(input)),
)


class _Synchronised(torch.autograd.Function):
    """Runs training-mode batch norm over a group, or over this process alone if that is None.

    An empty rank takes the same steps as the others, with a count of zero.
    """

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any) -> Tensor:
        running_mean, running_var, momentum, eps, ctx.group = options
        input = kernels.laid_out(input)
        channels = input.shape[1]
        mean, invstd = _stats(input, eps)
        means, invstds, counts = mean[None], invstd[None], mean.new_full((1,), input.numel() // channels)
        if ctx.group is not None:
            own = torch.cat([mean, invstd, counts])
            ranks = [torch.empty_like(own) for _ in range(dist.get_world_size(ctx.group))]
            dist.all_gather(ranks, own, group=ctx.group)
            means, invstds, counts = torch.stack(ranks).split([channels, channels, 1], dim=1)
        gather = kernels.batch_norm_gather_stats_with_counts if is_functionalized(input) else _gather_stats
        mean, invstd = gather(input, means, invstds, running_mean, running_var, momentum, eps, counts)
        ctx.save_for_backward(input, weight, mean, invstd, counts)
        return _normalize(input, weight, bias, mean, invstd, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, invstd, counts = ctx.saved_tensors
        sum_dy, sum_dy_xmu = _backward_reduce(grad, input, mean, invstd)
        grads: list[Tensor | None] = [None] * 8
        if ctx.needs_input_grad[0]:
            sums = sum_dy, sum_dy_xmu
            if ctx.group is not None:
                both = torch.stack(sums)
                dist.all_reduce(both, group=ctx.group)
                sums = both[0], both[1]
            grads[0] = _backward(grad, input, mean, invstd, weight, *sums, counts)
        # These two stay local, as in torch: DistributedDataParallel reduces them.
        if ctx.needs_input_grad[1]:
            grads[1] = (sum_dy_xmu * invstd).to(dtype=weight.dtype)
        if ctx.needs_input_grad[2]:
            grads[2] = sum_dy.to(dtype=weight.dtype)
        return tuple(grads)


class SyncBatchNorm(BatchNormBase):
    """`torch.nn.SyncBatchNorm` on the fixed kernels, with the same arguments and state. It takes CPU input too.

    It is not a subclass of torch's, because DistributedDataParallel refuses those on the CPU.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.process_group = process_group
        if not bias:
            self.register_parameter("bias", None)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")
        if input.shape[1] == 0:
            raise ValueError("SyncBatchNorm number of input channels should be non-zero")

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        self._check_input_dim(input)
        group = None
        if dist.is_available() and dist.is_initialized() and dist.get_world_size(self.process_group) > 1:
            group = self.process_group or dist.group.WORLD
        elif input.numel() == input.shape[1]:
            raise ValueError(f"Expected more than 1 value per channel when training, got input size {input.shape}")
        momentum = self.momentum or 0.0
        running: tuple[Tensor | None, ...] = (None, None)
        if self.track_running_stats and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:
                momentum = 1 / float(self.num_batches_tracked)
            running = (self.running_mean, self.running_var)
        return _Synchronised.apply(input, self.weight, self.bias, *running, momentum, self.eps, group)


def convert_sync_batchnorm(module: nn.Module, process_group: Any = None) -> nn.Module:
    """Replaces every batch norm layer with a `SyncBatchNorm` that shares its parameters and buffers."""
    converted = module
    if isinstance(module, BatchNormBase):
        settings = (module.num_features, module.eps, module.momentum, module.affine, module.track_running_stats)
        group = process_group or getattr(module, "process_group", None)
        converted = SyncBatchNorm(*settings, group, device="meta").train(module.training)
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(converted, name, getattr(module, name))
    for name, child in module.named_children():
        converted.add_module(name, convert_sync_batchnorm(child, process_group))
    return converted
