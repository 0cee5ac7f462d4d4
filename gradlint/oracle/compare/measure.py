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

from gradlint.call.call import Run
from gradlint.oracle import constants
from gradlint.oracle.chunks import chunks
from gradlint.oracle.reference.runs import Reference

Part = Literal["gradients", "outputs"]


def _row_length(tensor: Tensor) -> int:
    """Returns the length of the last-axis rows, or 0 if there are none that are long enough to judge."""
    return tensor.shape[-1] if tensor.dim() >= 2 and tensor.numel() and tensor.shape[-1] >= constants.ROW_LENGTH else 0


def _minus_exact(exact: Tensor, got: Tensor) -> Tensor:
    return got.to(torch.float64, copy=True).sub_(exact)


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
        rows = vector_norm(tensor, dim=-1).flatten() if _row_length(tensor) else None
        low, high, norm = torch.stack([*torch.aminmax(tensor), vector_norm(tensor if rows is None else rows)]).tolist()
        return Size(norm, max(-low, high), rows)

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


class Measure:
    """The error of `got`. Elements are left out where the exact value is not finite or does not fit the dtype."""

    def __init__(self, name: str, part: Part, got: Tensor, reference: Reference) -> None:
        self.name, self.part, self.dtype = name, part, got.dtype
        self.reference = getattr(reference.exact, part)[name].contiguous()
        self.got = got.detach().to(self.reference.device)
        # The real tensor, with the exact values in the elements that are left out.
        self._compared = self.got
        self._is_judged: Tensor | None = None
        self.nan = self.inf = 0
        # No element can be judged, and the real run does not overflow where the exact result does either.
        self.undefined = False
        # The elements of a gradient that are not finite in the real run, and NaN in float64 too.
        self.shared_nan = 0
        self._compare()
        # Close to the largest value, a rounding decides whether it fits.
        largest = torch.finfo(self.dtype).max * (1 - constants.PASS * constants.roundoff(self.dtype))
        if not (math.isfinite(self.error.norm) and self.size.peak <= largest):
            self._leave_out_beyond(largest)
            if self.shared_nan and reference.custom_backward_makes_nan:
                self.nan += self.shared_nan

    def _leave_out_beyond(self, largest: float) -> None:
        judged = self._is_judged = self.reference.abs() <= largest
        self.nan, self.inf = int((self.got.isnan() & judged).sum()), int((self.got.isinf() & judged).sum())
        if self.part == "gradients":
            self.shared_nan = int((self.reference.isnan() & ~self.got.isfinite()).sum())
        overflows = self.got * self.reference.sign() > largest / 2
        self.undefined = not bool((judged | overflows).any())
        self.reference = self.reference.where(judged, 0.0)
        self._compared = self.got.double().where(judged & self.got.isfinite(), self.reference)
        self._compare()

    def _compare(self) -> None:
        self.size = Size.of(self.reference)
        # The slope error is the least-squares factor from the exact tensor to the real one, less 1.
        self.error, self.slope_error = self._reduce_chunks(_minus_exact, self._compared)

    def _reduce_chunks(self, make: Callable[..., Tensor], *others: Tensor) -> tuple[Size, float]:
        """Returns the size of `make(exact, *others)`, and its slope against the exact tensor, a chunk at a time."""
        sizes, along = [], 0.0
        for exact, *rest in chunks(self.reference, *others, width=_row_length(self.reference)):
            made = make(exact, *rest)
            sizes.append(Size.of(made))
            along += float(made.flatten() @ exact.flatten())
        return Size.joined(sizes), along / self.size.norm / self.size.norm if self.size.norm else 0.0

    @cached_property
    def difference(self) -> Tensor:
        return _minus_exact(self.reference, self._compared)

    def in_run(self, run: Run) -> Tensor:
        """Returns the same tensor of another float64 run, with zeros in the elements that are left out."""
        tensor = getattr(run, self.part)[self.name].contiguous()
        return tensor if self._is_judged is None else tensor.where(self._is_judged, 0.0)

    def norm_in(self, run: Run) -> float:
        return float(vector_norm(self.in_run(run).nan_to_num(0.0, 0.0, 0.0)))

    def zeroed(self, least: float) -> Tensor | None:
        """Returns where the real tensor is exactly zero and the exact one is over `least`, or None if nowhere."""
        if self.error.peak <= least or self.got.count_nonzero() == self.got.numel():
            return None
        largest = self._reduce_chunks(lambda exact, got: exact * (got == 0), self.got)[0].peak
        if largest <= least:
            return None
        sizes, is_zero = self.reference.abs(), self.got == 0
        # A kernel that rounds an intermediate reaches zero now and then, but is as far off in other small elements.
        alike = ~is_zero & (sizes <= constants.PASS * largest)
        noise = float(self.difference.where(alike, 0.0).abs_().max())
        return is_zero & (sizes > least) if largest > constants.PASS * noise else None

    @cached_property
    def effective_count(self) -> float:
        """How many elements carry the norm of the exact tensor: (Σr²)² / Σr⁴."""
        norm = self.size.norm
        return 1 / self._reduce_chunks(lambda exact: (exact / norm).square_())[0].norm ** 2 if norm else 0.0

    @property
    def examined(self) -> float:
        return 1.0 if self._is_judged is None else int(self._is_judged.sum()) / self._is_judged.numel()

    @property
    def relative_error(self) -> float | None:
        return self.error.norm / self.size.norm if self.size.norm else None if self.error.norm else 0.0

    @property
    def ratio(self) -> float | None:
        if not self.size.norm:
            return None if self.error.norm else 1.0
        return math.sqrt(max(1 + 2 * self.slope_error + (self.error.norm / self.size.norm) ** 2, 0.0))
