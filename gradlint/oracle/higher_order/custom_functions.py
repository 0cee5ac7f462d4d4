"""Finds out whether the custom Functions in a call are written for second derivatives."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradlint.call.call import Call, Run
from gradlint.call.replay import Named, graph_nodes, named_tensors
from gradlint.call.tensors import is_writable_node, tensors_among
from gradlint.errors import Unsupported
from gradlint.oracle.higher_order.calls import outputs_run, with_gradients
from gradlint.torch_private import is_once_differentiable_node


@dataclass
class CustomFunctions:
    # The names of all of them, and of those whose backward returns a gradient with no graph.
    names: list[str] = field(default_factory=list)
    without_graph: list[str] = field(default_factory=list)
    # These keep a tensor with no graph for their backward, which may be a constant or a result of their forward.
    with_hidden_state: list[str] = field(default_factory=list)
    # Some backward applies a Function of its own, which is how native code gets a second derivative.
    has_second_backward: bool = False


def _custom_nodes(tensors: Named) -> set[Any]:
    nodes = graph_nodes(list(tensors.values()))
    return {n for n in nodes if isinstance(n, torch.autograd.function.FunctionCtx) and not is_writable_node(n)}


def _hides_state(node: Any) -> bool:
    kept = tensors_among(vars(node))
    with suppress(RuntimeError):  # a saved tensor was changed, which the backward pass reports
        kept += tensors_among(node.saved_tensors)
    return any(tensor.is_floating_point() and not tensor.requires_grad for tensor in kept)


def custom_functions(call: Call, observed: Run) -> CustomFunctions:
    """Runs the backward pass with `create_graph`. Raises Unsupported if it refuses, or is `once_differentiable`."""
    found, first = CustomFunctions(), set[Any]()

    def after_backward(name: str, gradients: tuple[Tensor | None, ...], given: tuple[Tensor | None, ...]) -> None:
        returned = [gradient for gradient in gradients if gradient is not None]
        # The node that `once_differentiable` adds leads to no input, so `autograd.grad` would not run it and raise.
        if any(is_once_differentiable_node(gradient.grad_fn) for gradient in returned):
            raise Unsupported(f"the backward of {name} is once_differentiable")
        if not all(gradient.requires_grad for gradient in returned):
            found.without_graph.append(name)

    def watched(**tensors: Tensor) -> Named:
        outputs = named_tensors(call.fn(**tensors))
        first.update(_custom_nodes(outputs))
        for node in first:
            found.names.append(name := node.name().removesuffix("Backward"))
            found.with_hidden_state += [name] if _hides_state(node) else []
            node.register_hook(partial(after_backward, name))
        return outputs

    backward = with_gradients(replace(call, fn=watched), observed.grad_outputs)

    def gradients(**tensors: Tensor) -> Named:
        result = backward.fn(**tensors)
        found.has_second_backward = bool(_custom_nodes(result) - first)
        return dict(result)

    outputs_run(replace(backward, fn=gradients, grad_output=lambda name, output: None), "a second backward pass")
    return found
