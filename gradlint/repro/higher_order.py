"""The functions with which a reproducer takes forward-mode and second derivatives, and differences to hold them to.

A script prints only those that it uses, so each imports torch itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gradlint.call.derivatives import gradients_of, nestable_tangents_of, tangents_of
from gradlint.call.replay import Named, named_tensors

if TYPE_CHECKING:
    from torch import Tensor

# How the names of the tensors begin that each mode of a second derivative gives.
SECOND_ORDER_MODES = {
    "second derivative by ": "reverse-over-reverse",
    "tangent of gradient of ": "forward-over-reverse",
    "tangent of tangent of ": "forward-over-forward",
}


def direction(purpose: str, like: Tensor) -> Tensor:
    """Draws values that are the same in every dtype."""
    import zlib

    import torch

    generator = torch.Generator().manual_seed(zlib.crc32(purpose.encode()))
    return (torch.randn(like.shape, generator=generator) * 16).round().div(16).to(like)


def one_order_lower(fn: Callable[..., Any], mode: str, inputs: Named) -> tuple[Callable[..., Any], Named, list[str]]:
    """Returns the function that `mode` differentiates once more, its inputs, and the names of those that move."""
    trained = [name for name, tensor in inputs.items() if tensor.requires_grad]
    if mode == "forward":
        return fn, inputs, trained
    if mode == "forward-over-forward":
        first = {f"first {name}": direction(f"first {name}", inputs[name]) for name in trained}
        return nestable_tangents_of(fn, {name: f"first {name}" for name in trained}), inputs | first, trained
    outputs = named_tensors(fn(**inputs))
    given = {f"grad_{name}": direction(name, output).requires_grad_() for name, output in outputs.items()}
    gradients = gradients_of(fn, trained, {name: f"grad_{name}" for name in outputs})
    return gradients, inputs | given, trained + list(given) if mode == "forward-over-reverse" else trained


def derivatives(fn: Callable[..., Any], modes: list[str], /, **inputs: Tensor) -> Named:
    """Returns what autograd gives in each of these modes."""
    import torch

    found: Named = {}
    for mode in modes:
        lower, tensors, moving = one_order_lower(fn, mode, inputs)
        moves = {f"along {name}": direction(f"along {name}", tensors[name]) for name in moving}
        if mode == "reverse-over-reverse":
            first = lower(**tensors)
            total = torch.stack([(first[f"gradient of {n}"] * moves[f"along {n}"]).sum() for n in moving]).sum()
            leaves = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
            second = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
            found |= {f"second derivative by {name}": each for name, each in zip(leaves, second, strict=True)}
        else:
            of = nestable_tangents_of if mode == "forward-over-forward" else tangents_of
            found |= of(lower, {name: f"along {name}" for name in moving})(**tensors, **moves)
    return {name: tensor.detach() for name, tensor in found.items()}


def differences(fn: Callable[..., Any], mode: str, inputs: Named, step: float) -> Named:
    """Returns one-sided differences for the same tensors. A Hessian is symmetric, so they serve reverse mode too."""
    lower, tensors, moving = one_order_lower(fn, mode, inputs)

    def at(distance: float) -> Named:
        moved = tensors | {n: tensors[n] + distance * direction(f"along {n}", tensors[n]) for n in moving}
        found = named_tensors(lower(**moved))
        if mode != "reverse-over-reverse":
            return {f"tangent of {name}": tensor for name, tensor in found.items()}
        found |= {f"grad_{name}": t for name, t in named_tensors(fn(**{n: moved[n] for n in inputs})).items()}
        return {f"second derivative by {name.removeprefix('gradient of ')}": t for name, t in found.items()}

    here, there = at(0.0), at(step)
    return {name: ((there[name] - here[name]) / step).detach() for name in here}


def with_differences(fn: Callable[..., Any], modes: list[str], /, **inputs: Tensor) -> Named:
    """Returns the derivatives, and central differences for each. On a kink, either side is sound."""
    import torch

    def on_same_draws(**tensors: Tensor) -> Any:
        with torch.random.fork_rng([]):
            return fn(**tensors)

    found = derivatives(on_same_draws, modes, **inputs)
    for mode in modes:
        above, below = (differences(on_same_draws, mode, inputs, step) for step in (1e-7, -1e-7))
        for name in above.keys() & found.keys():
            central = (above[name] + below[name]) / 2
            is_smooth = (above[name] - below[name]).abs() <= 1e-3 * (central.abs() + central.abs().nanmedian()) + 1e-6
            found[f"differences for {name}"] = central.where(is_smooth, found[name].nan_to_num())
    return found
