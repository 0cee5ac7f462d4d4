"""RoIAlign."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from pydantic import Field

from gradlint.probes import Input, Probe, Workload, draws, size
from gradlint.probes.availability import torchvision_present

if TYPE_CHECKING:
    from torch import Generator, Tensor

SPATIAL_SCALE = 0.25


def boxes(
    shape: tuple[int, ...], generator: Generator, features: tuple[int, ...], bins: int, sampling_ratio: int
) -> Tensor:
    """Draws RoIs whose samples fall on eighths of a pixel, where float16 is exact. Some overhang the feature map."""
    import torch

    count, (images, _, height, width) = shape[0], features
    # In quarter pixels, which is the unit of a RoI at a spatial scale of 1/4.
    choices = torch.tensor([1, 2, 3, 4]) * sampling_ratio if sampling_ratio > 0 else torch.tensor([2, 4, 6, 8, 12])
    lengths = bins * choices[torch.randint(len(choices), (count, 2), generator=generator)]
    room = 4 * torch.tensor([width, height]) - lengths + 16
    starts = (torch.rand(count, 2, generator=generator) * room).floor() - 8
    return torch.cat([torch.randint(images, (count, 1), generator=generator), starts, starts + lengths], 1)


def kernel(input: Tensor, rois: Tensor, output_size: int, sampling_ratio: int, aligned: bool) -> Tensor:
    from torchvision.ops import roi_align

    return roi_align(input, rois.to(input.dtype), output_size, SPATIAL_SCALE, sampling_ratio, aligned)


def bilinear_weights(edges: Tensor, pixels: int, bins: int, sampling_ratio: int, aligned: bool) -> Tensor:
    """Returns the share of each pixel along one axis in each bin's average, as [RoIs, bins, pixels]."""
    import torch

    def counting(stop: int) -> Tensor:
        return torch.arange(stop, dtype=edges.dtype, device=edges.device)

    start, end = (edges * SPATIAL_SCALE - 0.5 * aligned)[:, :, None, None].unbind(1)
    bin_size = (end - start if aligned else (end - start).clamp(min=1)) / bins
    samples = torch.full_like(bin_size, sampling_ratio) if sampling_ratio > 0 else bin_size.ceil()
    sample = counting(int(samples.max().clamp(min=1)))
    points = start + counting(bins)[:, None] * bin_size + (sample + 0.5) * bin_size / samples.clamp(min=1)
    counted = (sample < samples) & (points >= -1) & (points <= pixels)
    shares = (1 - (points.clamp(0, pixels - 1)[..., None] - counting(pixels)).abs()).clamp(min=0)
    return (shares * counted[..., None]).sum(2) / samples.clamp(min=1)


def composed(input: Tensor, rois: Tensor, output_size: int, sampling_ratio: int, aligned: bool) -> Tensor:
    import torch

    images, _, height, width = input.shape
    rows = bilinear_weights(rois[:, 2::2], height, output_size, sampling_ratio, aligned)
    columns = bilinear_weights(rois[:, 1::2], width, output_size, sampling_ratio, aligned)
    in_image = rois[:, :1] == torch.arange(images, device=rois.device)
    rows = rows[:, :, None, :] * in_image[:, None, :, None]
    strips = torch.einsum("kpnh,nchw->kcpw", rows.to(input.dtype), input)
    return torch.einsum("kcpw,kqw->kcpq", strips, columns.to(input.dtype))


def fixed(input: Tensor, rois: Tensor, output_size: int, sampling_ratio: int, aligned: bool) -> Tensor:
    from gradlint import ops

    return ops.roi_align(input, rois, output_size, SPATIAL_SCALE, sampling_ratio, aligned)


class RoiAlign(Probe):
    """RoIAlign, as torchvision's kernel and as a composition of plain torch ops.

    Many overlapping RoIs add into the same pixels. A kernel that divides that work wrongly adds some of it many times
    over, and is still right with the two or three RoIs of a unit test.
    """

    name = "roi_align"
    cure = "roi_align"
    targets = ("torchvision", "composed")
    variants = ({"rois": 2}, {"rois": 24, "sampling_ratio": 0}, {"rois": 24, "aligned": False})

    rois: int = size(512, "Regions of interest.")
    channels: int = size(4, "Channels of the feature map.")
    # Past 240 pixels, float16 cannot hold the sample points.
    feature_size: int = size(
        16, "Height of the feature map. It is 3 pixels wider, so that swapped axes show.", most=240
    )
    output_size: int = size(7, "Bins along each side of a RoI.", most=32)
    images: int = size(2, "Feature maps in the batch.", most=256)
    sampling_ratio: int = Field(2, ge=-1, le=4, description="Samples along each side of a bin; 0 or -1 is adaptive.")
    aligned: bool = Field(True, description="Shift the RoIs by half a pixel.")

    def workload(self) -> Workload:
        height, width, bins = self.feature_size, self.feature_size + 3, self.output_size
        features = (self.images, self.channels, height, width)
        rois = partial(boxes, features=features, bins=bins, sampling_ratio=self.sampling_ratio)
        native = self.target == "torchvision"
        # torchvision takes RoIs in the dtype of the features.
        declared = Input((self.rois, 5), rois, None if native else "float32", grad=False)
        strips = 0 if native else self.rois * bins * ((self.channels + 4) * width + self.images * height) // 4
        return Workload(
            kernel if native else composed,
            {"input": Input(features), "rois": declared},
            {"output_size": bins, "sampling_ratio": self.sampling_ratio, "aligned": self.aligned},
            # With a mean, the ratio of a kernel that repeats work is the average number of repeats.
            grad_output=Input(draw=partial(draws.normal, mean=1.0)),
            reference=composed,
            fixed=fixed,
            scratch=self.rois * self.channels * bins**2 + strips,
            prepare=torchvision_present if native else None,
        )
