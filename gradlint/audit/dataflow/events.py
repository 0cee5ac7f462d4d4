"""What the hooks tell the step rules about: an op, a backward pass and an optimizer's step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradlint.audit.capture.invocation import Invocation
from gradlint.audit.dataflow.weights import Norms, Weight
from gradlint.call.replay import graph_nodes
from gradlint.call.source_location import Line
from gradlint.call.tensors import tensors_among
from gradlint.op_rules.names import changes_first_argument


class Op:
    """One call that has just returned. `call` is set if the audit recorded it, and then `tensors` has its inputs."""

    call: Invocation | None = None
    # A custom Function has this autograd node, which its outputs do not have yet.
    function_node: Any = None

    def __init__(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        self.name, self.args, self.kwargs = name, args, kwargs
        self.inputs = tensors_among(args) + tensors_among(kwargs)
        self.is_in_place = changes_first_argument(name, kwargs)
        self.outputs = tensors_among(args[0] if self.is_in_place and args else result)
        self.is_in_place |= kwargs.get("out") is not None
        self.tensors: dict[str, Tensor] = {}
        # These are the autograd nodes that a recorded call made.
        self.nodes: list[Any] = []

    @property
    def is_opaque(self) -> bool:
        """Whether it is a custom Function or op, TorchScript or a compiled graph, whose own ops were not seen."""
        return self.call is not None and self.call.kind != "torch"


@dataclass(eq=False)
class BackwardPass:
    """One backward pass that adds to `.grad`."""

    roots: list[Tensor]
    line: Line
    # Passes have the same `stack` if the same lines of the program led to them.
    stack: int
    # All the ops of its forward pass were seen.
    is_followed: bool
    # These are the norms of the weights' gradients.
    before: Norms
    after: Norms = field(default_factory=dict)

    @cached_property
    def nodes(self) -> set[Any]:
        return graph_nodes(self.roots)

    def reached(self) -> Iterator[Weight]:
        """Yields the weights whose gradient this pass changed."""
        return (weight for weight, norm in self.after.items() if norm != self.before.get(weight, 0))


@dataclass(eq=False)
class OptimizerStep:
    """One step of an optimizer, at the moment when its gradients are ready."""

    optimizer: Optimizer
    # This numbers the optimizers of a run, in the order of their first steps.
    optimizer_number: int
    weights: list[Weight]
    line: Line
    # These are the norms of the gradients of all weights, and not only of the optimizer's.
    norms: Norms
