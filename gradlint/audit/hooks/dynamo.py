"""Records each graph that torch.compile makes as one call."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from gradlint.audit.capture.graphs import TracedGraph
from gradlint.audit.capture.invocation import Invocation
from gradlint.audit.hooks.torch_functions import RecordingMode
from gradlint.call.isolation import COLLECTIVE
from gradlint.torch_private import around_graph_compiles, copy_backend_attributes

NAME = "compiled graph"


def _describe(graph: TracedGraph, arguments: tuple[Any, ...]) -> Invocation:
    call = Invocation(
        "compiled", NAME, graph, (), dict(zip(graph.labels, arguments, strict=True)) | graph.own_tensors()
    )
    if graph.communicates:
        call.obstacle = COLLECTIVE
    return call


def recording_graphs(current_mode: Callable[[], RecordingMode | None]) -> AbstractContextManager[Any]:
    """Graphs that are compiled inside this block report to `current_mode()`, for as long as they live."""

    def compile_graph(graph: GraphModule, backend: Callable[[], Any]) -> Any:
        try:
            eager = TracedGraph(graph)
        except Exception:  # Its backward is then listed as made out of sight.
            return backend()
        compiled = eager.compiled = backend()

        def run_graph(*arguments: Any) -> Any:
            mode = current_mode()
            if mode is None or mode.recorder.context.is_paused:
                return compiled(*arguments)
            recording = mode.enabled and (mode.compiled_depth > 0 or mode.in_backward)
            if torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in arguments):
                mode.recorder.unseen_nodes.note_code((NAME, id(eager)), recording)
            mode.recorder.context.batches.before_graph(eager.data_inputs, arguments)
            if not recording:
                return compiled(*arguments)
            return mode.recorder.record(partial(_describe, eager, arguments), partial(compiled, *arguments))

        copy_backend_attributes(compiled, run_graph)
        return run_graph

    return around_graph_compiles(compile_graph)
