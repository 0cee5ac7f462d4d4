"""Finds where gradients enter and leave the autograd nodes of one call, and registers hooks there.

The hooks see what this call alone produced, before the engine adds other calls' gradients to it.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradlint.audit.capture.tensors import is_plain
from gradlint.call.replay import Named
from gradlint.errors import Unsupported
from gradlint.torch_private import is_cast_node, leaf_of, next_sequence_number, sequence_number, view_base

# An edge of the autograd graph is a node's id and one of its input slots, or for a leaf, None and the tensor's id.
Edge = tuple[int | None, int]
_node_ids = count()


def _node_id(node: Any) -> int:
    """Returns an id that, unlike a sequence number, is unique across threads.

    That matters because an accelerator's backward thread reruns a checkpoint's forward.
    """
    return int(node.metadata.setdefault("gradlint", next(_node_ids)))


class Endpoint(NamedTuple):
    """An input or output of a call, with the edge that its gradient travels along."""

    name: str
    edge: Edge
    # A view's gradient may travel inside its base's. Then this has the base's shape and strides, and the view's shape,
    # strides and offset.
    view: tuple[Any, ...] | None = None

    def gradient(self, on_edge: Tensor | None) -> Tensor | None:
        """Returns this tensor's part of the gradient on its edge."""
        if on_edge is None or self.view is None:
            return on_edge
        base_shape, base_stride, shape, stride, offset = self.view
        if on_edge.stride() != base_stride:
            on_edge = on_edge.new_empty_strided(base_shape, base_stride).copy_(on_edge)
        return on_edge.as_strided(shape, stride, on_edge.storage_offset() + offset)


def _endpoint(name: str, tensor: Tensor, base: Tensor | None) -> Endpoint:
    owner = tensor if base is None else base
    edge = (None, id(owner)) if owner.grad_fn is None else (_node_id(owner.grad_fn), owner.output_nr)
    if base is None:
        return Endpoint(name, edge)
    offset = tensor.storage_offset() - base.storage_offset()
    return Endpoint(name, edge, (base.shape, base.stride(), tensor.shape, tensor.stride(), offset))


def _edge(node: Any, slot: int) -> Edge:
    leaf = leaf_of(node)
    return (_node_id(node), slot) if leaf is None else (None, id(leaf))


class GradientHooks:
    """The hooks of one call. This object keeps no autograd node alive.

    It must be made before the call, because an in-place call gives its `target` another node.
    """

    def __init__(self, tensors: Named, target: str | None, autocast: bool) -> None:
        self._target, self._autocast = target, autocast
        # Changing a view in place rewrites the history of its base.
        inputs = (
            _endpoint(n, t, view_base(t) if n == target and is_plain(t) else None)
            for n, t in tensors.items()
            if t.requires_grad
        )
        self._inputs_by_edge = {endpoint.edge: endpoint for endpoint in inputs}
        self._input_nodes = {node_id for node_id, _ in self._inputs_by_edge}
        self._first_number = next_sequence_number()
        # `register` fills these with the inputs and outputs that a gradient can pass through.
        self.inputs: dict[str, Endpoint] = {}
        self.outputs: dict[str, Endpoint] = {}
        # The gradient of each input is a sum of this many terms, one for each time that the call used it.
        self.terms: Counter[str] = Counter()

    def _made_by_call(self, node: Any) -> bool:
        if node is None or leaf_of(node) is not None:
            return False
        numbered_in_call = self._first_number <= sequence_number(node) < next_sequence_number()
        # An input that another thread made may have any sequence number.
        return numbered_in_call and _node_id(node) not in self._input_nodes

    def _input_at(self, node: Any, slot: int) -> Endpoint | None:
        endpoint = self._inputs_by_edge.get(_edge(node, slot))
        if endpoint is None and self._autocast and is_cast_node(node):
            # Autocast casts a weight once for all its uses, so beyond the cast their gradients are mixed.
            source = node.next_functions[0]
            return None if leaf_of(source[0]) is None else self._inputs_by_edge.get(_edge(*source))
        return endpoint

    def _output_nodes(self, outputs: Named, function_node: Any) -> dict[Any, list[Endpoint]]:
        if function_node is not None:
            # A custom Function's node has one slot for each position in the tuple that its forward returns.
            for name in outputs:
                if match := re.fullmatch(r"output(?:\[(\d+)\])?", name):
                    self.outputs[name] = Endpoint(name, (_node_id(function_node), int(match[1] or 0)))
            return {function_node: list(self.outputs.values())}
        nodes = defaultdict(list)
        for name, output in outputs.items():
            base = view_base(output) if is_plain(output) else None
            # The base is hooked if the view covers it, since an in-place activation would bypass the view's node.
            covers_base = base is not None and (base.numel(), base.dtype) == (output.numel(), output.dtype)
            if base is not None and not (self._target or (covers_base and self._made_by_call(base.grad_fn))):
                base = None
            node = (output if base is None else base).grad_fn
            if self._made_by_call(node):
                self.outputs[name] = _endpoint(name, output, base)
                nodes[node].append(self.outputs[name])
        return nodes

    def register(
        self,
        outputs: Named,
        function_node: Any,
        on_grad_outputs: Callable[[dict[str, Tensor | None]], None],
        on_gradients: Callable[[list[tuple[str, Tensor | None]]], None],
        may_entangle: bool = False,
    ) -> None:
        """Hooks the call's nodes. `function_node` is the node of a custom Function, and otherwise None.

        `on_gradients` runs once for each node that passes terms of the inputs' gradients out of the call. Unless
        `may_entangle`, this raises Unsupported if one output feeds another.
        """
        output_nodes = self._output_nodes(outputs, function_node)
        output_edges = {endpoint.edge for endpoint in self.outputs.values()}
        entangled = len(output_edges) < len(self.outputs)
        exits: dict[Any, list[tuple[int, Endpoint]]] = defaultdict(list)
        nodes, seen = list(output_nodes), set(output_nodes)
        while nodes:
            node = nodes.pop()
            for index, (following, slot) in enumerate(node.next_functions):
                if following is None:
                    continue
                if endpoint := self._input_at(following, slot):
                    exits[node].append((index, endpoint))
                    self.inputs[endpoint.name] = endpoint
                    self.terms[endpoint.name] += 1
                elif self._made_by_call(following):
                    entangled |= _edge(following, slot) in output_edges
                    if following not in seen:
                        seen.add(following)
                        nodes.append(following)
        if entangled and not may_entangle:
            raise Unsupported("one of its outputs feeds another, so their gradients cannot be told apart")
        for node, endpoints in output_nodes.items():
            node.register_prehook(partial(_before_node, on_grad_outputs, endpoints))
        for node, indexed in exits.items():
            node.register_hook(partial(_after_node, on_gradients, indexed))


# Inside a compiled training step, the compiler would take these hooks for the program's own code.
@torch.compiler.disable
def _before_node(callback: Any, outputs: list[Endpoint], grad_outputs: Any) -> None:
    callback({output.name: output.gradient(grad_outputs[output.edge[1]]) for output in outputs})


@torch.compiler.disable
def _after_node(callback: Any, inputs: list[tuple[int, Endpoint]], gradients: Any, grad_outputs: Any) -> None:
    callback([(endpoint.name, endpoint.gradient(gradients[index])) for index, endpoint in inputs])
