"""Reads the schemas of aten ops, and the kernels that the dispatcher has for them."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import Any

import torch

# The arguments of an aten op, by name.
Given = dict[str, Any]


@cache
def op_name(op: Any) -> str:
    """Returns `add_` for `aten.add_.Tensor`."""
    return str(op._schema.name.partition("::")[2])


@cache
def argument_names(op: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments)


@cache
def written_arguments(op: Any) -> tuple[str, ...]:
    """Returns the names of the arguments that an aten op's schema says it changes."""
    return tuple(a.name for a in op._schema.arguments if a.alias_info is not None and a.alias_info.is_write)


def by_name(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Given:
    """Returns an aten op's arguments by the names in its schema. Those left at their defaults are missing."""
    return dict(zip(argument_names(op), args, strict=False)) | kwargs


def split_arguments(op: Any, given: Given) -> tuple[list[Any], Given]:
    """Undoes `by_name`."""
    by_keyword = {argument.name for argument in op._schema.arguments if argument.kwarg_only}
    args = [value for name, value in given.items() if name not in by_keyword]
    return args, {name: value for name, value in given.items() if name in by_keyword}


def is_higher_order(op: Any) -> bool:
    return isinstance(op, torch._ops.HigherOrderOperator)


def _has_kernel(op: Any, key: str) -> bool:
    return torch._C._dispatch_has_kernel(op.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


@cache
def _own_autograd_key(op: Any) -> Any:
    """Returns the dispatch key of the op's derivative formula, or else of its composition from other ops, or None."""
    keys = (key for key in ("Autograd", "CompositeImplicitAutograd") if _has_kernel(op, key))
    return next((getattr(torch._C.DispatchKey, key) for key in keys), None)


def torchs_autograd_kernel(op: Any, *arguments: Any, **keywords: Any) -> Any:
    """Calls an op's own autograd kernel, from a kernel that overrides it for one backend."""
    return op._op_dk(_own_autograd_key(op), *arguments, **keywords)


def differentiable_overloads(namespace: str, name: str) -> list[Any]:
    """Returns the overloads of an op that autograd handles and that take no `out` tensor."""
    packet = getattr(getattr(torch.ops, namespace, None), name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return []
    overloads = (getattr(packet, overload) for overload in packet.overloads())
    return [op for op in overloads if _own_autograd_key(op) and not any(a.is_out for a in op._schema.arguments)]


def autograd_key(device_type: str) -> str:
    """Returns the dispatch key of a device's autograd kernels. Raises RuntimeError for an unknown device."""
    return f"Autograd{torch._C._dispatch_key_for_device(device_type)}"


def decomposition_of(op: Any) -> Any:
    """Returns the formula in simpler ops that torch's compiler has for an overload, or None."""
    return import_module("torch._decomp").decomposition_table.get(op)


def unregister(library: torch.library.Library) -> None:
    """Undoes all of a library's registrations now, and not when it is collected."""
    library._destroy()
