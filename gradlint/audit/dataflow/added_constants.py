"""Finds the values without a gradient that are added to a loss element by element, before its sum or mean."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.audit.dataflow.events import Op
from gradlint.audit.dataflow.values import Cut, How, ValueFlow
from gradlint.audit.dataflow.weights import readable
from gradlint.call.source_location import Line, own_line
from gradlint.call.tensors import node_of
from gradlint.op_rules.dataflow import LINEAR_NODES, MINUS, PLUS, SCALING_NODES
from gradlint.torch_private import sequence_number

_ADDED = "gradlint added constant"
# A discrete or sampled value in a tensor of losses is a mask, a margin or a reward, and never had a gradient.
_NEVER_HAD_GRADIENT = (How.STEP_FUNCTION, How.SAMPLE)


@dataclass(eq=False)
class AddedConstant:
    cut: Cut
    weights: int
    added_at: Line
    mean: Tensor
    # These are the sequence numbers of the autograd nodes whose results it was made from.
    sources: frozenset[int]
    # The backward pass measures how much it adds to the loss.
    size: float = 0.0


def _linear_inputs(node: Any) -> list[Any]:
    """Returns the nodes that this one passes a gradient to, if its op is linear in their results."""
    following = [each for each, _ in node.next_functions]
    if node.name().startswith(SCALING_NODES):
        is_divisor = node.name().startswith("Div") and following[0] is None
        if is_divisor or sum(each is not None for each in following) > 1:
            return []
    elif not node.name().startswith(LINEAR_NODES):
        return []
    return [each for each in following if each is not None]


def _linear_parts(tensors: Iterable[Tensor]) -> set[Any]:
    """Returns the nodes of these tensors, and those whose results they are linear in."""
    found = set(map(node_of, tensors)) - {None}
    waiting = list(found)
    while waiting:
        new = set(_linear_inputs(waiting.pop())) - found
        found |= new
        waiting += new
    return found


class AddedConstants:
    """A constant that is subtracted is left alone, since it is a baseline or the other half of a log-ratio.

    So is one that is subtracted and added back, as the maximum in a log-sum-exp is.
    """

    def __init__(self, values: ValueFlow, in_backward: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        self._values, self._on_gradient = values, in_backward(self._measure)
        self.forget()

    def forget(self) -> None:
        # Each tensor that was cut off the graph has its `sources`, unless it is the negative of another.
        self._sources = WeakIdKeyDictionary()
        # Values from these cuts have been subtracted from ones that have a gradient.
        self._subtracted = 0

    def follow(self, op: Op) -> None:
        for output in op.outputs:
            if node_of(output) is not None:
                if op.name in PLUS and output.numel() > 1 and op.kwargs.get("alpha", 1) > 0:
                    self._mark(output, op.inputs)
                elif op.name in MINUS and op.inputs[-1] in self._sources:
                    self._subtracted |= self._values.flow_of(op.inputs[-1]).cuts
            elif output.is_floating_point() and op.name != "neg":
                inherited = [self._sources[tensor] for tensor in op.inputs if tensor in self._sources]
                if inherited or self._values.flow_of(output).cuts:
                    own = frozenset(map(sequence_number, _linear_parts(op.inputs)))
                    self._sources[output] = own.union(*inherited)

    def _mark(self, total: Tensor, operands: list[Tensor]) -> None:
        for operand in operands:
            if operand in self._sources and not operand.requires_grad and (values := readable(operand)) is not None:
                flow = self._values.flow_of(operand)
                cuts = self._values.cuts_in(flow)
                if cuts and cuts[-1].how not in _NEVER_HAD_GRADIENT and not cuts[-1].bit & self._subtracted:
                    constant = AddedConstant(cuts[-1], flow.weights, own_line(), values.mean(), self._sources[operand])
                    node_of(total).metadata[_ADDED] = constant

    def watch(self, loss: Tensor) -> list[AddedConstant]:
        """Returns the constants that are terms of this loss. Its backward pass then gives each its `size`."""
        parts = _linear_parts([loss])
        marked = {node: node.metadata.pop(_ADDED) for node in parts if _ADDED in node.metadata}
        # One that is made from another term stands in for that, as in a straight-through sum or a scaled gradient.
        numbers = set(map(sequence_number, parts))
        terms = {node: constant for node, constant in marked.items() if constant.sources.isdisjoint(numbers)}
        for node, constant in terms.items():
            node.register_prehook(partial(self._on_gradient, constant))
        return list(terms.values())

    @staticmethod
    def _measure(constant: AddedConstant, grad_outputs: Any) -> None:
        if (gradient := readable(grad_outputs[0])) is not None:
            constant.size = abs(float(gradient.float().sum()) * float(constant.mean))
