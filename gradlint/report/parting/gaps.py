"""Measures how far apart two tensors are, from their sketches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from gradlint.report.trace.records import Sketch


class Vector(NamedTuple):
    """The sums of a sketch, made comparable with another run's, and the norm that they stand for."""

    sums: Sequence[float]
    norm: float


class Gap(NamedTuple):
    # This is the norm of the difference of two tensors, over the larger of their norms.
    distance: float
    # This is the size of the new tensor over that of the old.
    ratio: float = 1.0

    @property
    def size_change(self) -> float:
        """The difference of the two sizes, over the larger."""
        return 1 - min(self.ratio, 1 / self.ratio) if self.ratio else 1.0


def rms(values: Sequence[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values) or 1)


def ratio(old: float, new: float) -> float:
    return new / old if old else math.inf if new else 1.0


def difference(old: Vector, new: Vector) -> Vector:
    sums = [after - before for before, after in zip(old.sums, new.sums, strict=False)]
    return Vector(sums, rms(sums))


def gap(old: Vector, new: Vector, least_norm: float = 0.0) -> Gap:
    """`least_norm` is for a tensor that may be what is left when larger terms cancel. Errors are measured against it."""
    if math.isinf(old.norm) or math.isinf(new.norm):
        return Gap(0.0) if old.norm == new.norm else Gap(math.inf, ratio(old.norm, new.norm) or 0.0)
    larger = max(old.norm, new.norm)
    distance = max(difference(old, new).norm, abs(new.norm - old.norm)) / (max(larger, least_norm) or 1)
    shortfall = max(least_norm - larger, 0)
    return Gap(distance, ratio(old.norm + shortfall, new.norm + shortfall))


def _norm(sketch: Sketch) -> float:
    return math.inf if sketch.norm is None else sketch.norm


def _kind(sketch: Sketch) -> str:
    return "float" if "float" in sketch.dtype else "bool" if sketch.dtype == "bool" else "integer"


def is_integer(sketch: Sketch) -> bool:
    return _kind(sketch) != "float"


def in_order(old: Sketch, new: Sketch) -> Gap | None:
    """Compares two tensors element by element. Returns None if they cannot be compared."""
    if old.elements != new.elements or _kind(old) != _kind(new):
        return None
    return gap(Vector(old.sums, _norm(old)), Vector(new.sums, _norm(new)))


def _rows(sketch: Sketch) -> float:
    return sketch.elements / (math.prod(sketch.shape[1:]) or 1) or 1


def pooled(old: Sketch, new: Sketch, ranks: tuple[int, int] | None) -> Gap | None:
    """Compares two batches that were split or ordered differently, by their means over the samples.

    For a gradient, `ranks` has each run's number of ranks. It adds up over samples and passes, and ranks average it.
    """
    if old.shape[1:] != new.shape[1:] or _kind(old) != _kind(new):
        return None
    if old.norm is None or new.norm is None:
        return gap(Vector((), _norm(old)), Vector((), _norm(new)))
    if not (old.pooled and new.pooled):
        return None
    divisors = ranks or (_rows(old), _rows(new))
    means = [[value / divisor for value in sketch.pooled] for sketch, divisor in zip((old, new), divisors, strict=True)]
    norms = old.norm / divisors[0], new.norm / divisors[1]
    # Errors that are alike in all samples add up as the samples do, and others as their norms do.
    scale = max(*norms, *map(rms, means)) or 1
    distance = difference(Vector(means[0], 0), Vector(means[1], 0)).norm / scale
    # A tensor that every rank has whole, such as a table of positions, has another number of rows.
    has_same_samples = old.elements == new.elements and len(old.shape) > 0
    result = Gap(distance, ratio(*norms) if has_same_samples else ratio(*map(rms, means)))
    return result._replace(distance=max(distance, result.size_change)) if has_same_samples else _at_most(result)


def _at_most(estimate: Gap) -> Gap:
    """Two sizes cannot differ by more than their tensors do, whatever a few sums suggest."""
    return estimate if estimate.size_change <= estimate.distance else Gap(estimate.distance)


def share(sketch: Sketch) -> float:
    """Returns how many times a weight's sketch holds each element: the number of replicas, or less for a shard."""
    return sketch.elements / (math.prod(sketch.shape) or 1) or 1.0


def whole(sketch: Sketch) -> Vector:
    """Returns a weight or its gradient, as the mean of its replicas."""
    replicas = share(sketch)
    return Vector([value / replicas for value in sketch.sums], _norm(sketch) / math.sqrt(replicas))
