"""Interpolation, grid sampling and padding."""

from __future__ import annotations

from functools import partial
from math import log2, prod
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, model_validator

from gradlint.probes import Input, Workload, size
from gradlint.probes.shapes import AnyRank, Images, Windows

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from gradlint.call.draws import Shape


def interpolate(input: Tensor, **options: Any) -> Tensor:
    import torch.nn.functional as F

    return F.interpolate(input, **options)


def read_what_forward_reads(input: Tensor, **options: Any) -> Tensor:
    """Does nearest interpolation as a lookup. It interpolates pixel numbers to learn where each output is from."""
    import torch

    numbers = torch.arange(input.numel(), dtype=torch.float64).view(input.shape)
    return input.flatten()[interpolate(numbers, **options).long()]


def grid_sample(input: Tensor, grid: Tensor, **options: Any) -> Tensor:
    import torch.nn.functional as F

    return F.grid_sample(input, grid, **options)


def between_pixels(shape: Shape, generator: Generator, spans: tuple[int, ...]) -> Tensor:
    """Draws grid points, some outside the input, at pixel coordinates exact in float32 and far from whole or half."""
    import torch

    span = torch.tensor(spans, dtype=torch.float64).clamp(min=1)
    grid = (0.25 / 2 ** span.log2().ceil()).expand(shape)
    for _ in range(6):
        drawn = (torch.randint(-300, 300, shape, generator=generator) / 256).bfloat16().double()
        # Twice the pixel coordinate is drawn * span, plus a whole number.
        grid = torch.where(((drawn * span) % 1 - 0.5).abs() <= 0.3, drawn, grid)
    return grid


def pad(input: Tensor, **options: Any) -> Tensor:
    import torch.nn.functional as F

    return F.pad(input, **options)


# Kernels compute source coordinates in float32. Past this extent their rounding would be all that is measured.
LONGEST_INEXACT = 160


class Interpolate(AnyRank, Windows):
    """Interpolation, in each mode, up and down.

    The forward and the backward each work out which pixels an output reads, and at a fractional scale they can differ.
    """

    name = "interpolate"
    variants = (
        {"scale": 2.01, "batch": 1, "height": 70, "width": 90},
        {"scale": 0.617, "uneven": True},
        {"mode": "nearest-exact", "scale": 1.713},
        {"mode": "linear"},
        {"mode": "linear", "scale": 1.713, "align_corners": True},
        {"mode": "linear", "scale": 0.617, "by_size": True, "uneven": True},
        {"mode": "linear", "scale": 0.5, "antialias": True},
        {"mode": "linear", "scale": 0.5, "antialias": True, "width": 2},
        {"mode": "bicubic", "uneven": True},
        {"mode": "bicubic", "scale": 1.713, "align_corners": True},
        {"mode": "bicubic", "scale": 0.617, "antialias": True},
        {"mode": "area", "scale": 0.617},
        {"dims": 1, "scale": 1.713},
        {"dims": 1, "mode": "linear"},
        {"dims": 3},
        {"dims": 3, "mode": "linear"},
    )

    mode: Literal["nearest", "nearest-exact", "linear", "bicubic", "area"] = Field(
        "nearest", description="The method. linear is bilinear in 2-d and trilinear in 3-d."
    )
    scale: float = Field(2.0, gt=0, description="The scale factor.")
    by_size: bool = Field(False, description="Pass the output's size instead of the scale factor.")
    align_corners: bool = Field(False, description="Align the corner pixels' centres, for linear and bicubic.")
    antialias: bool = Field(False, description="Filter before sampling, for linear and bicubic in 2-d.")

    @property
    def scales(self) -> tuple[float, ...]:
        return self.each(self.scale, self.scale)

    @property
    def output(self) -> tuple[int, ...]:
        return tuple(int(extent * scale) for extent, scale in zip(self.spatial, self.scales, strict=True))

    @model_validator(mode="after")
    def _options_agree(self) -> Interpolate:
        if (self.align_corners or self.antialias) and self.mode not in ("linear", "bicubic"):
            raise ValueError("align_corners and antialias are for the modes linear and bicubic")
        if (self.antialias or self.mode == "bicubic") and self.dims != 2:
            raise ValueError("bicubic and antialias are for 2-d inputs")
        if min(self.output) < 1:
            raise ValueError("this scale leaves no output")
        exact = self.mode == "area" or (log2(self.scale).is_integer() and not (self.align_corners or self.by_size))
        if not exact and max(self.spatial) > LONGEST_INEXACT:
            raise ValueError(f"past {LONGEST_INEXACT} pixels, only a scale that is a power of 2 has exact coordinates")
        return self

    def workload(self) -> Workload:
        mode = ("linear", "bilinear", "trilinear")[self.dims - 1] if self.mode == "linear" else self.mode
        options: dict[str, Any] = {"size": self.output} if self.by_size else {"scale_factor": self.scales}
        if self.mode in ("linear", "bicubic"):
            options |= {"align_corners": self.align_corners, "antialias": self.antialias}
        return Workload(
            interpolate,
            {"input": Input(self.shape)},
            {"mode": mode, **options},
            reference=read_what_forward_reads if "nearest" in mode else None,
            scratch=self.batch * self.channels * prod(self.output),
        )


