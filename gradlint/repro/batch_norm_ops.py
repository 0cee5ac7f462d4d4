"""Supplies the five ops under SyncBatchNorm in plain torch, for a reproducer on a device that has none."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


@contextmanager
def batch_norm_ops(device: str) -> Iterator[None]:
    """torch has SyncBatchNorm kernels only for GPUs. On the CPU these formulas stand in, for NCHW input."""
    import torch

    axes = (0, 2, 3)

    def wide(*vectors: Tensor) -> list[Tensor]:
        return [vector[:, None, None] for vector in vectors]

    def batch_norm_stats(x: Tensor, eps: float) -> Any:
        variance, mean = torch.var_mean(x.float(), axes, correction=0)
        return mean, (variance + eps).rsqrt()

    def batch_norm_gather_stats_with_counts(x: Tensor, *arguments: Any) -> Any:
        means, invstds, running_mean, running_var, momentum, eps, counts = arguments
        shares = counts / counts.sum()
        mean = shares @ means
        variance = shares @ (invstds**-2 - eps + (means - mean) ** 2)
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * counts.sum() / (counts.sum() - 1), momentum)
        return mean, (variance + eps).rsqrt()

    def batch_norm_elemt(x: Tensor, *arguments: Any) -> Tensor:
        weight, bias, mean, invstd = wide(*arguments[:4])
        return ((x - mean) * invstd * weight + bias).to(x.dtype)

    def batch_norm_backward_reduce(dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, *unused: Any) -> Any:
        sum_dy, sum_dy_xmu = dy.float().sum(axes), (dy * (x - mean[:, None, None])).sum(axes)
        return sum_dy, sum_dy_xmu, sum_dy_xmu * invstd, sum_dy.clone()

    def batch_norm_backward_elemt(dy: Tensor, x: Tensor, *arguments: Tensor) -> Tensor:
        mean, invstd, weight, sum_dy, sum_dy_xmu = wide(*arguments[:5])
        shared = (sum_dy + (x - mean) * invstd**2 * sum_dy_xmu) / arguments[5].sum()
        return (weight * invstd * (dy - shared)).to(x.dtype)

    library = torch.library.Library("aten", "IMPL")
    forward = (batch_norm_stats, batch_norm_gather_stats_with_counts, batch_norm_elemt)
    if device == "cpu":
        for op in (*forward, batch_norm_backward_reduce, batch_norm_backward_elemt):
            library.impl(op.__name__, op, "CPU")
    yield
