"""Keeps the calls of a forward pass, without their activations, so that it can be run again on copies."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import count

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.audit.capture.invocation import Invocation
from gradlint.audit.dataflow.events import Op
from gradlint.audit.dataflow.weights import readable
from gradlint.call.source_location import Line, own_line
from gradlint.call.tensors import node_of
from gradlint.op_rules.dataflow import REARRANGEMENTS
from gradlint.torch_private import current_node, has_saved_tensor_hooks, in_function_forward, view_base


@dataclass(eq=False, repr=False)
class Value:
    """One of the outputs of an entry, or else a tensor from outside: a weight, a buffer or data."""

    outside: Tensor | None = None
    entry: Entry | None = None
    position: int = 0
    # It is a weight, or was made from one.
    has_weights: bool = False

    @property
    def origin(self) -> Value:
        """The value that this one is a rearrangement of."""
        value = self
        while value.entry and value.entry.call.name in REARRANGEMENTS:
            value = next(iter(value.entry.inputs.values()))
        return value


@dataclass(eq=False, repr=False)
class Entry:
    number: int
    call: Invocation
    line: Line
    inputs: dict[str, Value] = field(default_factory=dict)
    # Training kept no graph for outputs of this many bytes, and a rerun will.
    added_bytes: int = 0


class Tape:
    """An entry lives only as long as a tensor that was made from it, so a pass that leads to no loss costs nothing."""

    def __init__(self) -> None:
        self._values = WeakIdKeyDictionary()
        self._numbers = count()

    def _value(self, tensor: Tensor) -> Value:
        value: Value | None = self._values.get(tensor)
        # A Function that returns its input, as a module's backward hook does, gives a view of it.
        if value is None and (base := view_base(tensor)) is not None and base.is_set_to(tensor):
            value = self._values.get(base)
        return value or Value(tensor, has_weights=isinstance(tensor, nn.Parameter) or node_of(tensor) is not None)

    def follow(self, op: Op) -> None:
        if op.call is None or current_node() is not None:
            return
        # What runs under no_grad is a constant by design. A reentrant checkpoint only puts its graph off.
        if not (torch.is_grad_enabled() or in_function_forward()):
            return
        inputs = {name: self._value(tensor) for name, tensor in op.tensors.items()}
        has_weights = any(value.has_weights for value in inputs.values())
        if not (has_weights or op.name in REARRANGEMENTS):
            return
        entry = Entry(next(self._numbers), op.call, own_line(), inputs)
        for position, output in enumerate(op.outputs):
            # Indices and masks keep the values that they had, so that every shape is the same in a rerun.
            if output.is_floating_point() or output.is_complex():
                self._values[output] = Value(None, entry, position, has_weights)
                if view_base(output) is None and (node_of(output) is None or has_saved_tensor_hooks()):
                    entry.added_bytes += output.numel() * output.element_size()

    def entries_behind(self, tensors: list[Tensor]) -> list[Entry]:
        """Returns the entries that these tensors were made by, in the order in which they ran."""
        found: set[Entry] = set()
        waiting = list(map(self._value, tensors))
        while waiting:
            if (entry := waiting.pop().entry) and entry not in found:
                found.add(entry)
                waiting += entry.inputs.values()
        return sorted(found, key=lambda entry: entry.number)


def copy_data(entries: list[Entry]) -> None:
    """Gives these entries their own copies of all but the weights, since the program may reuse its buffers."""
    values = [value for entry in entries for value in entry.inputs.values() if value.outside is not None]
    copies: dict[int, Tensor] = {}
    for value, tensor in [(value, value.outside) for value in values]:
        if tensor is not None and not isinstance(tensor, nn.Parameter) and readable(tensor) is not None:
            if id(tensor) not in copies:
                copies[id(tensor)] = tensor.detach().clone()
            value.outside = copies[id(tensor)]
