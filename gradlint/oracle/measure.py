"""One tensor of a real run against the same tensor of the reference."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor
from torch.linalg import vector_norm

from gradlint.oracle import limits
from gradlint.oracle.pieces import pieces
from gradlint.oracle.run import Run

Part = Literal["gradients", "outputs"]


def _row_length(tensor: Tensor) -> int:
    """0 where it has no rows that are long enough to judge."""
    return tensor.shape[-1] if tensor.dim() >= 2 and tensor.numel() and tensor.shape[-1] >= limits.ROW_LENGTH else 0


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
        if not _row_length(tensor):
            return Size(float(vector_norm(tensor)), peak, None)
        rows = vector_norm(tensor, dim=-1).flatten()
        return Size(float(vector_norm(rows)), peak, rows)

    @staticmethod
    def joined(parts: Sequence[Size]) -> Size:
        if len(parts) == 1:
            return parts[0]
        rows = [part.rows for part in parts if part.rows is not None]
        norm, peak = math.hypot(*(part.norm for part in parts)), max(part.peak for part in parts)
        return Size(norm, peak, torch.cat(rows) if rows else None)

    def times(self, factor: float) -> Size:
        return Size(self.norm * factor, self.peak * factor, None if self.rows is None else self.rows * factor)

    def at_least(self, other: Size) -> Size:
        if self.rows is None or other.rows is None:
            rows = other.rows if self.rows is None else self.rows
        else:
            rows = torch.maximum(self.rows, other.rows)
        return Size(max(self.norm, other.norm), max(self.peak, other.peak), rows)


def drift(exact: Tensor, other: Tensor) -> Tensor:
    """How far another float64 run is from the exact one. An overflow there excuses no finite error in the real run."""
    return (other - exact).nan_to_num(0.0, 0.0, 0.0)


class Measure:
    """Elements are left out where the reference is not finite or does not fit the dtype."""

    def __init__(self, name: str, part: Part, got: Tensor, exact: Run) -> None:
        self.name, self.part, self.dtype = name, part, got.dtype
        self.got, self.reference = got.detach().cpu(), getattr(exact, part)[name].contiguous()
        # The real tensor, with the reference's values in the elements that are left out.
        self._compared = self.got
        self.judged: Tensor | None = None
        self.nan = self.inf = 0
        # The reference is not a number anywhere, or else is infinite or too large where the real run is not.
        self.undefined = False
        # Elements of a gradient that are not finite in the real run, and NaN in float64 too.
        self.shared_nan = 0
        self._compare()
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
            self._compared = self.got.double().where(self.judged & self.got.isfinite(), self.reference)
            self._compare()

    def _compare(self) -> None:
        self.size = Size.of(self.reference)
        # The tilt is the slope of the real tensor against the reference, less one.
        self.error, self.tilt = self.survey(lambda exact, got: got.double() - exact, self._compared)

    def survey(self, make: Callable[..., Tensor], *others: Tensor) -> tuple[Size, float]:
        """The size of `make(reference, *others)`, which is made piece by piece, and its slope against the reference."""
        sizes, along = [], 0.0
        for exact, *rest in pieces(self.reference, *others, width=_row_length(self.reference)):
            made = make(exact, *rest)
            sizes.append(Size.of(made))
            along += float(made.flatten() @ exact.flatten())
        return Size.joined(sizes), along / self.size.norm / self.size.norm if self.size.norm else 0.0

    @cached_property
    def difference(self) -> Tensor:
        return self._compared.to(torch.float64, copy=True).sub_(self.reference)

    @cached_property
    def got_rows(self) -> Tensor:
        """The norm of each last-axis row of the real tensor."""
        parts = pieces(self.got, width=self.got.shape[-1])
        return torch.cat([vector_norm(rows.double(), dim=-1) for (rows,) in parts])

    def in_run(self, run: Run) -> Tensor:
        """The same tensor of another float64 run, with zeros in the elements that are left out."""
        tensor = getattr(run, self.part)[self.name]
        return tensor if self.judged is None else tensor.where(self.judged, 0.0)

    def lost(self, least: float) -> Tensor | None:
        """Where the real tensor is exactly zero and the reference is over `least`, if anywhere."""
        if self.error.peak <= least or self.got.count_nonzero() == self.got.numel():
            return None
        largest = self.survey(lambda exact, got: exact * (got == 0), self.got)[0].peak
        if largest <= least:
            return None
        sizes, zero = self.reference.abs(), self.got == 0
        # A kernel that rounds an intermediate reaches zero now and then, but is as far off in other small elements.
        alike = ~zero & (sizes <= limits.PASS * largest)
        noise = float(self.difference.where(alike, 0.0).abs_().max())
        return zero & (sizes > least) if largest > limits.PASS * noise else None

    @cached_property
    def spread(self) -> float:
        """How many elements carry the reference's norm: (Σr²)² / Σr⁴."""
        norm = self.size.norm
        return 1 / self.survey(lambda exact: (exact / norm).square_())[0].norm ** 2 if norm else 0.0

    @property
    def relative_error(self) -> float | None:
        return self.error.norm / self.size.norm if self.size.norm else None if self.error.norm else 0.0

    @property
    def ratio(self) -> float | None:
        if not self.size.norm:
            return None if self.error.norm else 1.0
        return math.sqrt(max(1 + 2 * self.tilt + (self.error.norm / self.size.norm) ** 2, 0.0))
