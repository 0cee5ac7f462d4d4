"""Cheap tests that run on every step, for a loss or gradients that are not finite and for a collapsing loss scale."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.audit.capture.tensors import is_plain, local_shard, parameters_of
from gradlint.audit.coverage.call_site import CallSite, Job
from gradlint.audit.nan.findings import NanFindings, NonFiniteLoss
from gradlint.audit.nan.origin import Origin
from gradlint.call.replay import graph_nodes
from gradlint.call.source_location import Location
from gradlint.results import Cause
from gradlint.torch_private import leaf_of, scaler_state

# A NaN spreads to every earlier layer, so a few small gradients are usually enough to show it.
SAMPLED_PARAMS, SAMPLED_ELEMENTS = 4, 1 << 16
# Reading a value makes the host wait for an accelerator, so there they are read after this many steps or values.
ACCELERATOR_LAG, MOST_READINGS = 16, 256
# A scaler that grows its scale overflows once. One that overflows twice in a row is worth watching.
SUSPICIOUS_OVERFLOWS = 2
# Under this, scaling no longer protects small gradients, and the overflow is the model's own.
COLLAPSED_SCALE = 1.0


def _sampled_params(optimizer: Optimizer) -> list[Tensor]:
    trained = [
        param for param in parameters_of(optimizer) if param.grad is not None and is_plain(local_shard(param.grad))
    ]
    small = [param for param in trained if param.numel() <= SAMPLED_ELEMENTS] or trained[:1]
    return small[:: len(small) // SAMPLED_PARAMS + 1]


def _is_finite(tensor: Tensor) -> bool:
    tensor = local_shard(tensor).detach()
    return bool((tensor.coalesce().values() if tensor.is_sparse else tensor.to_dense()).isfinite().all())


class _Reading(NamedTuple):
    """A loss, or the sum of a gradient, that may still be on its device."""

    step: int
    is_loss: bool
    value: Tensor
    advice: str


class NanMonitor:
    def __init__(self, findings: NanFindings) -> None:
        self.findings, self.queue = findings, findings.queue
        self._readings: list[_Reading] = []
        # This maps each optimizer that has stepped to the parameters whose gradients are sampled.
        self._samples = WeakIdKeyDictionary()
        # An optimizer has stepped since the scaler's last update.
        self._stepped = False
        # These count the overflows in a row, and how many of them began at each origin.
        self._overflows = 0
        self._overflow_origins: Counter[tuple[CallSite, Location, str]] = Counter()
        self.collapsed = False

    @property
    def scale_is_falling(self) -> bool:
        return self._overflows >= SUSPICIOUS_OVERFLOWS and not self.collapsed

    def before_backward(self, roots: list[Tensor]) -> None:
        if not (self.findings.failed or self.collapsed or self.findings.settings.is_test):
            losses = [root.detach() for root in map(local_shard, roots) if root.numel() == 1 and is_plain(root)]
            self._add_readings(losses, is_loss=True)

    def after_backward(self, roots: list[Tensor]) -> None:
        """After a loss that is not finite, this looks at every gradient, since the program may take no step."""
        if self.findings.loss:
            leaves = [leaf for leaf in map(leaf_of, graph_nodes(roots)) if leaf is not None]
            self._measure((leaf.grad for leaf in leaves), "no NaN or Inf was found in the gradients after it")

    def before_step(self, optimizer: Optimizer) -> None:
        self._stepped = True
        if self.findings.failed or self.collapsed:
            return
        if optimizer not in self._samples:
            self._samples[optimizer] = _sampled_params(optimizer)
        if (found_inf := scaler_state(optimizer)[0]) is not None:
            self.findings.note_scaler()
            values = [found_inf.masked_fill(found_inf != 0, torch.inf)]
        else:
            sampled = [param.grad for param in self._samples[optimizer] if param.grad is not None]
            values = [local_shard(gradient).sum(dtype=torch.float32) for gradient in sampled]
        self._add_readings(values, is_loss=False)
        if self.findings.loss:
            gradients = (param.grad for param in parameters_of(optimizer))
            self._measure(gradients, "every gradient of the optimizer's step was finite, so it reached no weight")

    def _measure(self, tensors: Iterable[Tensor | None], effect_if_finite: str) -> None:
        """Settles whether the loss that is not finite has spread to any of these tensors."""
        loss, present = self.findings.loss, [tensor for tensor in tensors if tensor is not None]
        if loss is None or not present:
            return
        if all(map(_is_finite, present)):
            loss.effect = effect_if_finite
        else:
            self.findings.loss_spread(loss)

    def _add_readings(self, values: list[Tensor], is_loss: bool) -> None:
        if not values:
            return
        self._readings += [_Reading(self.queue.step, is_loss, value, self.queue.advice) for value in values]
        overdue = self._lag >= ACCELERATOR_LAG or len(self._readings) >= MOST_READINGS
        if self._is_free_to_read(values[0]) or overdue or self.scale_is_falling:
            self._read()

    @staticmethod
    def _is_free_to_read(value: Tensor) -> bool:
        return value.is_cpu

    @property
    def _lag(self) -> int:
        return self.queue.step - self._readings[0].step if self._readings else 0

    def _read(self, run_is_over: bool = False) -> None:
        """Reads the values that wait, which makes the host wait for their device."""
        readings, self._readings = self._readings, []
        first_open_step = math.inf if run_is_over else self.queue.step
        if late := [reading for reading in readings if reading.step < first_open_step]:
            self._take(late, late=True)
            # The gradients of those steps are gone, but a NaN or Inf that reached a weight is still there.
            if self.findings.loss and self.findings.loss.step < first_open_step:
                weights = (
                    param for optimizer in self._samples for param in parameters_of(optimizer) if param.requires_grad
                )
                self._measure(weights, "every weight was still finite afterwards")
                self.findings.settle_loss()
        self._take(readings[len(late) :], late=False)

    def finish(self) -> None:
        self._read(run_is_over=True)
        self.findings.settle_loss()

    def _take(self, readings: list[_Reading], late: bool) -> None:
        findings = self.findings
        for reading in readings:
            if math.isfinite(value := reading.value.item()):
                continue
            if reading.is_loss:
                # A scale can turn a finite loss into Inf, but not into NaN.
                if math.isnan(value) or not findings.loss_is_scaled:
                    findings.reached_loss(NonFiniteLoss(reading.step, None, reading.advice))
            elif findings.loss and findings.loss.step == reading.step:
                findings.loss_spread(findings.loss)
            elif not findings.loss_is_scaled:
                findings.fail_without_origin("gradients", reading.step, reading.advice)
            else:
                # A fused optimizer was called, but skipped its step.
                self._stepped = False
                if late:
                    self._overflows = max(self._overflows, SUSPICIOUS_OVERFLOWS)

    def scale_updated(self, scaler: Any) -> bool:
        """Follows a GradScaler's update, and returns whether the scaler skipped the optimizer's step."""
        self.findings.note_scaler()
        origin = self.findings.take_overflow()
        skipped, self._stepped = not self._stepped, False
        if not (skipped or origin):
            self._overflows = 0
            self._overflow_origins.clear()
            return False
        self._overflows += 1
        if origin:
            self._overflow_origins[origin.site, origin.location, origin.tensor] += 1
        if self.scale_is_falling and self._overflows > SUSPICIOUS_OVERFLOWS and scaler.get_scale() < COLLAPSED_SCALE:
            self.collapsed = True
            self._report_collapse(origin, scaler.get_scale())
        return skipped

    def _report_collapse(self, origin: Origin | None, scale: float) -> None:
        found = f"the loss scale fell to {scale:.3g} after {self._overflows} overflows in a row"
        site = CallSite("GradScaler")
        if origin:
            site = CallSite(origin.site.op, origin.site.dtype, origin.site.shapes, origin.location)
            count = self._overflow_origins[origin.site, origin.location, origin.tensor]
            found += f", and {count} of them began in this op"

        def explain() -> dict[str, Any]:
            fields = origin.explain(self.findings.settings) if origin else {"message": "no op was seen"}
            message = f"{found}: {fields['message']}"
            return fields | {"status": "fail", "cause": Cause.LOSS_SCALE_COLLAPSED, "message": message}

        self.queue.sites["collapse"] = site
        self.queue.add(Job(site, site.location, self.queue.step, explain, urgent=True))
