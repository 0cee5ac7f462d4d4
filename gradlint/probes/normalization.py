"""Normalisation layers other than layer norm."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import TYPE_CHECKING

from pydantic import Field, model_validator

from gradlint.probes import Input, Workload, draws, size
from gradlint.probes.shapes import AnyRank, Rows

if TYPE_CHECKING:
    from torch import Tensor


def batch_norm(
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    training: bool,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    import torch.nn.functional as F

    return F.batch_norm(input, running_mean.clone(), running_var.clone(), weight, bias, training)


def group_norm(input: Tensor, groups: int, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    import torch.nn.functional as F

    return F.group_norm(input, groups, weight, bias)


def instance_norm(input: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    import torch.nn.functional as F

    return F.instance_norm(input, weight=weight, bias=bias)


def rms_norm(input: Tensor, weight: Tensor | None = None) -> Tensor:
    import torch.nn.functional as F

    return F.rms_norm(input, input.shape[-1:], weight, eps=1e-6)


# Over two values the output is ±1 whatever the input, so the gradient is all cancellation.
FEWEST_VALUES = 4


class Normalization(AnyRank):
    affine: bool = Field(True, description="Scale by a weight and add a bias.")

    @property
    def values(self) -> int:
        """How many values each mean is taken over."""
        return prod(self.spatial)

    @model_validator(mode="after")
    def _has_enough_values(self) -> Normalization:
        if self.values < FEWEST_VALUES:
            raise ValueError(f"each mean needs at least {FEWEST_VALUES} values")
        return self

    def inputs(self, channels: int) -> dict[str, Input]:
        parameter = Input((channels,), weight=True)
        affine = {"weight": parameter, "bias": parameter} if self.affine else {}
        return {"input": Input((self.batch, channels, *self.spatial)), **affine}


def _with_running_statistics(inputs: dict[str, Input], training: bool) -> Workload:
    running = Input(inputs["input"].shape[1:2], partial(draws.uniform, low=0.5, high=1.5), grad=False, weight=True)
    return Workload(batch_norm, inputs | {"running_mean": running, "running_var": running}, {"training": training})


class BatchNorm(Normalization):
    """Batch norm, in training and with frozen statistics.

    Channels-last inputs have kernels of their own, and every sum runs over the whole batch.
    """

    name = "batch_norm"
    variants = (
        {"training": False},
        {"affine": False},
        {"dims": 1},
        {"dims": 3},
        {"batch": 12, "height": 1, "width": 1},
    )

    training: bool = Field(True, description="Use the batch's statistics rather than the running ones.")

    @property
    def values(self) -> int:
        return self.batch * prod(self.spatial)

    def workload(self) -> Workload:
        return _with_running_statistics(self.inputs(self.channels), self.training)


class BatchNorm1d(Rows):
    """Batch norm of a batch of vectors, as in an MLP. With no spatial dimension it takes another kernel."""

    name = "batch_norm_1d"
    variants = ({"training": False},)

    rows: int = size(12, "Samples in the batch.", least=FEWEST_VALUES)
    training: bool = Field(True, description="Use the batch's statistics rather than the running ones.")

    def workload(self) -> Workload:
        parameter = Input((self.columns,), weight=True)
        inputs = {"input": Input(self.shape), "weight": parameter, "bias": parameter}
        return _with_running_statistics(inputs, self.training)


class GroupNorm(Normalization):
    """Group norm. GPU kernels change algorithm past 128 samples."""

    name = "group_norm"
    variants = (
        {"affine": False},
        {"dims": 1},
        {"groups": 1},
        {"height": 1, "width": 1, "channels": 8},
        {"height": 64, "width": 64, "channels": 4, "batch": 1},
    )

    channels: int = size(3, "Channels in each group.")
    groups: int = size(2, "Groups.")

    @property
    def values(self) -> int:
        return self.channels * prod(self.spatial)

    def workload(self) -> Workload:
        return Workload(group_norm, self.inputs(self.groups * self.channels), {"groups": self.groups})


class InstanceNorm(Normalization):
    """Instance norm."""

    name = "instance_norm"
    variants = ({"affine": False}, {"batch": 1}, {"dims": 1}, {"dims": 3})

    def workload(self) -> Workload:
        return Workload(instance_norm, self.inputs(self.channels))


class RmsNorm(Rows):
    """RMS norm. The weight gradient sums over every row."""

    name = "rms_norm"
    variants = ({"affine": False}, {"rows": 1024})

    columns: int = size(21, "Features in each row.", least=FEWEST_VALUES)
    affine: bool = Field(True, description="Scale by a weight.")

    def workload(self) -> Workload:
        affine = {"weight": Input((self.columns,), weight=True)} if self.affine else {}
        return Workload(rms_norm, {"input": Input(self.shape), **affine})
