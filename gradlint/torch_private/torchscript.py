"""Looks inside what TorchScript has compiled."""

from __future__ import annotations

from typing import Any

import torch

# These are the types of what TorchScript compiles.
SCRIPT_CALLABLES: tuple[Any, Any] = (torch._C.ScriptMethod, torch._C.ScriptFunction)


def script_module_tensors(module: Any) -> dict[str, torch.Tensor]:
    """Returns the parameters and buffers of the `owner` of a TorchScript method, by their dotted paths."""
    holders: list[Any] = [torch._C.ParameterDict(module), torch._C.BufferDict(module)]
    own = (item for holder in holders for item in holder.items())
    found = {name: tensor for name, tensor in own if isinstance(tensor, torch.Tensor)}
    for prefix, child in torch._C.ModuleDict(module).items():
        found |= {f"{prefix}.{name}": tensor for name, tensor in script_module_tensors(child).items()}
    return found


def unoptimized_copy(compiled: Any) -> Any:
    """Returns a TorchScript function with the same graph and an executor of its own. A method's takes `self` first."""
    return torch._C._create_function_from_graph(compiled.name, compiled.inlined_graph)
