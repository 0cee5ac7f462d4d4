"""Judges the gradients of inputs that all chunks of a call share, such as the weights of an RNN."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from gradlint.audit.capture.copies import Capture, Values
from gradlint.audit.capture.piece import Piece
from gradlint.call.replay import Named, named_tensors


def summed_piece(capture: Capture, chunks: Sequence[Piece], names: Collection[str]) -> Piece:
    """Returns a piece whose function goes through the chunks, and returns the sum of their gradients for these inputs.

    Only those inputs are its own, so only one chunk is in float64 at a time. It also takes factors of 1 for the
    grad_output, through which the oracle learns the size of the terms that are summed.
    """
    largest = max((each for chunk in chunks for each in chunk.values.grad_outputs.values()), key=Tensor.numel)

    def gradients(grad_output: Tensor, **shared: Tensor) -> Named:
        device, parts = grad_output.device, []
        for chunk in chunks:
            leaves = {name: tensor.detach().requires_grad_() for name, tensor in shared.items()}
            others = {
                name: tensor.to("cpu" if name in capture.call.on_host else device, copy=True)
                for name, tensor in chunk.values.inputs.items()
                if name not in leaves
            }
            outputs, given = named_tensors(chunk.fn(**others, **leaves)), chunk.values.grad_outputs
            weighted = [each.to(device) * grad_output[: each.numel()].view(each.shape) for each in given.values()]
            roots = [outputs[name] for name in given]
            parts.append(torch.autograd.grad(roots, list(leaves.values()), weighted, materialize_grads=True))
        return {name: torch.stack(terms).sum(0) for name, terms in zip(shared, zip(*parts, strict=True), strict=True)}

    inputs = {name: capture.inputs[name] for name in names} | {"grad_output": largest.new_ones(largest.numel())}
    return Piece(gradients, Values(inputs, {name: capture.gradients[name] for name in names}), 1.0, "", is_sum=True)
