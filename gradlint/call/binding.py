"""Turns a user's function or module, with its arguments, into a function of named tensors that leaves no trace."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter

from gradlint.call.arguments import positional_parameters, split
from gradlint.call.replay import Named
from gradlint.call.tensors import writable
from gradlint.errors import InputError
from gradlint.torch_private import tensor_slots, tree_flatten, tree_map, uncompiled


def _unbound(fn: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    return (fn.func, fn.args, fn.keywords) if isinstance(fn, partial) else (fn, (), {})


def _module_of(fn: Any) -> Module | None:
    """Returns the module behind `model`, `model.forward`, or either compiled."""
    plain = uncompiled(_unbound(fn)[0])
    owner = getattr(plain, "__self__", plain)
    return owner if isinstance(owner, Module) else None


def _named_modules(fn: Any) -> dict[str, Module]:
    """Returns the modules that a function such as `lambda x: model(x).loss` names, or that a method's object holds."""
    owner, named = getattr(fn, "__self__", None), {}
    if inspect.ismethod(fn) and not isinstance(owner, Module | type):
        named = {**vars(type(owner)), **getattr(owner, "__dict__", {})}
    with suppress(TypeError, ValueError):  # it is not a Python function, or a variable of it is not bound yet
        found = inspect.getclosurevars(fn)
        named |= {**found.globals, **found.nonlocals}
    return {name: value for name, value in named.items() if isinstance(value, Module)}


def _argument_names(fn: Any, count: int) -> list[str]:
    names: list[str] = []
    with suppress(TypeError, ValueError):  # a built-in has no signature
        names = positional_parameters(fn.forward if isinstance(fn, Module) else fn)
    return [names[i] if i < len(names) else "input" if count == 1 else f"input{i}" for i in range(count)]


def _is_dense(value: Any) -> bool:
    """Any other tensor is passed on as a constant."""
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def _resized(value: Any, lengths: dict[int, int]) -> Any:
    if type(value) in (tuple, torch.Size):
        return type(value)(_resized(part, lengths) for part in value)
    return lengths.get(value, value) if type(value) is int else value


class BoundFunction:
    """Use it as a context manager, which gives each module its own tensors and attributes back at the end.

    Until then a module keeps the tensors of the latest call, where a checkpoint's second forward finds them.
    """

    def __init__(self, fn: Callable[..., Any], arguments: tuple[Any, ...], reference: Any = None) -> None:
        self._arguments = arguments
        # The user's own tensors by name, and those names by the tensors' ids.
        self.originals: Named = {}
        self._names: dict[int, str] = {}
        # Each place where a module holds a tensor: the dict, the key there, the name here, and the user's tensor.
        self._slots: list[tuple[dict[str, Any], str, str, Tensor]] = []
        # Each module's plain attributes, which a forward may change.
        self._attributes: list[tuple[Module, dict[str, Any]]] = []

        function, bound, keywords = _unbound(fn)
        plain = uncompiled(function)
        owner = getattr(plain, "__self__", None)
        self.name: str = getattr(owner if isinstance(owner, type) else plain, "__name__", type(plain).__name__)
        self.name = self.name.strip("<>")

        positional = (*bound, *arguments)
        labelled = dict(zip(_argument_names(plain, len(positional)), positional, strict=True)) | keywords
        leaves = tree_flatten(labelled)[0]
        self.trains_sparse = any(isinstance(t, Tensor) and t.requires_grad and not _is_dense(t) for t in leaves)
        for label, argument in labelled.items():
            for name, tensor in split({label: argument}, _is_dense)[1].items():
                self._admit(name, tensor)
            for module in (leaf for leaf in tree_flatten(argument)[0] if isinstance(leaf, Module)):
                self._admit_module(module, label)
        own = self._admit_module(_module_of(fn), "")
        for label, module in _named_modules(plain).items():
            self._admit_module(module, label)
        # A reference that is a module of the same make runs on the same parameters.
        for path, slots, key, tensor in self._tensors_of(_module_of(reference), ""):
            shared = self._names.get(id(tensor), own.get(path))
            if shared is not None and self.originals[shared].shape == tensor.shape:
                self._slots.append((slots, key, shared, tensor))

    def _admit(self, name: str, tensor: Tensor) -> str:
        """Returns the one name of a tensor, however often it is passed."""
        if id(tensor) not in self._names:
            if isinstance(tensor, UninitializedParameter | UninitializedBuffer) or tensor.is_meta:
                raise InputError(f"{name} has no values yet; run a lazy module once, or move it off the meta device")
            while name in self.originals:
                name += "'"
            self._names[id(tensor)], self.originals[name] = name, tensor
        return self._names[id(tensor)]

    def _admit_module(self, module: Module | None, prefix: str) -> dict[str, str]:
        names = {}
        for path, slots, key, tensor in self._tensors_of(module, prefix):
            names[path] = self._admit(path, tensor)
            self._slots.append((slots, key, names[path], tensor))
        return names

    def _tensors_of(self, module: Module | None, prefix: str) -> Iterator[tuple[str, dict[str, Any], str, Tensor]]:
        for path, part in module.named_modules(prefix=prefix) if module is not None else ():
            self._attributes.append((part, dict(vars(part))))
            for slots in tensor_slots(part):
                yield from ((f"{path}.{key}".lstrip("."), slots, key, t) for key, t in slots.items() if _is_dense(t))

    @property
    def inputs(self) -> Named:
        """The tensors to pass to `call`. A complex one is pairs of real numbers, which is how the oracle compares."""
        return {
            name: (torch.view_as_real(t.detach().resolve_conj()) if t.is_complex() else t.detach()).requires_grad_(
                t.requires_grad
            )
            for name, t in self.originals.items()
        }

    @property
    def buffers(self) -> set[str]:
        return {name for _, _, name, tensor in self._slots if not isinstance(tensor, torch.nn.Parameter)}

    def __enter__(self) -> BoundFunction:
        return self

    def __exit__(self, *details: object) -> None:
        for slots, key, _, tensor in self._slots:
            slots[key] = tensor
        self._restore_attributes()

    def _restore_attributes(self) -> None:
        for module, attributes in self._attributes:
            vars(module).clear()
            vars(module).update(attributes)

    def call(self, fn: Callable[..., Any], /, **leaves: Tensor) -> Any:
        """Calls the bound function or its reference, with these leaves in place of the user's tensors."""
        in_modules = {name for _, _, name, _ in self._slots}
        stand_ins = {}
        for name, original in self.originals.items():
            # A module's parameter stays a leaf, since a forward may set its `requires_grad`.
            tensor = leaves[name] if name in in_modules else writable(leaves[name])
            stand_ins[name] = torch.view_as_complex(tensor) if original.is_complex() else tensor
            vars(stand_ins[name]).update((k, v) for k, v in vars(original).items() if not k.startswith("_"))
        self._restore_attributes()
        # A sweep resizes the tensors. A number that was one of their lengths, as `normalized_shape` holds, moves too.
        pairs = (zip(tensor.shape, leaves[name].shape, strict=False) for name, tensor in self.originals.items())
        moved = {old: new for pair in pairs for old, new in pair if old != new}
        for module, attributes in self._attributes if moved else ():
            vars(module).update((name, _resized(value, moved)) for name, value in attributes.items())
        for slots, key, name, _ in self._slots:
            slots[key] = stand_ins[name]
        function, bound, keywords = _unbound(fn)
        args, kwargs = tree_map(
            lambda leaf: stand_ins[self._names[id(leaf)]] if id(leaf) in self._names else _resized(leaf, moved),
            ((*bound, *self._arguments), keywords),
        )
        return function(*args, **kwargs)
