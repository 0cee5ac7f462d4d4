"""The dimensions that several families of probes share."""

from __future__ import annotations

from typing import TypeVar

from pydantic import Field

from gradlint.probes import Probe, size

T = TypeVar("T", int, float)


class Rows(Probe):
    rows: int = size(6, "Rows of the input.")
    columns: int = size(21, "Columns of the input.")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows, self.columns


class Maps(Probe):
    """The input is a batch of feature maps, of shape (batch, channels, *spatial)."""

    batch: int = size(2, "Samples in the batch.")
    channels: int = size(3, "Channels of the input.")

    @property
    def spatial(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        return self.batch, self.channels, *self.spatial


class Windows(Maps):
    """The op's options have a value for each spatial dimension, which a kernel may mix up."""

    uneven: bool = Field(False, description="Give the last dimension a larger window, stride or output than the rest.")

    def each(self, value: T, extra: T) -> tuple[T, ...]:
        """Returns `value` for each dimension. With `uneven`, it adds `extra` to the last."""
        last = len(self.spatial) - 1
        return tuple(value + extra if self.uneven and dim == last else value for dim in range(last + 1))


class Signals(Maps):
    length: int = size(13, "Length of the input.")

    @property
    def spatial(self) -> tuple[int, ...]:
        return (self.length,)


class Images(Maps):
    height: int = size(7, "Height of the input.")
    width: int = size(10, "Width of the input.")

    @property
    def spatial(self) -> tuple[int, ...]:
        return self.height, self.width


class Volumes(Images):
    depth: int = size(5, "Depth of the input.")

    @property
    def spatial(self) -> tuple[int, ...]:
        return self.depth, self.height, self.width


class AnyRank(Images):
    """The op has 1-d, 2-d and 3-d forms."""

    dims: int = Field(2, ge=1, le=3, description="Spatial dimensions: 1 is the width alone, and 3 adds the depth.")
    depth: int = Field(5, ge=1, description="Depth of the input, where dims is 3.")

    @property
    def spatial(self) -> tuple[int, ...]:
        return (self.depth, self.height, self.width)[-self.dims :]
