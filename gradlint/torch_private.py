"""Every use of torch's private API. tests/test_torch_private.py holds each one to what is assumed of it."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_unflatten

__all__ = ["TorchDispatchMode", "tree_flatten", "tree_unflatten"]


def current_node() -> Any:
    """The autograd node whose backward is running on this thread, or None."""
    return torch._C._current_autograd_node()


@cache
def op_name(op: Any) -> str:
    """`add_` for `aten.add_.Tensor`."""
    return str(op._schema.name.partition("::")[2])


@cache
def argument_names(op: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments)


@cache
def written_arguments(op: Any) -> tuple[str, ...]:
    """The names of the arguments that an aten op declares that it changes."""
    return tuple(a.name for a in op._schema.arguments if a.alias_info is not None and a.alias_info.is_write)


def tensor_slots(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts that hold a module's own parameters and buffers. Any tensor can be put in them."""
    return module._parameters, module._buffers


def uncompiled(fn: Any) -> Any:
    """What `torch.compile` was given to make `fn`, or `fn` itself."""
    if isinstance(fn, torch.nn.Module):
        return getattr(fn, "_orig_mod", fn)
    return getattr(fn, "_torchdynamo_orig_callable", fn)


def reset_compiler() -> None:
    torch._dynamo.reset()


BatchNormBase = torch.nn.modules.batchnorm._BatchNorm


def unregister(library: torch.library.Library) -> None:
    """Undoes all of a library's registrations now, and not when it is collected."""
    library._destroy()


def assert_on_device(condition: torch.Tensor) -> None:
    """Stops a GPU's stream unless the condition holds, as torch's own kernels do, without making the host wait."""
    torch._assert_async(condition)
