"""Records each graph that torch.compile makes as one call, whose reference is the same graph run eagerly."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from gradlint.audit.capture.invocation import Invocation
from gradlint.audit.hooks.torch_functions import RecordingMode
from gradlint.call.isolation import COLLECTIVE
from gradlint.op_rules.watched import is_collective
from gradlint.torch_private import around_graph_compiles, copy_backend_attributes, placeholder_label

NAME = "compiled graph"


class _EagerGraph:
    """Holds a copy of a graph, since a backend may rewrite the one that it is given."""

    def __init__(self, graph: GraphModule) -> None:
        self.graph = GraphModule(graph, copy.deepcopy(graph.graph))
        nodes = self.graph.graph.nodes
        for node in nodes:
            node.meta = {}  # It would keep the compiler's fake tensors alive.
        names = [node.name for node in nodes if node.op == "placeholder"]
        labels = list(map(placeholder_label, names))
        self.labels = labels if len(set(labels)) == len(labels) else names
        self.communicates = any(is_collective(node.target) for node in nodes)

    def __call__(self, /, **named: Any) -> Any:
        arguments = tuple(named.pop(label) for label in self.labels)
        return torch.func.functional_call(self.graph, named, arguments)

    def describe(self, arguments: tuple[Any, ...]) -> Invocation:
        # Older compilers leave a module's weights in the graph, where newer ones pass them in.
        own = dict(self.graph.named_parameters()) | dict(self.graph.named_buffers())
        call = Invocation("compiled", NAME, self, (), dict(zip(self.labels, arguments, strict=True)) | own)
        if self.communicates:
            call.obstacle = COLLECTIVE
        return call


def recording_graphs(current_mode: Callable[[], RecordingMode | None]) -> AbstractContextManager[Any]:
    """Graphs that are compiled inside this block report to `current_mode()`, for as long as they live."""

    def compile_graph(graph: GraphModule, backend: Callable[[], Any]) -> Any:
        try:
            eager = _EagerGraph(graph)
        except Exception:  # Its backward is then listed as made out of sight.
            return backend()
        compiled = backend()

        def run_graph(*arguments: Any) -> Any:
            mode = current_mode()
            if mode is None:
                return compiled(*arguments)
            recording = mode.enabled and (mode.compiled_depth > 0 or mode.in_backward)
            if torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in arguments):
                mode.recorder.unseen_nodes.note_code((NAME, id(eager)), recording)
            if not recording:
                return compiled(*arguments)
            return mode.recorder.record(partial(eager.describe, arguments), partial(compiled, *arguments))

        copy_backend_attributes(compiled, run_graph)
        return run_graph

    return around_graph_compiles(compile_graph)
