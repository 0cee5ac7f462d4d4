"""Takes the cheap measurements of every step, checked or not, and reads them when that makes nothing wait."""

from __future__ import annotations

import math
import sys
from traceback import walk_tb
from types import TracebackType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradlint.audit.capture.tensors import is_plain, local_shard
from gradlint.audit.nan.batch import BatchReader
from gradlint.audit.nan.findings import NanFindings
from gradlint.audit.nan.loss_scale import Overflows
from gradlint.audit.nan.origin import Origin
from gradlint.audit.nan.readings import Readings, is_free_to_read, is_measurable, norms, peaks, read, spread
from gradlint.audit.nan.steps import Pass, Step
from gradlint.audit.nan.weights import peaks_of, sample_of
from gradlint.call.replay import graph_nodes
from gradlint.call.tensors import node_of
from gradlint.device.backends import backend_of
from gradlint.op_rules.optimizers import learning_rate
from gradlint.torch_private import leaf_of, loss_scale, next_sequence_number, scaler_state, sequence_number

# On an accelerator, the measurements are read after this many steps or backward passes.
ACCELERATOR_LAG, MOST_PASSES = 16, 256
# So many gradients are measured again as the optimizer gets them, and on an accelerator so many weights.
FEW = 4


def _gradients(weights: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Returns those of the weights that have a gradient, and their gradients."""
    having = [weight for weight in weights if weight.grad is not None and not weight.grad.is_sparse]
    return having, [local_shard(weight.grad) for weight in having if weight.grad is not None]


def _leaves(roots: list[Tensor]) -> list[Tensor]:
    return [leaf for leaf in map(leaf_of, graph_nodes(roots)) if leaf is not None]


class NanMonitor:
    def __init__(self, findings: NanFindings, batches: BatchReader) -> None:
        self.findings, self.queue, self._batches = findings, findings.queue, batches
        self.overflows = Overflows(findings)
        # These steps are over, and have not been read. They and the running step have this many passes that have not.
        self._unread: list[Step] = []
        self._unread_passes = 0
        self._passes = 0
        # The autograd nodes from this number on were made after the last backward pass began.
        self._first_new_node = next_sequence_number()
        self._running_pass: Pass | None = None
        # Some of the measurements that wait are on an accelerator.
        self._must_wait = False
        # Since the scaler's last update, an optimizer has stepped, and this call was seen to overflow.
        self._stepped = False
        self._overflow: Origin | None = None

    @property
    def is_on(self) -> bool:
        return not (self.findings.failed or self.overflows.collapsed or self.findings.settings.is_test)

    def before_backward(self, roots: list[Tensor], size: int, is_recorded: bool) -> None:
        """`size` counts the autograd nodes that the program has made since the pass before."""
        self._passes, self._first_new_node = self._passes + 1, next_sequence_number()
        self._running_pass, findings, batch = None, self.findings, self._batches.take()
        shards = [shard for shard in map(local_shard, roots) if is_plain(shard)]
        if not (self.is_on and shards):
            return
        if self._unread_passes >= MOST_PASSES:
            self._read()
        this = self._running_pass = Pass(self._passes, batch)
        losses = [shard.detach().sum() for shard in shards if shard.numel() == 1]
        this.losses = Readings([None] * len(losses), losses)
        if (scale := loss_scale(findings.scaler)) is not None:
            this.scale = Readings([None], [scale.sum()])
        findings.step.passes.append(this)
        self._unread_passes += 1
        if is_late := not is_free_to_read(shards[0]):
            self._must_wait = True
            few = spread(findings.weights.sampled(), FEW)
            this.weights = Readings(few, peaks([local_shard(weight) for weight in few]))
        else:
            read([this.losses])
        if this.has_bad_loss and not findings.step.bad_loss:
            this.graph = findings.graphs.measure_all(roots)
        elif not backend_of(shards[0].device).is_lazy:  # There, to measure a tensor would keep it from being fused.
            this.graph = findings.graphs.measure_some(roots, size, is_recorded, with_results=is_late)

    def after_backward(self, roots: list[Tensor]) -> None:
        """Measures the gradients now, since clipping would spread a NaN to all of them."""
        this, self._running_pass = self._running_pass, None
        if this is None:
            return
        weights, gradients = _gradients(self.findings.weights.sampled())
        if not weights:  # No optimizer of these weights has stepped yet.
            weights, gradients = _gradients(sample_of(_leaves(roots)))
        this.gradients = Readings(weights, norms(gradients))
        if this.has_bad_loss:
            this.all_gradients = peaks_of((leaf, leaf.grad) for leaf in _leaves(roots))

    def before_step(self, optimizer: Optimizer, is_checked: bool) -> None:
        self._stepped, step = True, self.findings.step
        if not self.is_on:
            return
        rates = [learning_rate(group) for group in optimizer.param_groups]
        numbers = [rate.detach().sum() if isinstance(rate, Tensor) else rate for rate in rates]
        step.rates.append(Readings([(id(optimizer), group) for group in range(len(rates))], numbers))
        sample = self.findings.weights.sample_for(optimizer, afresh=is_checked)
        if (found_inf := scaler_state(optimizer)[0]) is not None:
            measured = [found_inf.sum()]
            step.skip_flags.append(Readings([None], measured))
        else:
            weights, gradients = _gradients(spread(sample, FEW))
            measured = list(peaks(gradients))
            step.applied.append(Readings(weights, measured))
        self._must_wait |= not all(map(is_free_to_read, measured[:1]))

    def end_step(self) -> None:
        """Closes the running step. A checked step that has seen a NaN has waited for its device many times already."""
        step, self.findings.step = self.findings.step, Step()
        if not self.is_on:
            return
        step.number = self.queue.step
        self._unread.append(step)
        if step.gradient_origin:
            self._overflow = step.loss_origin or step.gradient_origin
        is_urgent = step.loss_origin or step.gradient_origin or self.overflows.scale_is_falling
        if is_urgent or not self._must_wait or len(self._unread) >= ACCELERATOR_LAG:
            self._read()

    def _read(self) -> None:
        steps, running = self._unread, self.findings.step
        self._unread, self._unread_passes, self._must_wait = [], 0, False
        read(readings for step in (*steps, running) for readings in step.readings())
        for step in (*steps, running):
            self.findings.history.add_passes(step)
        # A fused optimizer is called for a step that it then skips.
        if steps and steps[-1].skip_flags and steps[-1].was_skipped:
            self._stepped = False
            if len(steps) > 1:
                self.overflows.suspect()
        self.findings.settle(steps)

    def scale_updated(self, scaler: Any) -> bool:
        """Follows a GradScaler's update, and returns whether the scaler skipped the optimizer's step."""
        self.findings.scaler, step = scaler, self.findings.step
        skipped = not self._stepped
        if skipped and not step.rates and (step.passes or step.loss is not None):
            step.was_withheld = True
            self.end_step()
        origin, self._overflow, self._stepped = self._overflow, None, False
        self.overflows.follow(scaler, skipped or origin is not None, origin)
        return skipped

    def look_for_loss(self, traceback: TracebackType | None) -> None:
        """Looks among the variables of a program that has ended for a loss that made it stop before a backward pass."""
        step = self.findings.step
        if not self.is_on or step.has_bad_loss:
            return
        namespaces = [frame.f_locals for frame, _ in walk_tb(traceback)] + [vars(sys.modules["__main__"])]
        tensors = [value for names in namespaces for value in list(names.values()) if type(value) is Tensor]
        losses = [each for each in tensors if each.numel() == 1 and is_measurable(each) and node_of(each) is not None]
        for loss in losses:
            if sequence_number(loss.grad_fn) >= self._first_new_node and not math.isfinite(value := loss.item()):
                self._first_new_node = next_sequence_number()
                graph = self.findings.graphs.measure_all([loss])
                step.passes.append(Pass(self._passes + 1, self._batches.take(), graph, Readings([None], [value])))
                return

    def finish(self) -> None:
        self.look_for_loss(None)
        step = self.findings.step
        if step.passes or step.rates or step.has_bad_loss or step.has_bad_gradient:
            self.end_step()
        if self.is_on:
            self._read()
