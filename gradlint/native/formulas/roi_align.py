"""RoIAlign, a chunk of RoIs at a time.

Bilinear weights split by axis. Along each, a bin has a list of taps, and a tap is a pixel with a weight. A bin's value
is the sum, over every pair of a row tap and a column tap, of that pixel times the two weights.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradlint.native.formats import accumulator
from gradlint.native.formulas.chunks import chunks, joined


@dataclass(frozen=True)
class Axis:
    """Where the RoIs sample one axis of the map. Each tensor is [RoIs, 1, 1], to broadcast over bins and samples."""

    start: Tensor
    length: Tensor
    # This is the number of samples in a bin, of which at most `samples` can be on the map.
    grid: Tensor
    samples: int
    is_adaptive: bool
    size: int
    bins: int

    @property
    def band(self) -> int:
        """Returns how many neighbouring pixels hold a bin's taps. Adaptive samples are at most a pixel apart."""
        return min(self.samples + 2, self.size) if self.is_adaptive else self.size

    def taps(self, chunk: slice, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Returns the pixels and the weights of these RoIs' taps, as [RoIs, bins, taps]."""
        start, length, grid = self.start[chunk], self.length[chunk], self.grid[chunk]
        first = torch.arange(self.bins, dtype=grid.dtype, device=grid.device)[:, None] * grid
        last = first + grid
        if self.is_adaptive:  # a RoI may be far larger than the map
            first = first.maximum(((-1 - start) * (self.bins * grid) / length).floor() - 2)
        sample = first + torch.arange(self.samples, dtype=grid.dtype, device=grid.device)
        # Dividing last keeps a sample exact where it can be, as on the map's very edge.
        at = start + (sample + 0.5) * length / (self.bins * grid)
        is_dropped = ~(sample < last) | (at < -1) | (at > self.size)
        # A sample at NaN gives the first pixels a weight of NaN.
        inside = at.nan_to_num(0).clamp(0, self.size - 1)
        under = inside.floor()
        fraction = torch.where(at.isnan(), at, inside - under)
        pixels = torch.cat([under, under + 1], 2).long().clamp(max=self.size - 1)
        weights = torch.cat([(share / grid).masked_fill(is_dropped, 0) for share in (1 - fraction, fraction)], 2)
        if self.band >= 2 * self.samples:
            return pixels, weights.to(dtype)
        # The samples share pixels, so a tap for each pixel of the band makes fewer.
        begin = pixels[:, :, :1].clamp(max=self.size - self.band)
        places = (pixels - begin).clamp(0, self.band - 1)
        merged = weights.new_zeros(len(weights), self.bins, self.band).scatter_add_(2, places, weights)
        return begin + torch.arange(self.band, device=begin.device), merged.to(dtype)


@dataclass(frozen=True)
class Sampling:
    images: Tensor
    rows: Axis
    columns: Axis

    def chunks(self, channels: int) -> list[slice]:
        rows, columns = self.rows, self.columns
        gathered = channels * rows.bins * columns.bins * min(columns.band, 2 * columns.samples)
        return chunks(len(self.images), gathered + 2 * (rows.bins * rows.samples + columns.bins * columns.samples))

    def terms(self, chunk: slice, dtype: torch.dtype) -> Iterator[tuple[tuple[Tensor, ...], Tensor, Tensor]]:
        """Yields, for each row tap, the image, row and column of its pixels, their weights, and which to leave out.

        They broadcast to [RoIs, pooled height, pooled width, column taps], and the last two also over channels.
        """
        (ys, wys), (xs, wxs) = self.rows.taps(chunk, dtype), self.columns.taps(chunk, dtype)
        image, x, wx = self.images[chunk, None, None, None], xs[:, None], wxs[:, None, :, :, None]
        for tap in range(ys.shape[2]):
            y, wy = ys[:, :, tap, None, None], wys[:, :, tap, None, None, None]
            # A pixel of no weight must not spread an Inf or a NaN.
            yield (image, y, x), wy * wx, (wy == 0) | (wx == 0)


def sampling(boxes: Tensor, sizes: tuple[int, ...], scale: float, sampling_ratio: int, aligned: bool) -> Sampling:
    """Returns where the RoIs sample the map. With an adaptive grid, the host waits for the largest one's size."""
    corners = (boxes[:, 1:] * scale - (0.5 if aligned else 0))[:, :, None, None]
    _, _, height, width, pooled_height, pooled_width = sizes
    axes = []
    for column, size, bins in ((1, height, pooled_height), (0, width, pooled_width)):
        start, length = corners[:, column], corners[:, column + 2] - corners[:, column]
        if not aligned:
            length = length.masked_fill(length < 1, 1)
        if sampling_ratio > 0:
            grid = torch.full_like(length, sampling_ratio)
        else:  # like torchvision's, an adaptive grid has no samples if their number is NaN or overflows 32 bits
            grid = torch.where((length > 0) & (length <= 2**31) & (bins > 0), _bin_lengths(length, bins).ceil(), 0)
        axes.append(Axis(start, length, grid, max(sampling_ratio, 1), sampling_ratio <= 0, size, bins))
    if sampling_ratio <= 0 and len(boxes):
        largest = torch.stack([axis.grid.max() for axis in axes]).tolist()
        # Where a bin has several samples they are over half a pixel apart, which limits those on the map.
        counts = [min(max(int(grid), 1), 2 * axis.size + 8) for axis, grid in zip(axes, largest, strict=True)]
        axes = [replace(axis, samples=count) for axis, count in zip(axes, counts, strict=True)]
    return Sampling(boxes[:, 0].long(), *axes)


def roi_align(input: Tensor, where: Sampling) -> Tensor:
    wide, channels_last, pieces = accumulator(input.dtype), input.permute(0, 2, 3, 1), []
    for chunk in where.chunks(input.shape[1]):
        shape = (chunk.stop - chunk.start, where.rows.bins, where.columns.bins, input.shape[1])
        sums = input.new_zeros(shape, dtype=wide)
        for pixels, weights, is_unused in where.terms(chunk, wide):
            sums += (channels_last[pixels].to(wide) * weights).masked_fill_(is_unused, 0).sum(3)
        pieces.append(sums.to(input.dtype).permute(0, 3, 1, 2).contiguous())
    return joined(pieces)


def roi_align_backward(grad: Tensor, where: Sampling, images: int) -> Tensor:
    wide, channels, height, width = accumulator(grad.dtype), grad.shape[1], where.rows.size, where.columns.size
    sums = grad.new_zeros(images * height * width, channels, dtype=wide)
    for chunk in where.chunks(channels):
        dy = grad[chunk].permute(0, 2, 3, 1).contiguous().to(wide).unsqueeze(3)
        for (image, y, x), weights, is_unused in where.terms(chunk, wide):
            shares = (dy * weights).masked_fill_(is_unused, 0)
            sums.index_add_(0, ((image * height + y) * width + x).flatten(), shares.flatten(0, 3))
    return sums.to(grad.dtype).view(images, height, width, channels).permute(0, 3, 1, 2).contiguous()


def _bin_lengths(length: Tensor, bins: int) -> Tensor:
    # A GPU multiplies by the reciprocal of a Python number, which could turn an exact 3 into a grid of 4.
    return length / torch.full_like(length, bins)
