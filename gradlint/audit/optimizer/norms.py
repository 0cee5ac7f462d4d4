"""Judges the total norm of a model's gradients against one over all of their elements in float64."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.overrides import TorchFunctionMode

from gradlint.audit.capture.tensors import local_shard
from gradlint.audit.optimizer.verdicts import judge_samples
from gradlint.call.replay import Named
from gradlint.call.tensors import tensors_among
from gradlint.device.float64 import has_sound_float64
from gradlint.op_rules.step_ops import base_name
from gradlint.oracle import constants
from gradlint.oracle.chunks import CHUNK
from gradlint.oracle.judge import Verdict
from gradlint.results import FINDINGS, Cause
from gradlint.torch_private import holds_local_norm

NAME = "the total norm"
# An accelerator holds this many elements in float64 at a time. Its memory is fullest just after a backward pass.
_DEVICE_CHUNK = 1 << 22
# The oracle allows no more drift to a longer sum than to one of this many terms.
_LONGEST_SUM = round(constants.DRIFT_CAP / constants.DRIFT_PER_TERM)


def _pieces(tensor: Tensor, most: int) -> Iterator[Tensor]:
    """Returns views of at most `most` elements. Flattening would copy the whole of a tensor that is not contiguous."""
    if tensor.numel() <= most:
        yield tensor
        return
    dim = max((dim for dim in range(tensor.dim()) if tensor.shape[dim] > 1), key=tensor.stride)
    for part in tensor.split(max(most * tensor.shape[dim] // tensor.numel(), 1), dim):
        yield from _pieces(part, most)


def _exact_norm(tensors: list[Tensor], order: float) -> float:
    norms = []
    for tensor in tensors:
        on_device = not tensor.is_cpu and has_sound_float64(tensor.device)
        for piece in _pieces(tensor, _DEVICE_CHUNK if on_device else CHUNK):
            norms.append(float(vector_norm((piece if on_device else piece.cpu()).double(), order)))
    return float(vector_norm(torch.tensor(norms, dtype=torch.float64, device="cpu"), order))


class ShardNorms(TorchFunctionMode):
    """Keeps the norms that torch takes of these DTensors, each of which is that of a local shard until it is reduced.

    The total needs a collective, which is never made twice, so only these can be judged.
    """

    def __init__(self, gradients: list[Tensor]) -> None:
        super().__init__()
        self._gradients = gradients
        self._norms: dict[int, Tensor] = {}

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = fn(*args, **(kwargs or {}))
        if base_name(fn) in ("norm", "linalg_vector_norm") and args:
            self._norms |= zip(map(id, tensors_among(args[0])), tensors_among(result), strict=False)
        return result

    def joined(self, order: float) -> Tensor | None:
        """Returns the norm of those norms, or None if one of them was not seen or is not this rank's alone."""
        values = []
        for gradient in self._gradients:
            if (norm := self._norms.get(id(gradient))) is None:
                return None
            placements = zip(getattr(gradient, "placements", ()), getattr(norm, "placements", ()), strict=True)
            if not all(split.is_replicate() or holds_local_norm(reduced) for split, reduced in placements):
                return None
            values.append(float(local_shard(norm)))
        return vector_norm(torch.tensor(values, dtype=torch.float64, device="cpu"), order)


class ExactNorm:
    """Reads every element of `tensors` at once, a piece at a time, and keeps only one norm for each dtype."""

    def __init__(self, tensors: list[Tensor], order: float) -> None:
        by_dtype = defaultdict(list)
        for tensor in tensors:
            by_dtype[tensor.dtype].append(tensor)
        self.order, self.longest = order, max(tensor.numel() for tensor in tensors)
        self._is_on_host = all(tensor.is_cpu for tensor in tensors)
        self.norms = {dtype: _exact_norm(group, order) for dtype, group in by_dtype.items()}

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, self.norms.values()))

    def _formula(self, **terms: Tensor) -> Named:
        """torch rounds the norm of each gradient to that gradient's dtype, and then takes the norm of those."""
        norms = [vector_norm(terms[str(dtype)], self.order).to(dtype) for dtype in self.norms]
        return {NAME: vector_norm(torch.stack(norms), self.order)}

    def verdict(self, observed: Tensor) -> Verdict:
        # Equal terms with the same norm stand for the gradients, and are enough to earn the drift of a long sum.
        count = min(self.longest, _LONGEST_SUM)
        terms = {
            str(dtype): torch.full(
                (count,),
                norm / count ** (1 / self.order),
                dtype=torch.promote_types(dtype, torch.float32),
                device="cpu",
            )
            for dtype, norm in self.norms.items()
        }
        verdict = judge_samples(self._formula, terms, {NAME: observed}, casts=True)
        return self._allowing_drift(verdict) if verdict.status in FINDINGS and self._is_on_host else verdict

    def _allowing_drift(self, verdict: Verdict) -> Verdict:
        """Allows for a float32 sum of millions of squares, which loses the small ones, and so comes out too low.

        On a CPU, torch's is 0.2% low at 30 million elements, and 1% at 100 million. That only moves the threshold of
        clipping by as much, so it is a note up to 1%, and a `warn` beyond.
        """
        [found] = verdict.gradients
        # Real drift stays far below its bound, since kernels keep several sums, and the terms are not all alike.
        most = self.longest * constants.DRIFT_PER_TERM / 32
        if math.isinf(self.order) or found.ratio is None or not 0 < 1 - found.ratio <= most:
            return verdict
        drift = f"{NAME} is {100 * (1 - found.ratio):.2g}% too small, as a float32 sum of {self.longest:,} terms may be"
        if 1 - found.ratio < constants.FAIL_ERROR:
            passed = found.model_copy(update={"status": "pass", "resolution": min(most, constants.FAIL_ERROR)})
            return replace(verdict, status="pass", cause=None, message="", gradients=(passed,)).noting(drift)
        warned = found.model_copy(update={"status": "warn"})
        return replace(verdict, status="warn", cause=Cause.LOW_PRECISION_SUM, message=drift, gradients=(warned,))
