"""Follows which weights each value was made from, whether or not autograd follows it too."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.audit.capture.graphs import TracedGraph
from gradlint.audit.dataflow.events import Op
from gradlint.audit.dataflow.weights import Weights
from gradlint.call.source_location import Line, calling_code, own_line
from gradlint.call.tensors import node_of, storage_of
from gradlint.op_rules.conventions import ROUNDINGS
from gradlint.op_rules.dataflow import AUTOGRAD_GRAD, GRAD_MODE_SWITCH, READ_FIRST_TENSOR, READ_NO_VALUES, TO_PYTHON
from gradlint.torch_private import in_function_forward


class How(Enum):
    """A way for a value to leave the autograd graph. Each has a phrase for what happened, and the usual fix."""

    DETACH = ".detach() cuts the graph", "remove the .detach()"
    DATA = ".data cuts the graph", "use the tensor itself, without .data"
    PYTHON = "the value leaves torch, as a Python number or a NumPy array", "keep it a tensor, and compute with torch"
    NEW_TENSOR = "a new tensor is made from the values, without their graph", "use the tensor itself, or torch.stack"
    NO_GRAD = "the code runs with gradients turned off", "run it with gradients on"
    STEP_FUNCTION = "the value is rounded or made discrete, which has no slope", "use a soft or straight-through form"
    CHECKPOINT = (
        "a reentrant checkpoint has no input that requires a gradient, and so has no backward",
        "pass use_reentrant=False, or make its input require a gradient",
    )
    AUTOCAST = (
        "autocast reuses a cast of the weights that it made while gradients were off",
        "make the no_grad pass in an autocast block of its own, or pass cache_enabled=False",
    )
    SAMPLE = "a distribution's sample() has no gradient", "use rsample()"
    STATE_DICT = "state_dict() gives the weights without their graph", "use parameters()"
    GRADIENT = "torch.autograd.grad gives a gradient that has no graph of its own", "pass create_graph=True"
    UNKNOWN = (
        "autograd has no way back to weights that are used here",
        "check that backward() is not given other `inputs`, and that no autocast block also holds a no_grad pass",
    )
    COMPILED = "the compiled code cuts the graph", "run it once without torch.compile, to learn the line"

    def __init__(self, phrase: str, fix: str) -> None:
        self.phrase, self.fix = phrase, fix


_BY_NAME = {"detach": How.DETACH, "detach_": How.DETACH, "data": How.DATA, "checkpoint": How.CHECKPOINT}
# torch's own functions make some cuts on the program's behalf.
_BY_CALLER = {"sample": How.SAMPLE, "state_dict": How.STATE_DICT}


class Flow(NamedTuple):
    """Where a value came from. Each field is a set, held as the bits of an int."""

    # The value depends on these weights.
    weights: int = 0
    # A gradient can pass from the value back to these of them.
    connected: int = 0
    # The value has passed through these cuts.
    cuts: int = 0


def joined(flows: Iterable[Flow]) -> Flow:
    weights = connected = cuts = 0
    for flow in flows:
        weights, connected, cuts = weights | flow.weights, connected | flow.connected, cuts | flow.cuts
    return Flow(weights, connected, cuts)


@dataclass
class Cut:
    """A line on which values leave the autograd graph."""

    how: How
    line: Line
    # What is cut here had been computed with a graph, and is not a weight itself.
    is_of_activation: bool
    bit: int
    # These weights are cut off here.
    weights: int = 0


@dataclass
class _Memory:
    """The flow of the values in one storage. `detached` is for the tensors on it that are outside the graph."""

    flow: Flow
    detached: Flow


def memory_of(tensor: Tensor) -> object:
    """Returns what a tensor shares with its views and its detached forms."""
    storage = storage_of(tensor)
    return tensor if storage is None else storage


def leaves_torch(op: Op) -> bool:
    return op.name in TO_PYTHON and not op.outputs and bool(op.inputs)


class ValueFlow:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        # These weights have gone into code whose ops are not seen, and which may not have used them.
        self.unseen = 0
        self.forget()

    def forget(self) -> None:
        self._memory = WeakIdKeyDictionary()
        # Gradients are off, and were turned off on this line.
        self._turned_off_at: Line | None = None
        self._cuts: dict[tuple[How, Line, bool], Cut] = {}
        # This is the flow of all the values that have left torch.
        self.left_torch = Flow()

    def flow_of(self, tensor: Tensor) -> Flow:
        if weight := self._weights.find(tensor):
            return Flow(weight.bit, weight.bit)
        memory = None if isinstance(tensor, torch.nn.Parameter) else self._memory.get(memory_of(tensor))
        if memory is None:
            return Flow()
        return memory.detached if node_of(tensor) is None and memory.detached.cuts else memory.flow

    def cuts_in(self, flow: Flow) -> list[Cut]:
        """Returns the cuts that a value has passed through, in the order in which they were first met."""
        return [cut for cut in self._cuts.values() if cut.bit & flow.cuts]

    def _cut(self, how: How, flow: Flow, op: Op) -> Flow:
        line = (how is How.NO_GRAD and not torch.is_inference_mode_enabled() and self._turned_off_at) or own_line()
        how = next((_BY_CALLER[name] for name in calling_code().torch_functions if name in _BY_CALLER), how)
        is_of_activation = not any(tensor.requires_grad and node_of(tensor) is None for tensor in op.inputs)
        new = Cut(how, line, is_of_activation, 1 << len(self._cuts))
        cut = self._cuts.setdefault((how, line, is_of_activation), new)
        cut.weights |= flow.connected
        return Flow(flow.weights, 0, flow.cuts | cut.bit)

    @staticmethod
    def _how_cut(op: Op, output: Tensor) -> How | None:
        """Returns None if a gradient can pass from this output to the op's inputs."""
        if op.name in _BY_NAME:
            return _BY_NAME[op.name]
        if op.name in ROUNDINGS or not (output.is_floating_point() or output.is_complex()):
            return How.STEP_FUNCTION
        if op.function_node is not None:
            return None if op.function_node.next_functions else How.NO_GRAD
        # Inside a reentrant checkpoint nothing has a graph yet.
        if node_of(output) is not None or in_function_forward() or any(output is given for given in op.inputs):
            return None
        if op.name == AUTOGRAD_GRAD:
            return How.GRADIENT
        if not torch.is_grad_enabled():
            return How.NO_GRAD
        return How.AUTOCAST if op.call and op.call.autocast and not op.is_opaque else How.NEW_TENSOR

    def _through_unseen_code(self, op: Op, flow: Flow) -> Flow:
        self.unseen |= flow.weights
        graph = op.call.fn if op.call else None
        if not isinstance(graph, TracedGraph):
            return flow
        behind_cuts = joined(self.flow_of(op.tensors[name]) for name in graph.cut_inputs & op.tensors.keys())
        return joined([flow, self._cut(How.COMPILED, behind_cuts, op)]) if behind_cuts.connected else flow

    def follow(self, op: Op) -> None:
        if op.name == GRAD_MODE_SWITCH:
            self._turned_off_at = None if op.args[0] else self._turned_off_at or own_line()
        if op.is_in_place and op.outputs:
            self._weights.note_write(op.outputs[0])
        if op.name in READ_NO_VALUES:
            return
        flow = joined(map(self.flow_of, op.inputs[:1] if op.name in READ_FIRST_TENSOR else op.inputs))
        if not flow.weights:
            return
        if leaves_torch(op):
            self.left_torch = joined([self.left_torch, self._cut(How.PYTHON, flow, op) if flow.connected else flow])
        if op.call:
            has_graph = any(node_of(output) is not None for output in op.outputs) or op.function_node is not None
            for tensor in op.inputs:
                self._weights.note_use(tensor, has_graph)
        if op.is_opaque:
            flow = self._through_unseen_code(op, flow)
        for output in op.outputs:
            how = self._how_cut(op, output) if flow.connected else None
            self._store(op, output, self._cut(how, flow, op) if how else flow)

    def _store(self, op: Op, output: Tensor, flow: Flow) -> None:
        key = memory_of(output)
        memory = self._memory.get(key) or self._memory.setdefault(key, _Memory(Flow(), Flow()))
        is_alias = any(memory_of(given) is key for given in op.inputs)
        if is_alias and node_of(output) is None and not flow.connected:
            memory.detached = joined([memory.detached, flow])
        else:
            memory.flow = joined([memory.flow, flow])
