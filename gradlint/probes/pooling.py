"""Pooling."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import Any

from pydantic import Field, model_validator

from gradlint.probes import Input, Workload, draws, kinks
from gradlint.probes.functional import functional
from gradlint.probes.shapes import AnyRank, Windows


class Pool(AnyRank, Windows):
    def pooled(self, scratch: int = 0, **options: Any) -> Workload:
        draw: Any = draws.normal
        if "max" in self.name:
            draw = partial(kinks.distinct, period=kinks.PERIODS[self.dims])
        options["function"] = f"{self.name}{self.dims}d"
        return Workload(functional, {"input": Input(self.shape, draw)}, options, scratch=scratch)

    def refuse_ties(self, window: int) -> None:
        if window > kinks.PERIODS[self.dims]:
            raise ValueError(f"a window over {kinks.PERIODS[self.dims]} wide would hold equal values")


class Sliding(Pool):
    kernel_size: int = Field(3, ge=1, description="Side of the window.")
    stride: int = Field(2, ge=1, description="Stride.")
    padding: int = Field(1, ge=0, description="Padding on each side.")
    ceil_mode: bool = Field(False, description="Keep a last window that overhangs the input.")

    @model_validator(mode="after")
    def _window_fits(self) -> Sliding:
        if 2 * self.padding > self.kernel_size:
            raise ValueError("the padding is at most half the kernel")
        # 3-d average pooling does not count the padding towards this.
        if min(self.spatial) + (2 * self.padding if self.dims < 3 else 0) < self.kernel_size + self.uneven:
            raise ValueError("the window is larger than the input")
        return self

    @property
    def window(self) -> dict[str, Any]:
        sides = {"kernel_size": self.each(self.kernel_size, 1), "stride": self.each(self.stride, 1)}
        return {**sides, "padding": self.padding, "ceil_mode": self.ceil_mode}


class MaxPool(Sliding):
    """Max pooling, on inputs with no ties. Windows that overlap add their gradients."""

    name = "max_pool"
    variants = (
        {"kernel_size": 2, "padding": 0},
        {"stride": 1},
        {"stride": 3, "padding": 0, "ceil_mode": True},
        {"dilation": 2},
        {"uneven": True},
        {"dims": 1},
        {"dims": 3},
    )

    dilation: int = Field(1, ge=1, description="Spacing of the window's taps.")

    @model_validator(mode="after")
    def _dilated_window_fits(self) -> MaxPool:
        reach = self.dilation * (self.kernel_size + self.uneven - 1) + 1
        self.refuse_ties(reach)
        if min(self.spatial) + 2 * self.padding < reach:
            raise ValueError("the dilated window is larger than the input")
        return self

    def workload(self) -> Workload:
        return self.pooled(dilation=self.dilation, **self.window)


class AvgPool(Sliding):
    """Average pooling. What a window at the edge divides by depends on three options."""

    name = "avg_pool"
    variants = (
        {"kernel_size": 2, "padding": 0},
        {"stride": 3, "padding": 0, "ceil_mode": True},
        {"ceil_mode": True},
        {"stride": 1, "count_include_pad": False},
        {"divisor_override": 5},
        {"uneven": True},
        {"dims": 1, "ceil_mode": True},
        {"dims": 3, "ceil_mode": True, "count_include_pad": False},
    )

    count_include_pad: bool = Field(True, description="Count the padding in each average.")
    divisor_override: int = Field(0, ge=0, description="What to divide by, or 0 for the size of the window.")

    @model_validator(mode="after")
    def _divisor_is_allowed(self) -> AvgPool:
        if self.divisor_override and self.dims == 1:
            raise ValueError("1-d pooling has no divisor_override")
        return self

    def workload(self) -> Workload:
        divisor = {"divisor_override": self.divisor_override} if self.divisor_override else {}
        return self.pooled(count_include_pad=self.count_include_pad, **self.window, **divisor)


class Adaptive(Pool):
    variants = ({"output_size": 1}, {"output_size": 12}, {"uneven": True}, {"dims": 1}, {"dims": 3})

    output_size: int = Field(3, ge=1, description="Each side of the output.")

    def workload(self) -> Workload:
        output = self.each(self.output_size, 1)
        return self.pooled(self.batch * self.channels * prod(output), output_size=output)


class AdaptiveAvgPool(Adaptive):
    """Average pooling to a given size, with windows that are uneven and overlap."""

    name = "adaptive_avg_pool"


class AdaptiveMaxPool(Adaptive):
    """Max pooling to a given size, on inputs with no ties."""

    name = "adaptive_max_pool"

    @model_validator(mode="after")
    def _has_no_ties(self) -> AdaptiveMaxPool:
        self.refuse_ties(max(self.spatial) // self.output_size + 2)
        return self