class GridSample(Images):
    """Sampling at given points, with gradients for the image and for the points."""

    name = "grid_sample"
    variants = (
        {"align_corners": True},
        {"padding_mode": "border"},
        {"padding_mode": "reflection", "align_corners": True},
        {"mode": "nearest"},
        {"mode": "bicubic"},
        {"depth": 5},
    )

    height: int = size(7, "Height of the input.", most=8192)
    width: int = size(10, "Width of the input.", most=8192)
    points: int = size(6, "Points in each of the grid's four rows.")
    depth: int = Field(0, ge=0, le=8192, description="Depth of the input, or 0 for an image.")
    mode: Literal["bilinear", "nearest", "bicubic"] = Field("bilinear", description="The method.")
    padding_mode: Literal["zeros", "border", "reflection"] = Field("zeros", description="What lies outside.")
    align_corners: bool = Field(False, description="±1 is the centre of a corner pixel rather than its edge.")

    @model_validator(mode="after")
    def _bicubic_is_planar(self) -> GridSample:
        if self.mode == "bicubic" and self.depth:
            raise ValueError("bicubic is for 2-d inputs")
        return self

    def workload(self) -> Workload:
        spatial = (self.depth, *self.spatial) if self.depth else self.spatial
        spans = tuple(extent - self.align_corners for extent in reversed(spatial))
        grid = (self.batch, *((2, 2) if self.depth else (4,)), self.points, len(spatial))
        inputs = {
            "input": Input((self.batch, self.channels, *spatial)),
            "grid": Input(grid, partial(between_pixels, spans=spans), grad=self.mode != "nearest"),
        }
        options = self.model_dump(include={"mode", "padding_mode", "align_corners"})
        return Workload(grid_sample, inputs, options, scratch=self.channels * prod(grid[:-1]))


class Pad(AnyRank):
    """Padding, in each mode, by different amounts on each side. The backward folds the border into the input."""

    name = "pad"
    variants = (
        {"mode": "replicate"},
        {"mode": "circular"},
        {"mode": "constant"},
        {"before": -1},
        {"dims": 1},
        {"dims": 3},
        {"dims": 1, "mode": "replicate"},
        {"dims": 3, "mode": "replicate"},
    )

    mode: Literal["reflect", "replicate", "circular", "constant"] = Field("reflect", description="What is added.")
    before: int = Field(1, description="Added at the start of each dimension. A negative amount crops.")
    after: int = Field(2, ge=0, description="Added at the end of each dimension.")

    @model_validator(mode="after")
    def _input_is_large_enough(self) -> Pad:
        copied = max(self.before, self.after) if self.mode in ("reflect", "circular") else 0
        if min(self.spatial) + min(self.before, 0) <= copied:
            raise ValueError("the input is too small for this padding")
        return self

    def workload(self) -> Workload:
        options = {"pad": (self.before, self.after) * self.dims, "mode": self.mode}
        padded = self.batch * self.channels * prod(extent + self.before + self.after for extent in self.spatial)
        return Workload(pad, {"input": Input(self.shape)}, options, scratch=max(padded - prod(self.shape), 0))
