"""A graph that Dynamo has traced, with the code that a backend compiled from it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from gradlint.call.tensors import tensors_among
from gradlint.op_rules.conventions import CUTS_BY_DESIGN
from gradlint.op_rules.names import public_name
from gradlint.op_rules.namespaces import CHECKPOINT, CONVENTION_STEMS, is_torchs_own
from gradlint.op_rules.watched import is_collective
from gradlint.torch_private import example_value, is_higher_order, is_module_state, placeholder_label


def _requires_grad(node: Node) -> bool:
    return any(tensor.requires_grad for tensor in tensors_among(example_value(node)))


def _op_name(node: Node) -> str:
    return node.target if isinstance(node.target, str) else public_name(node.target)


def _float_dtypes(node: Node) -> set[torch.dtype]:
    return {tensor.dtype for tensor in tensors_among(example_value(node)) if tensor.is_floating_point()}


def _may_cut(node: Node) -> bool:
    """Returns whether the gradient through this node may by design not be the derivative, as that of a `detach`."""
    name = _op_name(node)
    if node.op != "placeholder" and (name in CUTS_BY_DESIGN or any(stem in name for stem in CONVENTION_STEMS)):
        return True
    floats = _float_dtypes(node)
    reads_values = not (name.endswith("_like") or name.startswith("new_") or name in ("to", "type_as", "getitem"))
    return bool(floats) and reads_values and not _requires_grad(node) and any(map(_requires_grad, node.all_input_nodes))


def _behind_cuts(graph: GraphModule) -> set[str]:
    """Returns the names of the nodes from which a value flows into a cut."""
    found: set[str] = set()
    for node in reversed(graph.graph.nodes):
        if node.name in found or _may_cut(node):
            found.update(source.name for source in node.all_input_nodes)
    return found


def _checkpointed(block: GraphModule, *arguments: Any) -> Any:
    return checkpoint(block, *arguments, use_reentrant=False)


def _eager_copy(graph: GraphModule) -> GraphModule:
    nodes = copy.deepcopy(graph.graph)
    for node in nodes.nodes:
        node.meta = {}  # It would keep the compiler's fake tensors alive.
        # Run eagerly, Dynamo's own checkpoint draws new dropout masks when it recomputes.
        if is_higher_order(node.target) and node.target.name() == CHECKPOINT:
            node.target, node.kwargs = _checkpointed, {}
    copied = GraphModule(graph, nodes)
    for name, part in list(copied.named_children()):
        if isinstance(part, GraphModule):
            setattr(copied, name, _eager_copy(part))
    return copied


class TracedGraph:
    """Calling it runs a copy of the graph eagerly, since a backend may rewrite the one that it is given."""

    compiled: Callable[..., Any]

    def __init__(self, graph: GraphModule) -> None:
        self.graph = _eager_copy(graph)
        names = [node.name for node in graph.graph.nodes if node.op == "placeholder"]
        labels = list(map(placeholder_label, names))
        self.labels = labels if len(set(labels)) == len(labels) else names
        # These are the positions of the inputs that may be the program's data.
        self.data_inputs = {self.labels[index]: index for index, name in enumerate(names) if not is_module_state(name)}
        behind_cuts = _behind_cuts(graph)
        # The gradients of these inputs need not be derivatives.
        self.cut_inputs = {label for label, name in zip(self.labels, names, strict=True) if name in behind_cuts}
        parts = [part for part in graph.modules() if isinstance(part, GraphModule)]
        nodes = [node for part in parts for node in part.graph.nodes]
        targets = [node.target for node in nodes if node.op == "call_function"]
        # These are the dtypes that it computes in, and the names of its ops on floats. Older compilers leave torch's
        # own modules whole, and then the ops are not all known.
        self.dtypes = {dtype for node in nodes for dtype in _float_dtypes(node)}
        self.op_names = {_op_name(node) for node in nodes if any(map(_float_dtypes, node.all_input_nodes))}
        self.calls_modules = any(node.op == "call_module" for node in nodes)
        self.communicates = any(map(is_collective, targets))
        # It holds a custom Function, op or kernel, whose faults the eager graph shares.
        self.has_custom_code = not all(map(is_torchs_own, targets))

    def own_tensors(self) -> dict[str, Tensor]:
        """Older compilers leave a module's weights in the graph, where newer ones pass them in."""
        return dict(self.graph.named_parameters()) | dict(self.graph.named_buffers())

    def __call__(self, /, **named: Any) -> Any:
        arguments = tuple(named.pop(label) for label in self.labels)
        return torch.func.functional_call(self.graph, named, arguments)

    def run_compiled(self, /, **named: Any) -> Any:
        return self.compiled(*(named[label] for label in self.labels))
