"""Convolutions."""

from __future__ import annotations

from math import prod
from typing import Any, ClassVar

from pydantic import Field, model_validator

from gradlint.probes import Input, Workload, size
from gradlint.probes.functional import functional
from gradlint.probes.shapes import AnyRank, Images, Signals, Volumes, Windows


class Convolution(Windows):
    tf32_kind = "conv"

    kernel_size: int = Field(3, ge=1, description="Side of the kernel.")
    stride: int = Field(1, ge=1, description="Stride.")
    padding: int = Field(1, ge=0, description="Zeros added to each side.")
    dilation: int = Field(1, ge=1, description="Spacing of the kernel's taps.")
    bias: bool = Field(True, description="Add a bias.")

    @property
    def window(self) -> tuple[tuple[int, ...], ...]:
        """The kernel, stride and padding along each dimension."""
        return self.each(self.kernel_size, 2), self.each(self.stride, 1), self.each(self.padding, 1)

    @property
    def output(self) -> list[int]:
        sides = zip(self.spatial, *self.window, strict=True)
        return [
            (n + 2 * padding - self.dilation * (kernel - 1) - 1) // stride + 1 for n, kernel, stride, padding in sides
        ]

    @model_validator(mode="after")
    def _has_an_output(self) -> Convolution:
        if min(self.output) < 1:
            raise ValueError("the kernel, padding and input size leave no output")
        return self

    def convolution(self, filters: int, groups: int = 1, transposed: bool = False, **options: Any) -> Workload:
        """Returns the workload. `self.channels` and `filters` count the channels of one group."""
        dims = len(self.spatial)
        kernel, stride, padding = self.window
        mixing = (groups * self.channels, filters) if transposed else (groups * filters, self.channels)
        inputs = {
            "input": Input((self.batch, groups * self.channels, *self.spatial)),
            "weight": Input((*mixing, *kernel), weight=True),
        }
        if self.bias:
            inputs["bias"] = Input((groups * filters,), weight=True)
        function = f"conv_transpose{dims}d" if transposed else f"conv{dims}d"
        options |= {"stride": stride, "padding": padding, "dilation": self.dilation, "groups": groups}
        scratch = self.batch * groups * filters * prod(self.output)
        return Workload(functional, inputs, {"function": function, **options}, scratch=scratch)


class Dense(Convolution):
    variants: ClassVar[tuple[dict[str, Any], ...]] = (
        {"stride": 2, "bias": False},
        {"kernel_size": 1, "padding": 0},
        {"kernel_size": 5, "stride": 3},
        {"uneven": True},
        {"dilation": 2, "padding": 2},
        {"kernel_size": 2, "stride": 2, "padding": 0},
    )

    out_channels: int = size(4, "Channels of the output.")

    def workload(self) -> Workload:
        return self.convolution(self.out_channels)


class Conv1d(Dense, Signals):
    """1-d convolution."""

    name = "conv1d"


class Conv2d(Dense, Images):
    """2-d convolution.

    Libraries choose among many algorithms by shape, stride, layout and dtype, and separately for each gradient.
    """

    name = "conv2d"
    variants = (
        *Dense.variants,
        {"kernel_size": 7, "stride": 2, "padding": 3},
        # Some of the kernel's taps meet nothing but padding, and oneDNN's bfloat16 kernels have left those unwritten.
        {"kernel_size": 7, "stride": 2, "padding": 3, "channels": 16, "width": 1, "dtype": "bfloat16"},
        {"channels": 32, "out_channels": 16},
    )


class Conv3d(Dense, Volumes):
    """3-d convolution."""

    name = "conv3d"


class GroupedConv(Convolution, AnyRank):
    """Convolution in groups of channels."""

    name = "grouped_conv"
    variants = (
        {"stride": 2, "bias": False},
        {"dilation": 2, "padding": 2},
        {"kernel_size": 1, "padding": 0},
        {"uneven": True},
        {"dims": 1},
        {"dims": 3, "stride": 2},
    )

    channels: int = size(3, "Input channels in each group.")
    out_channels: int = size(4, "Output channels in each group.")
    groups: int = size(2, "Groups.", least=2, most=8192)

    def workload(self) -> Workload:
        return self.convolution(self.out_channels, self.groups)


class DepthwiseConv(Convolution, AnyRank):
    """Depthwise convolution, with one group for each channel.

    It has kernels of its own, which work on blocks of channels, so a count that is not a whole block matters.
    """

    name = "depthwise_conv"
    variants = (
        {"stride": 2, "groups": 24, "bias": False},
        {"kernel_size": 7, "padding": 3},
        {"dilation": 2, "padding": 2},
        {"multiplier": 2, "uneven": True},
        {"dims": 1, "kernel_size": 4, "padding": 3},
        {"dims": 3},
    )

    channels: int = Field(1, ge=1, le=1, description="Input channels in each group.")
    groups: int = size(5, "Groups, one for each input channel.", most=8192)
    multiplier: int = Field(1, ge=1, description="Output channels for each input channel.")

    def workload(self) -> Workload:
        return self.convolution(self.multiplier, self.groups)


class ConvTranspose(Convolution, AnyRank):
    """Transposed convolution."""

    name = "conv_transpose"
    variants = (
        {"stride": 2, "output_padding": 1},
        {"kernel_size": 4, "stride": 2, "bias": False},
        {"dilation": 2},
        {"groups": 2, "uneven": True},
        {"dims": 1, "stride": 3},
        {"dims": 3, "kernel_size": 2, "stride": 2, "padding": 0},
    )

    out_channels: int = size(4, "Output channels in each group.")
    groups: int = Field(1, ge=1, description="Groups.")
    output_padding: int = Field(0, ge=0, description="Extra output at the end of each dimension.")

    @property
    def output(self) -> list[int]:
        return [
            (n - 1) * stride - 2 * padding + self.dilation * (kernel - 1) + self.output_padding + 1
            for n, kernel, stride, padding in zip(self.spatial, *self.window, strict=True)
        ]

    @model_validator(mode="after")
    def _output_padding_fits(self) -> ConvTranspose:
        if self.output_padding >= self.stride:
            raise ValueError("output_padding must be less than the stride")
        return self

    def workload(self) -> Workload:
        return self.convolution(self.out_channels, self.groups, transposed=True, output_padding=self.output_padding)
