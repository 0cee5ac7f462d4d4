"""Follows the square that broadcasting makes of a column (B, 1) and a vector (B,), as far as a loss's sum or mean."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.audit.dataflow.events import BackwardPass, Op
from gradlint.audit.dataflow.values import memory_of
from gradlint.audit.dataflow.weights import readable
from gradlint.call.source_location import Line, own_line
from gradlint.call.tensors import node_of
from gradlint.op_rules.dataflow import CLASS_LOSSES, DETACHES, MEANS, RESHAPES, SUMS, is_loss
from gradlint.op_rules.step_ops import OpKind, op_kind

_AVERAGED = "gradlint averaged broadcast"


class Broadcast(NamedTuple):
    """This op pairs each of `samples` samples with every other."""

    name: str
    line: Line
    samples: int
    # The program gave the column its second axis, or made both operands from one tensor, as a loss over pairs does.
    # Or the vector is no batch, and only happens to be as long as one.
    looks_meant: bool
    # A loss function compares the result with a tensor of another shape, which no loss over pairs does.
    is_certain: bool = False


def _is_at_most_a_matrix(tensor: Tensor) -> bool:
    return not (is_lazy(tensor) or tensor.is_nested) and tensor.dim() <= 2


def _is_table(vector: Tensor) -> bool:
    """Returns whether a vector is a weight, or rises as a list of quantiles or thresholds does."""
    values = readable(vector)
    return isinstance(vector, Parameter) or values is None or bool((values[1:] > values[:-1]).all())


def _is_elementwise(op: Op) -> bool:
    if op.name in DETACHES or (is_loss(op.name) and op.name not in CLASS_LOSSES):
        return True
    return op.call is not None and not op.is_opaque and op_kind(op.call.fn) in (OpKind.ELEMENTWISE, OpKind.COPY)


class Broadcasts:
    """A square is followed through elementwise ops, until it meets a true matrix, such as a product or a mask."""

    def __init__(self) -> None:
        self._squares = WeakIdKeyDictionary()
        # These columns were made from a vector, by giving it an axis.
        self._columns = WeakIdKeyDictionary()
        self._has_averaged = False

    def follow(self, op: Op) -> None:
        if len(op.outputs) != 1 or not op.inputs or not all(map(_is_at_most_a_matrix, op.inputs + op.outputs)):
            return
        output = op.outputs[0]
        if output.shape[1:] == (1,):
            is_given_axis = (op.name in RESHAPES or op.name == "getitem") and op.inputs[0].dim() == 1
            if is_given_axis or any(tensor in self._columns for tensor in op.inputs):
                self._columns[output] = None
        elif not (broadcast := self._behind(op)):
            self._squares.pop(output, None)
        elif output.dim() == 2:
            self._squares[output] = broadcast
        elif not output.dim() and (node := node_of(output)) is not None:
            is_certain = is_loss(op.name) and len({tensor.shape for tensor in op.inputs[:2]}) > 1
            if is_certain or not broadcast.looks_meant:
                node.metadata[_AVERAGED], self._has_averaged = broadcast._replace(is_certain=is_certain), True

    def _behind(self, op: Op) -> Broadcast | None:
        """Returns the broadcast that this op makes, or that made every matrix among its inputs."""
        if not (op.name in SUMS or op.name in MEANS or _is_elementwise(op)):
            return None
        if matrices := [tensor for tensor in op.inputs if tensor.dim() == 2 and min(tensor.shape) > 1]:
            return self._squares.get(matrices[0]) if all(tensor in self._squares for tensor in matrices) else None
        for vector in (tensor for tensor in op.inputs if tensor.dim() == 1 and len(tensor) > 1):
            for column in (tensor for tensor in op.inputs if tensor.shape == (len(vector), 1)):
                looks_meant = column in self._columns or memory_of(column) is memory_of(vector) or _is_table(vector)
                return Broadcast(op.name, own_line(), len(vector), looks_meant)
        return None

    def in_loss(self, backward: BackwardPass) -> list[Broadcast]:
        """Returns the broadcasts whose sum or mean this pass went through."""
        nodes = backward.nodes if self._has_averaged else ()
        return [node.metadata[_AVERAGED] for node in nodes if _AVERAGED in node.metadata]
