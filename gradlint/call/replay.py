"""One forward and backward pass. Each function imports torch itself, so that a reproducer can print it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

Named = dict[str, "Tensor"]
# Takes an output's name and value, and returns its grad_output, or None to leave it out of the backward pass.
GradOutput = Callable[[str, "Tensor"], "Tensor | None"]

# torch overflows its stack when it frees a chain of some 50,000 autograd nodes that Python has seen.
MOST_NODES = 20_000


def tensors_in(value: Any, name: str = "", with_integers: bool = False) -> Named:
    """Returns the tensors of real or complex numbers in a function's result, by name."""
    import dataclasses
    from collections.abc import Mapping

    import torch

    if isinstance(value, torch.Tensor):
        return {name or "output": value} if with_integers or value.is_floating_point() or value.is_complex() else {}
    if isinstance(value, Mapping):
        parts = {f"{name}.{key}" if name else str(key): part for key, part in value.items()}
    elif isinstance(value, tuple | list):
        parts = {f"{name or 'output'}[{index}]": part for index, part in enumerate(value)}
    elif dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return tensors_in(fields, name, with_integers)
    else:
        return {}
    return {key: tensor for label, part in parts.items() for key, tensor in tensors_in(part, label, with_integers).items()}


def named_tensors(value: Any, name: str = "") -> Named:
    """Returns the same tensors, dense and real. A complex number counts as two real ones."""
    import torch

    dense = {key: t if t.layout == torch.strided else t.to_dense() for key, t in tensors_in(value, name).items()}
    return {key: torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for key, t in dense.items()}


def then_sum(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `fn`, with each output summed over its last dimension."""

    def summed(**arguments: Any) -> Any:
        result = fn(**arguments)
        if isinstance(result, dict):
            return {name: output.sum(-1) for name, output in result.items()}
        return tuple(output.sum(-1) for output in result) if isinstance(result, tuple) else result.sum(-1)

    return summed


def graph_nodes(outputs: list[Tensor], most: int = MOST_NODES) -> set[Any]:
    """Returns the autograd nodes behind these tensors, up to `most` of them."""
    nodes = [output.grad_fn for output in outputs]
    seen: set[Any] = set()
    while nodes and len(seen) < most:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    return seen


def backward(inputs: Named, outputs: Named, grad_output: GradOutput) -> Named:
    """Returns the gradient of each input that requires one. An input that no output depends on gets zeros."""
    import torch

    leaves = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    if not leaves:
        return {}
    roots, grad_outputs = [], []
    for name, output in outputs.items():
        given = grad_output(name, output)
        if given is not None and output.requires_grad:
            roots.append(output)
            grad_outputs.append(given)
    # A reentrant checkpoint refuses autograd.grad.
    if any(node.name() == "CheckpointFunctionBackward" for node in graph_nodes(roots)):
        torch.autograd.backward(roots, grad_outputs)
        found = [leaf.grad for leaf in leaves.values()]
    elif roots:
        found = list(torch.autograd.grad(roots, list(leaves.values()), grad_outputs, allow_unused=True))
    else:
        found = [None] * len(leaves)
    return {
        name: torch.zeros_like(leaf) if gradient is None else gradient.to_dense()
        for (name, leaf), gradient in zip(leaves.items(), found, strict=True)
    }


def replay(
    fn: Callable[..., Any], inputs: Named, grad_output: GradOutput, autocast: tuple[str, Any] | None = None
) -> tuple[Named, Named]:
    """Runs `fn(**inputs)` and its backward pass, and returns the outputs and the gradients, by name.

    `autocast` is the device type and dtype of an autocast region around the forward.
    """
    from contextlib import nullcontext

    import torch

    with torch.enable_grad():
        with torch.autocast(*autocast, cache_enabled=False) if autocast else nullcontext():
            outputs = named_tensors(fn(**inputs))
        gradients = backward(inputs, outputs, grad_output)
    return {name: output.detach() for name, output in outputs.items()}, gradients
