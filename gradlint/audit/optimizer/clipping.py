"""Checks gradient clipping: the total norm on every element, and what is done to the gradients on samples of each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradlint.audit.capture.sampling import sample
from gradlint.audit.capture.tensors import is_dtensor, is_partial, is_plain, local_shard, nonfinite_kind
from gradlint.audit.coverage.call_site import IGNORED, CallSite, Job
from gradlint.audit.optimizer.norms import ExactNorm, ShardNorms
from gradlint.audit.optimizer.verdicts import judge_samples, worst_verdict
from gradlint.audit.step.context import AuditContext
from gradlint.call.isolation import isolated
from gradlint.call.replay import Named
from gradlint.oracle.judge import Verdict

_ROW_ELEMENTS = 256
_NAME = "the clipped gradient"
_ACROSS_RANKS = "its total norm is made of parts from other ranks, and this rank's own part was not seen"
_OWN_PART = "of the total norm, this rank's part was judged, and not the sum over the ranks"
_ONE_FACTOR = "the norm over all ranks is not known here, so the gradients were only held to one common factor"


def _sample_rows(gradients: list[Tensor]) -> dict[torch.dtype, Tensor]:
    """Returns a row for each gradient, so that the oracle sees a small one that is wrong among large ones."""
    rows = defaultdict(list)
    for gradient in gradients:
        values = sample(gradient, _ROW_ELEMENTS // 2).flatten()
        rows[gradient.dtype].append(torch.nn.functional.pad(values, (0, _ROW_ELEMENTS - len(values))))
    return {dtype: torch.stack(each) for dtype, each in rows.items()}


def _coefficient(max_norm: float, total_norm: Tensor) -> Tensor:
    return (max_norm / (total_norm + 1e-6)).clamp(max=1.0)


class RecordedClipping:
    """One call of a clipping function. Its `arguments` say whether it takes a norm, scales or clamps."""

    def __init__(self, context: AuditContext, job: partial[Job], gradients: list[Tensor], arguments: Mapping[str, Any]):
        self.queue, self._job = context.queue, job
        self._max_norm = float(arguments["max_norm"]) if "max_norm" in arguments else None
        self._clip_value = float(arguments["clip_value"]) if "clip_value" in arguments else None
        self._given_norm = arguments.get("total_norm")
        self._shards = [shard.detach() for shard in map(local_shard, gradients) if shard.numel()]
        self._exact_norm = ExactNorm(self._shards, float(arguments["norm_type"])) if "norm_type" in arguments else None
        changes_gradients = self._max_norm is not None or self._clip_value is not None
        self._before = _sample_rows(self._shards) if changes_gradients else {}
        is_sharded = any(map(is_dtensor, gradients))
        self._shard_norms = ShardNorms(gradients) if is_sharded and self._exact_norm else None

    def watching(self) -> AbstractContextManager[Any]:
        """The call must run inside this block."""
        return self._shard_norms or nullcontext()

    def finish(self, returned: Any) -> None:
        """Samples the gradients again, and queues the check, which keeps none of the program's tensors alive."""
        total: Any = self._given_norm if returned is None else returned
        job, exact = self._job(self._check), self._exact_norm
        self._after = _sample_rows(self._shards) if self._before else {}
        self._total = self._norm = None if total is None else sample(torch.as_tensor(total)).reshape(())
        self._total_is_partial, self._note = is_partial(total), ""
        if exact and self._shard_norms:
            self._norm, self._note = self._shard_norms.joined(exact.order), _OWN_PART
            if self._norm is None:
                self.queue.list_unchecked(job.site.op, _ACROSS_RANKS)
        self._shards, self._given_norm, self._shard_norms = [], None, None
        job.site.turn += 1
        if (exact and not exact.is_finite) or any(map(nonfinite_kind, self._before.values())):
            job.site.try_again("its inputs were not finite", uses_attempt=True)
        else:
            self.queue.add(job)

    def _check(self) -> dict[str, Any]:
        with isolated(None):
            verdicts = [self._judge_rows(self._before[dtype], after) for dtype, after in self._after.items()]
            if self._exact_norm and self._norm is not None:
                verdicts.insert(0, self._exact_norm.verdict(self._norm).noting(self._note))
            return worst_verdict(verdicts or [Verdict("skip", message=_ACROSS_RANKS)]).fields()

    def _judge_rows(self, before: Tensor, after: Tensor) -> Verdict:
        """Scaling is judged by the total norm that the call really had, so that an error in that counts only once."""
        limit, max_norm, total = self._clip_value, self._max_norm, self._total

        def clamped(gradients: Tensor) -> Named:
            assert limit is not None
            return {_NAME: gradients.clamp(-limit, limit)}

        if max_norm is None or total is None:
            return judge_samples(clamped, {"gradients": before}, {_NAME: after})
        if self._total_is_partial:
            # The norm of all ranks is at least that of this one, which bounds the factor.
            fitted = ((before.double() * after).sum() / before.double().square().sum()).nan_to_num(1.0)
            factor = fitted.clamp(0.0, float(_coefficient(max_norm, total.double()))).to(total.dtype)
            inputs = {"gradients": before, "factor": factor}
            verdict = judge_samples(lambda gradients, factor: {_NAME: gradients * factor}, inputs, {_NAME: after})
            return verdict.noting(_ONE_FACTOR)

        def scaled(gradients: Tensor, total_norm: Tensor) -> Named:
            return {_NAME: gradients * _coefficient(max_norm, total_norm)}

        return judge_samples(scaled, {"gradients": before, "total_norm": total}, {_NAME: after})


def _obstacle(context: AuditContext, name: str, gradients: list[Tensor], arguments: Mapping[str, Any]) -> str:
    """Returns why a call cannot be checked, or an empty string if it can."""
    if name in context.settings.ignore:
        return IGNORED
    if not all(is_plain(local_shard(gradient)) and gradient.is_floating_point() for gradient in gradients):
        return "a gradient is sparse, complex or subclassed"
    if any(map(is_partial, gradients)):
        return "a gradient is still to be summed over the ranks"
    if float(arguments.get("norm_type", 2)) <= 0:
        return "its norm_type is not positive"
    if "parameters" in arguments and len(set(map(id, gradients))) < len(gradients):
        return "it was given a parameter twice, and torch then clips that gradient twice"
    return ""


def record_clipping(
    context: AuditContext, name: str, tensors: Any, arguments: Mapping[str, Any]
) -> RecordedClipping | None:
    """Starts to record a call whose first argument is `tensors`, or returns None if it is not to be checked now."""
    queue, gradients = context.queue, [tensors] if isinstance(tensors, Tensor) else list(tensors)
    if "parameters" in arguments:
        gradients = [param.grad for param in gradients if param.grad is not None]
    if obstacle := _obstacle(context, name, gradients, arguments):
        queue.list_unchecked(name, obstacle)
        return None
    if not any(local_shard(gradient).numel() for gradient in gradients):
        return None
    location = context.locator.here()
    key = name, location.source, tuple((gradient.shape, gradient.dtype, gradient.device) for gradient in gradients)
    wanted = queue.wants(key)
    site, use = queue.count_use(key, partial(CallSite.of_call, name, gradients, [], location))
    if not wanted:
        return None
    return RecordedClipping(context, partial(Job, site, location, queue.step, use=use), gradients, arguments)
