"""Turns a function of named tensors into one that returns its tangents, or its gradients.

Each function imports torch itself, so that a reproducer can print it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradlint.call.replay import Named, named_tensors


def tangents_of(fn: Callable[..., Any], directions: dict[str, str]) -> Callable[..., Named]:
    """Returns forward mode through `fn`. `directions` maps each input that moves to the argument with its tangent."""

    def tangents(**tensors: Any) -> Named:
        import torch
        from torch.autograd import forward_ad

        moves = {name: tensors.pop(argument) for name, argument in directions.items()}
        with forward_ad.dual_level():
            duals = {name: forward_ad.make_dual(tensors[name], move) for name, move in moves.items()}
            pairs = {name: forward_ad.unpack_dual(t) for name, t in named_tensors(fn(**tensors | duals)).items()}
        found = {name: torch.zeros_like(value) if t is None else t for name, (value, t) in pairs.items()}
        return {f"tangent of {name}": tangent.clone() for name, tangent in found.items()}

    return tangents


def nestable_tangents_of(fn: Callable[..., Any], directions: dict[str, str]) -> Callable[..., Named]:
    """Does the same with `torch.func.jvp`, which can be nested, though it refuses more functions."""

    def tangents(**tensors: Any) -> Named:
        import torch

        moves = {name: tensors.pop(argument) for name, argument in directions.items()}

        def on_copies(moving: Named) -> Named:
            # torch.func lets a function change only the tensors that were made inside it.
            return named_tensors(fn(**{name: tensor.clone() for name, tensor in (tensors | moving).items()}))

        found = torch.func.jvp(on_copies, ({name: tensors[name] for name in moves},), (moves,))[1]
        return {f"tangent of {name}": tangent.clone() for name, tangent in found.items()}

    return tangents


def gradients_of(fn: Callable[..., Any], trained: list[str], grad_outputs: dict[str, str]) -> Callable[..., Named]:
    """Returns a differentiable backward pass through `fn`. `grad_outputs` maps each output to its argument."""

    def gradients(**tensors: Any) -> Named:
        import torch

        # A custom backward may write into its grad_output.
        given = {name: tensors.pop(argument).clone() for name, argument in grad_outputs.items()}
        # A view gets another node once `fn` has changed it in place.
        edges = [torch.autograd.graph.get_gradient_edge(tensors[name]) for name in trained]
        outputs = named_tensors(fn(**tensors))
        names = [name for name in given if outputs[name].requires_grad]
        roots, weights = [outputs[name] for name in names], [given[name] for name in names]
        found = torch.autograd.grad(roots, edges, weights, create_graph=True, allow_unused=True)
        return {
            f"gradient of {name}": torch.zeros_like(tensors[name]) if gradient is None else gradient
            for name, gradient in zip(trained, found, strict=True)
        }

    return gradients
