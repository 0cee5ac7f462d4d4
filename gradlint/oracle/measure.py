"""One tensor of a real run against the same tensor of the reference."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor
from torch.linalg import vector_norm

from gradlint.oracle import limits
from gradlint.oracle.run import Run

Part = Literal["gradients", "outputs"]


@dataclass(frozen=True)
class Size:
    """How large a tensor is: in the L2 norm, in the max norm, and by last-axis row where rows are long enough."""

    norm: float
    peak: float
    rows: Tensor | None

    @staticmethod
    def of(tensor: Tensor) -> Size:
        if not tensor.numel():
            return Size(0.0, 0.0, None)
        low, high = torch.aminmax(tensor)
        peak = max(-float(low), float(high))
        if tensor.dim() < 2 or tensor.shape[-1] < limits.ROW_LENGTH:
            return Size(float(vector_norm(tensor)), peak, None)
        rows = vector_norm(tensor, dim=-1)
        return Size(float(vector_norm(rows)), peak, rows)

    def times(self, factor: float) -> Size:
        return Size(self.norm * factor, self.peak * factor, None if self.rows is None else self.rows * factor)

    def at_least(self, other: Size) -> Size:
        if self.rows is None or other.rows is None:
            rows = other.rows if self.rows is None else self.rows
        else:
            rows = torch.maximum(self.rows, other.rows)
        return Size(max(self.norm, other.norm), max(self.peak, other.peak), rows)


class Measure:
    """Elements are left out where the reference is not finite or does not fit the dtype."""

    def __init__(self, name: str, part: Part, got: Tensor, exact: Run) -> None:
        self.name, self.part, self.dtype = name, part, got.dtype
        self.got, self.reference = got.detach().cpu(), getattr(exact, part)[name]
        self.judged: Tensor | None = None
        self.nan = self.inf = 0
        # The reference is not a number anywhere, or else is infinite or too large where the real run is not.
        self.undefined = False
        # Elements of a gradient that are not finite in the real run, and NaN in float64 too.
        self.shared_nan = 0
        self.difference = self.got.to(torch.float64, copy=True).sub_(self.reference)
        self.size, self.error = Size.of(self.reference), Size.of(self.difference)
        # Close to the largest value, a rounding decides whether it fits.
        largest = torch.finfo(self.dtype).max * (1 - limits.PASS * limits.roundoff(self.dtype))
        if not (math.isfinite(self.error.norm) and self.size.peak <= largest):
            self.judged = self.reference.abs() <= largest
            self.nan = int((self.got.isnan() & self.judged).sum())
            self.inf = int((self.got.isinf() & self.judged).sum())
            if part == "gradients":
                self.shared_nan = int((self.reference.isnan() & ~self.got.isfinite()).sum())
            overflows = self.got * self.reference.sign() > largest / 2
            self.undefined = not bool((self.judged | overflows).any())
            self.reference = self.reference.where(self.judged, 0.0)
            self.difference = self.difference.where(self.judged & self.got.isfinite(), 0.0)
            self.size, self.error = Size.of(self.reference), Size.of(self.difference)

    def in_run(self, run: Run) -> Tensor:
        """The same tensor of another float64 run, with zeros where it cannot be compared."""
        tensor = getattr(run, self.part)[self.name].nan_to_num(0.0, 0.0, 0.0)
        return tensor if self.judged is None else tensor.where(self.judged, 0.0)

    def drift(self, run: Run) -> Tensor:
        """How far another float64 run is from the exact one. An overflow there excuses no finite error here."""
        return (getattr(run, self.part)[self.name] - self.reference).nan_to_num_(0.0, 0.0, 0.0).mul_(self._mask)

    @property
    def _mask(self) -> Tensor | float:
        return 1.0 if self.judged is None else self.judged

    def lost(self, least: float) -> Tensor | None:
        """Where the real tensor is exactly zero and the reference is over `least`, if anywhere."""
        if self.error.peak <= least or self.got.count_nonzero() == self.got.numel():
            return None
        sizes, zero = self.reference.abs(), self.got == 0
        largest = float(sizes.where(zero, 0.0).max())
        # A kernel that rounds an intermediate reaches zero now and then, but is as far off in other small elements.
        alike = ~zero & (sizes <= limits.PASS * largest)
        noise = float(self.difference.where(alike, 0.0).abs_().max())
        return zero & (sizes > least) if largest > max(least, limits.PASS * noise) else None

    def along(self, tensor: Tensor) -> float:
        """The share of the reference that `tensor` holds: its slope against it."""
        return float(tensor.flatten() @ self.reference.flatten()) / self.size.norm**2 if self.size.norm else 0.0

    @cached_property
    def tilt(self) -> float:
        """The slope of the real tensor against the reference, less one."""
        return self.along(self.difference)

    @cached_property
    def spread(self) -> float:
        """How many elements carry the reference's norm: (Σr²)² / Σr⁴."""
        return 1 / float(vector_norm((self.reference / self.size.norm).square_())) ** 2 if self.size.norm else 0.0

    @property
    def relative_error(self) -> float | None:
        return self.error.norm / self.size.norm if self.size.norm else None if self.error.norm else 0.0

    @property
    def ratio(self) -> float | None:
        if not self.size.norm:
            return None if self.error.norm else 1.0
        return math.sqrt(max(1 + 2 * self.tilt + (self.error.norm / self.size.norm) ** 2, 0.0))
