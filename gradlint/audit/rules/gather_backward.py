"""A gather across ranks passes gradients back, if the loss depends on what it gathered."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.audit.capture.tensors import is_dtensor
from gradlint.audit.dataflow.events import BackwardPass, Op, OptimizerStep
from gradlint.audit.dataflow.measurements import Measurements
from gradlint.audit.dataflow.replicas import ddp_groups
from gradlint.audit.dataflow.values import memory_of
from gradlint.audit.dataflow.weights import Norms, Weight, total_norm
from gradlint.audit.rules.rule import Finding, Rule
from gradlint.call.source_location import Line, own_line
from gradlint.call.tensors import node_of, tensors_among
from gradlint.op_rules.dataflow import COPIES, MULTIPLICATIONS, READ_NO_VALUES
from gradlint.report.wording import percent
from gradlint.results import RuleName
from gradlint.torch_private import in_function_forward

_GATHERED = "gradlint gathered"


class _Gather(NamedTuple):
    line: Line
    # What was gathered had a graph that leads to these weights.
    weights: int
    ranks: tuple[int, ...]
    # A custom Function made it, whose backward keeps only this rank's part of the gradient.
    is_sliced: bool = False


class GatherBackward(Rule):
    """The gathered values are followed until they enter the graph, as constants, and that node is marked."""

    name = RuleName.GATHER_BACKWARD

    def __init__(self, measured: Measurements) -> None:
        super().__init__(measured)
        self._settled: set[Line] = set()
        self.forget()

    def forget(self) -> None:
        self._gathered = WeakIdKeyDictionary()
        # The custom Function whose forward is running has made this gather.
        self._in_function: _Gather | None = None
        # The running pass has met these, and the losses of this step have nothing that makes up for these.
        self._reached: set[_Gather] = set()
        self._in_loss: set[_Gather] = set()
        self._after_backward: Norms = {}
        # Gathered values have entered a graph since the last pass.
        self._has_entered = False

    def after_gather(self, given: Tensor, gathered: list[Tensor], group: Any) -> None:
        """Keys from a no_grad pass never had a gradient to lose. Detached numbers, one for each sample, are metrics."""
        self.has_examined = True
        flow = self.measured.values.flow_of(given)
        weights = flow.connected
        if given.dim() > 1 and given.shape[-1] > 1:
            for cut in self.measured.values.cuts_in(flow):
                weights |= cut.weights & flow.weights if cut.is_of_activation else 0
        if not (weights and given.numel() > 1 and group.size() > 1):
            return
        gather = _Gather(own_line(), weights, tuple(dist.get_process_group_ranks(group)))
        if in_function_forward():
            self._in_function = gather._replace(is_sliced=True)
        else:
            self._gathered.update(dict.fromkeys(map(memory_of, gathered), gather))

    def _watch_backward(self, node: Any, gather: _Gather) -> None:
        """A backward that reduces over the ranks gives something other than this rank's part of what it was given."""
        own_parts: list[Tensor] = []

        def before(grad_outputs: Any) -> None:
            whole = torch.cat([gradient.detach().flatten() for gradient in tensors_among(grad_outputs)])
            own_parts[:] = [whole.chunk(len(gather.ranks))[gather.ranks.index(dist.get_rank())]]

        def after(gradients: Any, grad_outputs: Any) -> None:
            if own_parts[0].any() and any(own_parts[0].equal(each.flatten()) for each in tensors_among(gradients)):
                self._reached.add(gather)

        node.register_prehook(self.measured.in_backward(before))
        node.register_hook(self.measured.in_backward(after))

    def after_op(self, op: Op) -> None:
        in_function, self._in_function = self._in_function, None
        if in_function and op.function_node is not None:
            self._watch_backward(op.function_node, in_function)
        if not self._gathered or op.name in READ_NO_VALUES:
            return
        gather = next(filter(None, (self._gathered.get(memory_of(tensor)) for tensor in op.inputs)), None)
        if gather is None:
            return
        for output in op.outputs:
            node = node_of(output) if op.function_node is None else op.function_node
            if node is not None:
                node.metadata[_GATHERED], self._has_entered = gather, True
            # A statistic of the gathered values, or anything computed under no_grad, is meant to be a constant.
            elif op.name in COPIES or (torch.is_grad_enabled() and output.is_floating_point() and output.dim() > 1):
                self._gathered[memory_of(output)] = gather

    def after_backward(self, backward: BackwardPass) -> None:
        self._after_backward = backward.after
        if self._has_entered:
            self._reached |= {node.metadata[_GATHERED] for node in backward.nodes if _GATHERED in node.metadata}
        if self._reached:
            losses = filter(None, map(self.measured.terms.of, backward.roots))
            products = [term for loss in losses for term, _ in loss.linear_parts() if term.op in MULTIPLICATIONS]
            factors = {part.number for term in products for part in term.operands if not part.flow.connected}
            # If every rank computes the whole loss, a factor of the number of ranks makes up for DDP's average.
            self._in_loss |= {gather for gather in self._reached if len(gather.ranks) not in factors}
        # What is left in a queue belongs to an earlier forward pass.
        self._gathered, self._reached, self._has_entered = WeakIdKeyDictionary(), set(), False

    def before_step(self, step: OptimizerStep) -> None:
        for gather in self._in_loss:
            weights = [weight for weight in step.weights if weight.bit & gather.weights]
            if weights and gather.line not in self._settled:
                self._settled.add(gather.line)
                self._judge(gather, weights, step)
        self._gathered.clear()

    def _judge(self, gather: _Gather, weights: list[Weight], step: OptimizerStep) -> None:
        ranks, groups = len(gather.ranks), ddp_groups(self.measured.weights)
        before, now = total_norm(self._after_backward, weights), total_norm(step.norms, weights)
        if before and math.isclose(now, ranks * before, rel_tol=1e-3):
            return
        is_averaged = any(tuple(groups.get(weight, ())) == gather.ranks for weight in weights)
        # Under tensor parallelism, a backward that only slices is right.
        if gather.is_sliced and not is_averaged:
            return
        if not (is_averaged or any(is_dtensor(weight.tensor) for weight in weights)):
            self.obstacle = (
                f"the gather at {gather.line} has no backward, which is right only if every rank computes the whole "
                "loss and the gradients are summed, and how this program combines them is not known"
            )
            return
        what = "its backward keeps only this rank's part" if gather.is_sliced else "this gather has no backward"
        message = (
            f"the loss depends on values that are gathered here, and {what}. The rows from other ranks, "
            f"{percent(1 - 1 / ranks)} of all, pass no gradient back. Where every rank computes the whole loss, the "
            f"gradient is 1/{ranks} of what one process would get"
        )
        fix = "gather with torch.distributed.nn.functional.all_gather"
        names = [weight.name for weight in weights]
        self.report(Finding("fail", "no-backward", gather.line, names, message, fix, self.measured.step))
