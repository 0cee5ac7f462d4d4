"""A user's function or module and its arguments, as a function of named tensors that leaves no trace."""

from __future__ import annotations

import inspect
import random
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor

from gradlint.errors import InputError
from gradlint.oracle import limits
from gradlint.oracle.run import Scratch
from gradlint.torch_private import tensor_slots, tree_flatten, tree_unflatten, uncompiled
from gradlint.workload.execute import Named


def _module_of(fn: Any) -> torch.nn.Module | None:
    """The module behind `model`, `model.forward`, a partial of either, or a compiled one."""
    while isinstance(fn := uncompiled(fn), partial):
        fn = fn.func
    owner = getattr(fn, "__self__", fn)
    return owner if isinstance(owner, torch.nn.Module) else None


def _is_dense(value: Any) -> bool:
    """Any other tensor is passed on as a constant."""
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def _argument_names(fn: Any, count: int) -> list[str]:
    names: list[str] = []
    with suppress(TypeError, ValueError):  # a built-in has no signature
        parameters = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn).parameters.values()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[i] if i < len(names) else "input" if count == 1 else f"input{i}" for i in range(count)]


class Subject:
    """Inside `with`, a module holds the tensors of the latest call, where a checkpoint's second forward finds them."""

    def __init__(self, fn: Callable[..., Any], arguments: tuple[Any, ...], reference: Any = None) -> None:
        self.fn = fn
        self.tensors: Named = {}
        self._names: dict[int, str] = {}
        plain = uncompiled(fn)
        owner = getattr(plain, "__self__", None)
        named = owner if isinstance(owner, type) else getattr(plain, "func", plain)
        self.name: str = getattr(named, "__name__", type(named).__name__).strip("<>")

        self._arguments = [tree_flatten(argument) for argument in arguments]
        for label, (leaves, _) in zip(_argument_names(plain, len(arguments)), self._arguments, strict=True):
            for index, leaf in enumerate(leaves):
                if _is_dense(leaf):
                    self._admit(label if len(leaves) == 1 else f"{label}[{index}]", leaf)
        # (the dict that holds it, its key there, its name here, the user's own tensor)
        self._slots: list[tuple[dict[str, Any], str, str, Tensor]] = []
        own = {}
        for path, slots, key, tensor in _module_tensors(_module_of(fn)):
            own[path] = self._admit(path, tensor)
            self._slots.append((slots, key, own[path], tensor))
        # A reference that is a module of the same make runs on the same parameters.
        for path, slots, key, tensor in _module_tensors(_module_of(reference)):
            if path in own and self.tensors[own[path]].shape == tensor.shape:
                self._slots.append((slots, key, own[path], tensor))

        others = (leaf for leaves, _ in self._arguments for leaf in leaves if not _is_dense(leaf))
        self.trains_sparse = any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in others)
        tensors = self.tensors.values()
        self.device = next((t.device for t in tensors if not t.is_cpu), torch.device("cpu"))
        floats = (t.dtype for t in tensors if t.is_floating_point())
        self.dtype = str(max(floats, key=limits.roundoff, default=torch.float32)).removeprefix("torch.")

    def _admit(self, name: str, tensor: Tensor) -> str:
        """One name for each tensor, however often it is passed."""
        if id(tensor) not in self._names:
            if tensor.is_meta:
                raise InputError(f"{name} is on the meta device, so it has no values to check")
            while name in self.tensors:
                name += "'"
            self._names[id(tensor)] = name
            self.tensors[name] = tensor
            if tensor.is_complex():  # as pairs of real numbers, which is how the oracle compares
                self.tensors[name] = torch.view_as_real(tensor.resolve_conj())
        return self._names[id(tensor)]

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
        random.setstate(self._states[0])
        numpy.random.set_state(self._states[1])
        torch.set_rng_state(self._states[2])
        if self.device.type != "cpu":
            torch.get_device_module(self.device.type).set_rng_state(self._device_state, self.device)

    def call(self, fn: Callable[..., Any], /, **tensors: Tensor) -> Any:
        """`fn` with these tensors in place of the user's, from the generator states that the user had."""

        def replaced(leaf: Any, name: str | None = None) -> Any:
            if not _is_dense(leaf):
                return leaf
            tensor = tensors[name or self._names[id(leaf)]]
            return torch.view_as_complex(tensor) if leaf.is_complex() else tensor

        for slots, key, name, tensor in self._slots:
            slots[key] = replaced(tensor, name)
        self._rewind()
        return fn(*(tree_unflatten(list(map(replaced, leaves)), spec) for leaves, spec in self._arguments))

    def call_on_copies(self, fn: Callable[..., Any], /, **tensors: Tensor) -> Any:
        return self.call(fn, **{name: Scratch.apply(tensor, tensor.detach()) for name, tensor in tensors.items()})


def _module_tensors(module: torch.nn.Module | None) -> list[tuple[str, dict[str, Any], str, Tensor]]:
    return [
        (f"{path}.{key}".removeprefix("."), slots, key, tensor)
        for path, part in (module.named_modules() if module is not None else ())
        for slots in tensor_slots(part)
        for key, tensor in slots.items()
        if _is_dense(tensor)
    ]
