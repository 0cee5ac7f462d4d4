"""Each graph that torch.compile makes is one call, whose reference is the same graph run eagerly."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial, wraps
from typing import Any

import torch
from torch.fx import GraphModule

from gradlint.audit.capture.invocation import Invocation
from gradlint.audit.hooks.torch_functions import Taps, replaced
from gradlint.call.isolation import COLLECTIVE
from gradlint.torch_private import compiler_classes

NAME = "compiled graph"


def _label(placeholder: str) -> str:
    """`fc.weight` for `l_self_modules_fc_parameters_weight_`."""
    plain = re.sub(r"^[lg]_+(self|fn)?_*", "", placeholder, flags=re.IGNORECASE)
    return re.sub(r"(^|_+)(modules|parameters|buffers)_", ".", plain).strip("._") or placeholder


class _Eager:
    """A copy of the graph, since a backend may rewrite the one that it is given."""

    def __init__(self, graph: GraphModule) -> None:
        self.graph = GraphModule(graph, copy.deepcopy(graph.graph))
        nodes = self.graph.graph.nodes
        for node in nodes:
            node.meta = {}  # which holds the compiler's fake tensors
        names = [node.name for node in nodes if node.op == "placeholder"]
        labels = list(map(_label, names))
        self.labels = labels if len(set(labels)) == len(labels) else names
        self.communicates = any("c10d" in f"{node.target} {getattr(node.target, '__module__', '')}" for node in nodes)

    def __call__(self, /, **named: Any) -> Any:
        arguments = tuple(named.pop(label) for label in self.labels)
        return torch.func.functional_call(self.graph, named, arguments)

    def describe(self, arguments: tuple[Any, ...]) -> Invocation:
        # Older compilers leave a module's weights in the graph, where newer ones pass them in.
        own = dict(self.graph.named_parameters()) | dict(self.graph.named_buffers())
        call = Invocation("compiled", NAME, self, (), dict(zip(self.labels, arguments, strict=True)) | own)
        call.obstacle = COLLECTIVE if self.communicates else call.obstacle
        return call


def tapping_graphs(current: Callable[[], Taps | None]) -> AbstractContextManager[None]:
    """Graphs that are compiled inside this block report to `current()`, for as long as they live."""
    owner = compiler_classes()[1]
    original = owner.call_user_compiler

    @wraps(original)
    def call_user_compiler(output: Any, graph: GraphModule, *rest: Any) -> Any:
        try:
            eager = None if output.export else _Eager(graph)
        except Exception:  # its backward is then listed as out of sight
            eager = None
        compiled = original(output, graph, *rest)
        if eager is None:
            return compiled

        @wraps(compiled, assigned=(), updated=() if isinstance(compiled, torch.nn.Module) else ("__dict__",))
        def tapped(*arguments: Any) -> Any:
            taps = current()
            if taps is None:
                return compiled(*arguments)
            watched = taps.on and bool(taps.in_compiled or taps.in_backward)
            if torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in arguments):
                taps.observer.census.meet((NAME, id(eager)), watched)
            if not watched:
                return compiled(*arguments)
            return taps.observer.call(partial(eager.describe, arguments), partial(compiled, *arguments))

        # The compiler would strip a wrapper that seems to be one of its own.
        for name in [name for name in vars(tapped) if name.startswith("_torchdynamo")]:
            delattr(tapped, name)
        return tapped

    return replaced(owner, "call_user_compiler", call_user_compiler)
