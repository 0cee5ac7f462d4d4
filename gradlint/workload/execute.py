"""One forward and backward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

Named = dict[str, "Tensor"]


def named_tensors(value: Any, name: str = "") -> Named:
    """The floating-point tensors in a function's result, by name. A complex number counts as two real ones."""
    import dataclasses
    from collections.abc import Mapping

    import torch

    if isinstance(value, torch.Tensor):
        dense = value if value.layout == torch.strided else value.to_dense()
        real = torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
        return {name or "output": real} if real.is_floating_point() else {}
    if isinstance(value, Mapping):
        parts = {f"{name}.{key}" if name else str(key): part for key, part in value.items()}
    elif isinstance(value, tuple | list):
        parts = {f"{name or 'output'}[{index}]": part for index, part in enumerate(value)}
    elif dataclasses.is_dataclass(value):
        return named_tensors({field.name: getattr(value, field.name) for field in dataclasses.fields(value)}, name)
    else:
        return {}
    return {key: tensor for label, part in parts.items() for key, tensor in named_tensors(part, label).items()}


def then_sum(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, with each output summed over its last dimension."""

    def summed(**arguments: Any) -> Any:
        result = fn(**arguments)
        if isinstance(result, dict):
            return {name: output.sum(-1) for name, output in result.items()}
        return tuple(output.sum(-1) for output in result) if isinstance(result, tuple) else result.sum(-1)

    return summed


def graph_nodes(outputs: list[Tensor], most: int | None = None) -> set[Any]:
    nodes = [output.grad_fn for output in outputs]
    seen: set[Any] = set()
    while nodes and len(seen) != most:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    return seen


def backward(inputs: Named, outputs: Named, grad_output: Callable[[str, Tensor], Tensor | None]) -> Named:
    """The gradient of each input that requires one. `grad_output(name, output)` gives None to leave an output out."""
    import torch

    leaves = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    if not leaves:
        return {}
    seeds = [(output, grad_output(name, output)) for name, output in outputs.items() if output.is_floating_point()]
    roots = [output for output, seed in seeds if seed is not None and output.requires_grad]
    grads = [seed for output, seed in seeds if seed is not None and output.requires_grad]
    # A reentrant checkpoint refuses autograd.grad.
    if any(node.name() == "CheckpointFunctionBackward" for node in graph_nodes(roots)):
        torch.autograd.backward(roots, grads)
        found = [leaf.grad for leaf in leaves.values()]
    elif roots:
        found = list(torch.autograd.grad(roots, list(leaves.values()), grads, allow_unused=True))
    else:
        found = [None] * len(leaves)
    return {
        name: torch.zeros_like(leaf) if gradient is None else gradient.to_dense()
        for (name, leaf), gradient in zip(leaves.items(), found, strict=True)
    }
