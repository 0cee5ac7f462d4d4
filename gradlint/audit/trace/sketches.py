"""Computes sketches on a tensor's own device, and reads them later, all at once.

A tensor is taken in its logical order, as rows of `_WIDTH` elements. The rows are added under one random sign each, and
the resulting row is added up under several sets of random signs. No matrix product is used, so neither TF32 nor autocast
touches the result. The signs come from a hash, and so are the same on every device and in every version of torch.
"""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from gradlint.audit.capture.tensors import has_memory, is_plain, plain
from gradlint.report.trace.merge import rounded
from gradlint.report.trace.records import Sketch
from gradlint.torch_private import shard_offset

SUMS, POOLED_SUMS = 16, 8
# A tensor gets one sum for every so many elements, so that its sums can never be solved for its values.
ELEMENTS_PER_SUM = 8
# This is a prime, so that no column follows a column of the tensor.
_WIDTH = 1021
# The signs of the rows repeat after this many.
_PERIOD = 1 << 16
# This many elements are in float32 at a time: what fits a processor's cache, or what keeps an accelerator busy.
_HOST_PIECE, _DEVICE_PIECE = 256 * _WIDTH, 8192 * _WIDTH
# A mask holds the lowest number of its dtype, or -inf. This is above that of float16.
_MASKED = -6e4


@cache
def _signs(device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns a column with the signs of the rows, and a matrix with those of each sum."""
    drawn = bytearray(hashlib.shake_128(b"gradlint").digest(_PERIOD + SUMS * _WIDTH))
    with torch.inference_mode(False):
        signs = (torch.frombuffer(drawn, dtype=torch.uint8) % 2).float() * 2 - 1
        return signs[:_PERIOD].repeat(2)[:, None].to(device), signs[_PERIOD:].view(SUMS, _WIDTH).to(device)


def _as_floats(values: Tensor, may_be_mask: bool) -> Tensor:
    if not values.is_floating_point():
        # A token that is off by one is as wrong as any other, so integers are scrambled into a small range.
        return ((values.long() % 65_521 * 40_503) % 65_521 % 251 - 125).float()
    floats = values.float()
    return floats.masked_fill(floats < _MASKED, -1) if may_be_mask else floats


def _signed_sums(pieces: Iterable[Tensor], start: int, device: torch.device) -> Tensor:
    """Returns the sum of squares and then the signed sums, of flat float32 pieces that begin at position `start`."""
    row_signs, sum_signs = _signs(device)
    totals = []
    for piece in pieces:
        row, column = divmod(start, _WIDTH)
        start += len(piece)
        rows = F.pad(piece, (column, -start % _WIDTH)).view(-1, _WIDTH)
        # One float32 norm of millions of elements would come out low on a CPU.
        squares = torch.linalg.vector_norm(rows, dim=1).square_().sum(0, keepdim=True)
        folded = (rows * row_signs[row % _PERIOD :][: len(rows)]).sum(0)
        totals.append(torch.cat([squares, (sum_signs * folded).sum(1)]))
    if len(totals) == 1:
        return totals[0]
    return torch.stack(totals).sum(0) if totals else sum_signs.new_zeros(1 + SUMS)


@dataclass(eq=False)
class PendingSketch:
    """A sketch whose figures may still be on their device."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    elements: int
    # These are the sum of squares and the sums, and then the same of the tensor's sum over its first dimension.
    figures: Tensor
    is_pooled: bool
    values: list[float] | None = None

    def sketch(self, factor: float = 1.0, signs: Iterable[int] = (1,) * SUMS) -> Sketch:
        """Returns the sketch of the tensor times `factor`, with each sum under one more sign. `read` comes first."""
        assert self.values is not None
        dtype = str(self.dtype).removeprefix("torch.")
        if not all(map(math.isfinite, self.values[: 1 + SUMS])):
            return Sketch(dtype=dtype, shape=self.shape, elements=self.elements)
        count = max(math.prod(self.shape) // ELEMENTS_PER_SUM, 1)
        sums = [factor * sign * value for sign, value in zip(signs, self.values[1 : 1 + SUMS], strict=True)]
        pooled = [factor * value for value in self.values[-SUMS:][:POOLED_SUMS]] if self.is_pooled else []
        if self.is_pooled:
            count = max(count // 2, 1)
        return Sketch(
            dtype=dtype,
            shape=self.shape,
            elements=self.elements,
            norm=rounded([factor * math.sqrt(self.values[0])])[0],
            sums=rounded(sums[:count]),
            pooled=rounded(pooled[:count]),
        )


def _readable(tensor: Tensor) -> Tensor | None:
    values = plain(tensor)
    return values.detach() if is_plain(values) and has_memory(values) else None


def _piece_length(values: Tensor) -> int:
    return _HOST_PIECE if values.is_cpu else _DEVICE_PIECE


def _figures(values: Tensor, start: int, may_be_mask: bool) -> Tensor:
    pieces = values.reshape(-1).split(_piece_length(values)) if values.numel() else ()
    return _signed_sums((_as_floats(piece, may_be_mask) for piece in pieces), start, values.device)


def of_weight(tensor: Tensor, may_be_mask: bool = False) -> PendingSketch | None:
    """Sketches a weight or its gradient. A shard along the first dimension is sketched as its part of the whole."""
    if (values := _readable(tensor)) is None:
        return None
    first_row = None if tensor.is_complex() else shard_offset(tensor)
    shape = tuple(values.shape if first_row is None else tensor.shape)
    figures = _figures(values, (first_row or 0) * math.prod(shape[1:]), may_be_mask)
    return PendingSketch(values.dtype, shape, values.numel(), figures, is_pooled=False)


def of_batch(tensor: Tensor, may_be_mask: bool = False) -> PendingSketch | None:
    """Sketches an activation or its gradient, and also its sum over the first dimension, which is mostly the batch."""
    if (values := _readable(tensor)) is None or not values.numel():
        return None
    figures = _figures(values, 0, may_be_mask)
    if values.dim() and len(values) > 1:
        columns = values.reshape(len(values), -1).split(max(_piece_length(values) // len(values), _WIDTH), dim=1)
        pooled = _signed_sums((_as_floats(piece, may_be_mask).sum(0) for piece in columns), 0, values.device)
        figures = torch.cat([figures, pooled])
    return PendingSketch(values.dtype, tuple(values.shape), values.numel(), figures, is_pooled=True)


def read(sketches: Iterable[PendingSketch]) -> None:
    """Brings the figures to the host, with one wait for each device."""
    by_device = defaultdict(list)
    for sketch in dict.fromkeys(sketches):
        by_device[sketch.figures.device].append(sketch)
    for group in by_device.values():
        figures, start = torch.cat([sketch.figures for sketch in group]).tolist(), 0
        for sketch in group:
            sketch.values = figures[start : start + len(sketch.figures)]
            start += len(sketch.figures)
