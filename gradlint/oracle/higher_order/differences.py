"""Holds a tangent against differences of the forward, element by element."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from gradlint.call.replay import Named
from gradlint.oracle import constants
from gradlint.oracle.chunks import joint_norm

# Takes float64 values for the inputs that move, and returns the outputs.
Forward = Callable[[Named], Named]

# An element is smooth if the differences' own error is under a share of its slope, or of a typical one. The share is
# this many steps, within these bounds.
_SMOOTH_STEPS, _SMOOTH = 50, (1e-3, 0.05)
# A gap convicts if it is this many times the differences' own error.
_CONVICTS = 4.0
_FAR = 2.7


def _rms(tensor: Tensor) -> float:
    return joint_norm([tensor]) / math.sqrt(tensor.numel() or 1)


@dataclass(frozen=True)
class Slope:
    """The slope of each element of one output, its own error, and the part of that which is the forward's roundoff."""

    values: Tensor
    error: Tensor
    roundoff: Tensor
    smooth_share: float
    # A forward such as 1 + erf(x) is off by a rounding of 1, however small its result, which hides a slope under this.
    smallest: float


class Differences:
    """The slopes of a forward at one point, along `directions`. `unit` is the forward's unit roundoff."""

    def __init__(self, forward: Forward, point: Named, directions: Named, unit: float) -> None:
        self.forward, self.point, self.directions, self.unit = forward, point, directions, unit
        self.step = unit ** (1 / 3) / 4
        self.here = {name: tensor.double() for name, tensor in forward(dict(point)).items()}

    def _one_sided(self, directions: Named, step: float) -> Named:
        """A step that leaves the function's domain gives NaN."""
        try:
            moved = self.forward({name: self.point[name] + step * along for name, along in directions.items()})
            return {name: (moved[name].double().view_as(here) - here) / step for name, here in self.here.items()}
        except Exception:
            return {name: torch.full_like(here, math.nan) for name, here in self.here.items()}

    def _central(self, directions: Named) -> Named:
        up, down = self._one_sided(directions, self.step), self._one_sided(directions, -self.step)
        return {name: (up[name] + down[name]) / 2 for name in up}

    @cached_property
    def slopes(self) -> dict[str, Slope]:
        sides = [self._one_sided(self.directions, factor * self.step) for factor in (1, -1, _FAR, -_FAR)]
        # An output may be what is left of terms that cancel, and float64 has the digits to allow for the largest.
        largest = max(map(_rms, self.here.values())) if self.unit < constants.FLOAT32_ROUNDOFF else 0.0
        smallest = 16 * min(self.unit, constants.FLOAT32_ROUNDOFF) / self.step
        found, share = {}, min(max(_SMOOTH_STEPS * self.step, _SMOOTH[0]), _SMOOTH[1])
        for name, here in self.here.items():
            up, down, far_up, far_down = (side[name] for side in sides)
            roundoff = (here.abs() + max(_rms(here), largest)) * (self.unit / self.step / 2)
            # Curvature parts the two sides in proportion to the step, and a kink parts them at any step.
            kink = (up - down - (far_up - far_down) / _FAR).abs()
            error = kink + (up + down - far_up - far_down).abs() / 2 + roundoff
            found[name] = Slope((up + down) / 2, error, roundoff, share, smallest)
        return found

    def add_nonlinearity(self, others: Iterable[Named]) -> None:
        """Counts it as error where slopes do not add up, as those of the median of three equal values do not."""
        for other in others:
            alone = self._central(other)
            both = self._central({name: along + other[name] for name, along in self.directions.items()})
            for name, slope in self.slopes.items():
                torch.maximum(slope.error, (both[name] - slope.values - alone[name]).abs() / 2, out=slope.error)


@dataclass(frozen=True)
class Agreement:
    """One tangent against the differences, over the elements in which the forward is smooth."""

    # The norms of the tangent, of the differences, of their gap, and of the differences' own error.
    claimed: float
    size: float
    gap: float
    noise: float
    # The least-squares factor from the differences to the tangent.
    factor: float
    # The norm of the differences where the tangent is exactly zero.
    zeroed: float
    nan: int
    inf: int
    examined: float
    # A gap under this may be a slope that the forward hides.
    smallest_gap: float

    @property
    def allowed(self) -> float:
        return _CONVICTS * self.noise + constants.PASS * constants.ACCUMULATION * self.size

    @property
    def convicts(self) -> bool:
        return bool(self.nan or self.inf) or self.gap > max(self.allowed, self.smallest_gap)

    @property
    def is_zero(self) -> bool:
        return self.size <= self.allowed


def agreement(tangent: Tensor, slopes: Sequence[Slope], *, nan_counts: bool = True) -> Agreement:
    """Compares each element with the nearest of `slopes`: those of one forward, with and without torch's conventions.

    Where those differ and the tangent is like neither, the direction is one that the op has no meaning for.
    """
    tangent = tangent.to(slopes[0].values.device, torch.float64)
    values, error = slopes[0].values, slopes[0].error
    for other in slopes[1:]:
        is_nearer = ((other.values - tangent).abs() < (values - tangent).abs()) | ~error.isfinite()
        spread = (other.values - values).abs().nan_to_num(0.0)
        values, error = other.values.where(is_nearer, values), other.error.where(is_nearer, error)
        error = error + spread.minimum((values - tangent).abs().nan_to_num(math.inf))
    roundoff, share = slopes[0].roundoff, slopes[0].smooth_share
    sure = values.where(error <= share * values.abs(), 0.0)
    is_smooth = error <= share * (values.abs() + _rms(sure)) + 32 * roundoff
    is_smooth &= error.isfinite() & (tangent.isfinite() | nan_counts)
    nan, inf = int((tangent.isnan() & is_smooth).sum()), int((tangent.isinf() & is_smooth).sum())
    claimed, values, error = (tensor[is_smooth & tangent.isfinite()] for tensor in (tangent, values, error))
    size = joint_norm([values])
    # An output that is not finite has no tangent to examine.
    count = int(roundoff.isfinite().sum())
    return Agreement(
        claimed=joint_norm([claimed]),
        size=size,
        gap=joint_norm([claimed - values]),
        noise=joint_norm([error]),
        factor=float(claimed @ values) / size / size if size else 0.0,
        zeroed=joint_norm([values[claimed == 0]]),
        nan=nan,
        inf=inf,
        examined=int(is_smooth.sum()) / count if count else float(not tangent.numel()),
        smallest_gap=slopes[0].smallest * math.sqrt(count),
    )
