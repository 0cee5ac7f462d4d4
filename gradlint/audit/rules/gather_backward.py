"""A gather across ranks passes gradients back, if the loss depends on what it gathered."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.audit.dataflow.events import BackwardPass, Op, OptimizerStep
from gradlint.audit.dataflow.measurements import Measurements
from gradlint.audit.dataflow.replicas import ddp_groups
from gradlint.audit.dataflow.values import memory_of
from gradlint.audit.dataflow.weights import Norms, total_norm
from gradlint.audit.rules.rule import Finding, Rule, percent
from gradlint.call.source_location import Line, own_line
from gradlint.op_rules.dataflow import COPIES, READ_NO_VALUES
from gradlint.results import RuleName

_GATHERED = "gradlint gathered"


class _Gather(NamedTuple):
    line: Line
    # What was gathered had a graph that leads to these weights.
    weights: int
    ranks: int


class GatherBackward(Rule):
    """The gathered values are followed until they enter the graph, as constants, and that node is marked."""

    name = RuleName.GATHER_BACKWARD

    def __init__(self, measured: Measurements) -> None:
        super().__init__(measured)
        self._settled: set[Line] = set()
        self.forget()

    def forget(self) -> None:
        self._gathered = WeakIdKeyDictionary()
        self._in_loss: set[_Gather] = set()
        self._after_backward: Norms = {}

    def after_gather(self, given: Tensor, gathered: list[Tensor], ranks: int) -> None:
        """Keys from a no_grad pass never had a gradient to lose. Detached numbers, one for each sample, are metrics."""
        self.has_examined = True
        flow = self.measured.values.flow_of(given)
        weights = flow.connected
        if given.dim() > 1 and given.shape[-1] > 1:
            for cut in self.measured.values.cuts_in(flow):
                weights |= cut.weights & flow.weights if cut.is_of_activation else 0
        if weights and given.numel() > 1 and ranks > 1:
            self._gathered.update(dict.fromkeys(map(memory_of, gathered), _Gather(own_line(), weights, ranks)))

    def after_op(self, op: Op) -> None:
        if not self._gathered or op.name in READ_NO_VALUES:
            return
        gather = next(filter(None, (self._gathered.get(memory_of(tensor)) for tensor in op.inputs)), None)
        if gather is None:
            return
        for output in op.outputs:
            node = op.function_node or output.grad_fn
            if node is not None:
                node.metadata[_GATHERED] = gather
            # A statistic of the gathered values, or anything computed under no_grad, is meant to be a constant.
            elif op.name in COPIES or (torch.is_grad_enabled() and output.is_floating_point() and output.dim() > 1):
                self._gathered[memory_of(output)] = gather

    def before_backward(self, backward: BackwardPass) -> None:
        if not self._gathered:
            return
        gathers = {node.metadata[_GATHERED] for node in backward.nodes if _GATHERED in node.metadata}
        losses = filter(None, map(self.measured.terms.of, backward.roots))
        products = [term for loss in losses for term, _ in loss.linear_parts() if term.op.startswith(("mul", "rmul"))]
        factors = {part.number for term in products for part in term.operands if not part.flow.connected}
        # If every rank computes the whole loss, a factor of the number of ranks makes up for DDP's average.
        self._in_loss |= {gather for gather in gathers if gather.ranks not in factors}
        # What is left in a queue belongs to an earlier forward pass.
        self._gathered.clear()

    def after_backward(self, backward: BackwardPass) -> None:
        self._after_backward = backward.after

    def before_step(self, step: OptimizerStep) -> None:
        for gather in self._in_loss:
            weights = [weight for weight in step.weights if weight.bit & gather.weights]
            if weights and gather.line not in self._settled:
                self._settled.add(gather.line)
                self._judge(gather, step)
        self._gathered.clear()

    def _judge(self, gather: _Gather, step: OptimizerStep) -> None:
        weights = [weight for weight in step.weights if weight.bit & gather.weights]
        before, now = total_norm(self._after_backward, weights), total_norm(step.norms, weights)
        if before and math.isclose(now, gather.ranks * before, rel_tol=1e-3):
            return
        replicas = ddp_groups(self.measured.weights)
        if not any(weight in replicas or hasattr(weight.tensor, "placements") for weight in weights):
            self.obstacle = (
                f"the gather at {gather.line} has no backward, which is right only if every rank computes the whole "
                "loss and the gradients are summed, and how this program combines them is not known"
            )
            return
        message = (
            "the loss depends on values that are gathered here, and this gather has no backward. The rows from other "
            f"ranks, {percent(1 - 1 / gather.ranks)} of all, pass no gradient back. Where every rank computes the whole "
            f"loss, the gradient is 1/{gather.ranks} of what one process would get"
        )
        fix = "gather with torch.distributed.nn.functional.all_gather"
        names = [weight.name for weight in weights]
        self.report(Finding("fail", "no-backward", gather.line, names, message, fix, self.measured.step))
