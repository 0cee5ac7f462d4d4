"""torchvision's detection ops, other than roi_align."""

from __future__ import annotations

from functools import partial
from math import log2, prod
from typing import TYPE_CHECKING, Any

from pydantic import Field, model_validator

from gradlint.probes import Input, Workload, draws, kinks, size
from gradlint.probes.availability import torchvision_present
from gradlint.probes.shapes import Images

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from gradlint.call.draws import Shape


def pool_regions(input: Tensor, boxes: Tensor, function: str, **options: Any) -> Tensor:
    import torchvision

    return getattr(torchvision.ops, function)(input, boxes, **options)


def regions(shape: Shape, generator: Generator, batch: int, height: int, width: int, scale: float) -> Tensor:
    """Draws rows of (sample, x1, y1, x2, y2), with corners on whole pixels of the feature map."""
    import torch

    sample = torch.randint(batch, (shape[0], 1), generator=generator)
    last = torch.tensor([width - 1, height - 1])
    near = (torch.rand(shape[0], 2, generator=generator) * last).floor()
    far = near + 1 + (torch.rand(shape[0], 2, generator=generator) * (last - near)).floor()
    return torch.cat([sample, near / scale, far / scale], 1)


def deform_conv2d(input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor, **options: Any) -> Tensor:
    import torchvision

    return torchvision.ops.deform_conv2d(input, offset, weight, bias, **options)


class Regions(Images):
    variants = ({"rois": 512}, {"output_size": 4, "spatial_scale": 0.25})

    # A sample's number and a box's corners are held in the input's dtype, where they must be exact.
    batch: int = size(2, "Samples in the batch.", most=256)
    height: int = size(7, "Height of the feature map.", least=2, most=kinks.PERIODS[2])
    width: int = size(10, "Width of the feature map.", least=2, most=kinks.PERIODS[2])
    rois: int = size(9, "Regions of interest.", most=32768)
    output_size: int = Field(2, ge=1, le=8, description="Bins on each side of a region.")
    spatial_scale: float = Field(1.0, ge=1 / 32, le=1, description="Size of the feature map over that of the image.")

    @model_validator(mode="after")
    def _bins_are_exact(self) -> Regions:
        if not (log2(self.output_size).is_integer() and log2(self.spatial_scale).is_integer()):
            raise ValueError("output_size and spatial_scale must be powers of 2, so that the bins' edges are exact")
        return self

    def pooled(self, input: Input, **options: int) -> Workload:
        draw = partial(regions, batch=self.batch, height=self.height, width=self.width, scale=self.spatial_scale)
        return Workload(
            pool_regions,
            {"input": input, "boxes": Input((self.rois, 5), draw, grad=False)},
            {"function": self.name, **self.model_dump(include={"output_size", "spatial_scale"}), **options},
            scratch=self.rois * self.channels * self.output_size**2,
            prepare=torchvision_present,
        )

    @property
    def score_maps(self) -> Input:
        """Position-sensitive ops read each bin from a channel of its own."""
        return Input((self.batch, self.channels * self.output_size**2, *self.spatial))


class RoiPool(Regions):
    """Max pooling over regions that overlap, so that many work items add to one pixel."""

    name = "roi_pool"

    def workload(self) -> Workload:
        return self.pooled(Input(self.shape, partial(kinks.distinct, period=kinks.PERIODS[2])))


class PsRoiPool(Regions):
    """Position-sensitive average pooling over regions that overlap."""

    name = "ps_roi_pool"

    def workload(self) -> Workload:
        return self.pooled(self.score_maps)


class PsRoiAlign(Regions):
    """Position-sensitive RoI align over regions that overlap."""

    name = "ps_roi_align"

    def workload(self) -> Workload:
        return self.pooled(self.score_maps, sampling_ratio=2)


class DeformConv2d(Images):
    """Deformable convolution, with offsets that fall between pixels."""

    name = "deform_conv2d"
    variants = ({"modulated": True}, {"stride": 2, "dilation": 2}, {"groups": 2, "modulated": True})

    # Float16 holds sixteenths of a pixel only below 128.
    height: int = size(5, "Height of the input.", most=100)
    width: int = size(6, "Width of the input.", most=100)
    channels: int = size(3, "Input channels in each group.")
    out_channels: int = size(4, "Output channels in each group.")
    groups: int = Field(1, ge=1, description="Groups, of the weight and of the offsets.")
    stride: int = Field(1, ge=1, description="Stride.")
    dilation: int = Field(1, ge=1, le=8, description="Spacing of the 3 × 3 kernel's taps.")
    modulated: bool = Field(False, description="Scale each tap by a mask, as version 2 does.")

    def workload(self) -> Workload:
        output = tuple((extent - 1) // self.stride + 1 for extent in self.spatial)
        taps, filters = 9 * self.groups, self.groups * self.out_channels
        inputs = {
            "input": Input((self.batch, self.groups * self.channels, *self.spatial)),
            "offset": Input((self.batch, 2 * taps, *output), kinks.off_integers),
            # Not marked as weights: on a CPU, autocast does not cast for this op, which refuses mixed dtypes.
            "weight": Input((filters, self.channels, 3, 3)),
            "bias": Input((filters,)),
        }
        if self.modulated:
            inputs["mask"] = Input((self.batch, taps, *output), draws.uniform)
        options = {"stride": self.stride, "padding": self.dilation, "dilation": self.dilation}
        scratch = self.batch * (taps * self.channels + filters) * prod(output)
        return Workload(deform_conv2d, inputs, options, scratch=scratch, prepare=torchvision_present)
