"""A user's function or module and its arguments, as a function of named tensors that leaves no trace."""

from __future__ import annotations

import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter

from gradlint.call.replay import Named
from gradlint.errors import InputError
from gradlint.oracle import limits
from gradlint.oracle.run import Scratch
from gradlint.torch_private import tensor_slots, tree_flatten, tree_unflatten, uncompiled


def _unbound(fn: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    return (fn.func, fn.args, fn.keywords) if isinstance(fn, partial) else (fn, (), {})


def _module_of(fn: Any) -> Module | None:
    """The module behind `model`, `model.forward`, or either compiled."""
    plain = uncompiled(fn)
    owner = getattr(plain, "__self__", plain)
    return owner if isinstance(owner, Module) else None


def _named_modules(fn: Any) -> dict[str, Module]:
    """The modules that a function such as `lambda x: model(x).loss` names."""
    with suppress(TypeError, ValueError):  # it is not a Python function, or a variable of it is not bound yet
        found = inspect.getclosurevars(fn)
        return {
            name: value for name, value in {**found.globals, **found.nonlocals}.items() if isinstance(value, Module)
        }
    return {}


def _is_dense(value: Any) -> bool:
    """Any other tensor is passed on as a constant."""
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def _argument_names(fn: Any, count: int) -> list[str]:
    names: list[str] = []
    with suppress(TypeError, ValueError):  # a built-in has no signature
        parameters = inspect.signature(fn.forward if isinstance(fn, Module) else fn).parameters.values()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[i] if i < len(names) else "input" if count == 1 else f"input{i}" for i in range(count)]


class Subject:
    """Inside `with`, a module holds the tensors of the latest call, where a checkpoint's second forward finds them."""

    def __init__(self, fn: Callable[..., Any], arguments: tuple[Any, ...], reference: Any = None) -> None:
        self.fn, self._arguments = fn, arguments
        self.tensors: Named = {}
        self.trains_sparse = False
        self._names: dict[int, str] = {}
        # (the dict that holds it, its key there, its name here, the user's own tensor)
        self._slots: list[tuple[dict[str, Any], str, str, Tensor]] = []
        # Each module's plain attributes, which a forward may change.
        self._attributes: list[tuple[Module, dict[str, Any]]] = []

        function, bound, keywords = _unbound(fn)
        plain = uncompiled(function)
        owner = getattr(plain, "__self__", None)
        named = owner if isinstance(owner, type) else plain
        self.name: str = getattr(named, "__name__", type(plain).__name__).strip("<>")

        positional = (*bound, *arguments)
        for label, argument in (
            *zip(_argument_names(plain, len(positional)), positional, strict=True),
            *keywords.items(),
        ):
            self._admit_argument(label, argument)
        own = self._admit_module(_module_of(function), "")
        for label, module in _named_modules(plain).items():
            self._admit_module(module, label)
        # A reference that is a module of the same make runs on the same parameters.
        for path, slots, key, tensor in self._tensors_of(_module_of(_unbound(reference)[0]), ""):
            name = self._names.get(id(tensor), own.get(path))
            if name is not None and self.tensors[name].shape == tensor.shape:
                self._slots.append((slots, key, name, tensor))

        tensors = self.tensors.values()
        self.device = next((t.device for t in tensors if not t.is_cpu), torch.device("cpu"))
        self.dtype = str(limits.coarsest(t.dtype for t in tensors if t.requires_grad)).removeprefix("torch.")

    def _admit(self, name: str, tensor: Tensor) -> str:
        """One name for each tensor, however often it is passed."""
        if id(tensor) not in self._names:
            if isinstance(tensor, UninitializedParameter | UninitializedBuffer) or tensor.is_meta:
                raise InputError(f"{name} has no values yet; run a lazy module once, or move it off the meta device")
            while name in self.tensors:
                name += "'"
            self._names[id(tensor)] = name
            # A complex tensor is pairs of real numbers, which is how the oracle compares.
            self.tensors[name] = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        return self._names[id(tensor)]

    def _admit_argument(self, label: str, argument: Any) -> None:
        leaves, _ = tree_flatten(argument)
        for index, leaf in enumerate(leaves):
            name = label if len(leaves) == 1 else f"{label}[{index}]"
            if _is_dense(leaf):
                self._admit(name, leaf)
            elif isinstance(leaf, Module):
                self._admit_module(leaf, name)
            elif isinstance(leaf, Tensor):
                self.trains_sparse |= leaf.requires_grad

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

    def __enter__(self) -> Subject:
        self._states = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
        if self.device.type != "cpu":
            self._device_state = torch.get_device_module(self.device.type).get_rng_state(self.device)
        return self

    def __exit__(self, *details: object) -> None:
        for slots, key, _, tensor in self._slots:
            slots[key] = tensor
        self._rewind()

    def _rewind(self) -> None:
        for module, attributes in self._attributes:
            vars(module).clear()
            vars(module).update(attributes)
        random.setstate(self._states[0])
        numpy.random.set_state(self._states[1])
        torch.set_rng_state(self._states[2])
        if self.device.type != "cpu":
            torch.get_device_module(self.device.type).set_rng_state(self._device_state, self.device)

    def call(self, fn: Callable[..., Any], /, **tensors: Tensor) -> Any:
        """`fn` with these tensors in place of the user's, from the generator states that the user had."""

        def replaced(leaf: Any, name: str | None = None) -> Any:
            name = name or self._names.get(id(leaf))
            if name is None:
                return leaf
            tensor = torch.view_as_complex(tensors[name]) if leaf.is_complex() else tensors[name]
            vars(tensor).update((key, value) for key, value in vars(leaf).items() if not key.startswith("_"))
            return tensor

        self._rewind()
        for slots, key, name, tensor in self._slots:
            slots[key] = replaced(tensor, name)
        function, bound, keywords = _unbound(fn)
        leaves, structure = tree_flatten(((*bound, *self._arguments), keywords))
        args, kwargs = tree_unflatten(list(map(replaced, leaves)), structure)
        return function(*args, **kwargs)

    def call_on_copies(self, fn: Callable[..., Any], /, **tensors: Tensor) -> Any:
        return self.call(fn, **{name: Scratch.apply(tensor, tensor.detach()) for name, tensor in tensors.items()})
