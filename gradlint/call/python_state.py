"""Saves the Python state that some code can reach, so that what a rerun changes can be put back.

The search starts from a function and the objects that it is given. It follows closures, containers and the globals
and attributes whose names the code on the way uses.
"""

from __future__ import annotations

import ctypes
import gc
import io
import random
import sys
import threading
from argparse import Namespace
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from queue import Queue, SimpleQueue
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy
import torch
from torch import Tensor

from gradlint.call.tensors import storage_of
from gradlint.errors import Unsupported
from gradlint.torch_private import tensor_slots

MOST_OBJECTS = 200_000
# Native code may write to a tensor out of sight, so the values of those up to this many bytes are saved.
_MOST_BYTES = 1 << 20
# Every write to an array is out of sight, so a larger one than this forbids a rerun.
_MOST_ARRAY_BYTES = 1 << 28
# What these keep is caches and logs, which are no part of training, and which other threads may be using.
_LIBRARIES = {*sys.stdlib_module_names, "torch", "triton", "numpy", "gradlint"} - {"__main__"}
_PLAIN_HOLDERS = (torch.nn.Module, torch.optim.Optimizer, SimpleNamespace, Namespace, threading.local)
_CONSTANTS = (int, float, complex, str, bytes, range, type(None), Enum, numpy.generic, torch.dtype, torch.device)
# Python or torch looks these up, and the code need not name them.
_IMPLICIT_NAMES = {"forward", "backward", "setup_context", "state", "param_groups", "__wrapped__"}
_CTYPES_DATA = (ctypes._SimpleCData, ctypes.Array, ctypes.Structure)
_CACHED_FUNCTION = type(cache(print))
_MISSING = object()


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _names_in(code: CodeType) -> set[str]:
    """Returns the names that the code uses, and its strings, which it may give to `getattr`."""
    names = {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
    return names.union(*(_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)))


def _differ(now: Any, saved: Any) -> bool:
    return len(now) != len(saved) or any(ours is not theirs for ours, theirs in zip(now, saved, strict=True))


def _restore_dict(target: dict[Any, Any], saved: dict[Any, Any]) -> None:
    if _differ(target, saved) or _differ(target.values(), saved.values()):
        target.clear()
        for key, value in saved.items():
            target[key] = value


def _restore_items(target: list[Any] | deque[Any] | set[Any], saved: list[Any]) -> None:
    if _differ(target, saved):
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(saved)


def _restore_attribute(owner: Any, name: str, saved: Any, read: Callable[[], Any]) -> None:
    if read() is not saved:
        delattr(owner, name) if saved is _MISSING else setattr(owner, name, saved)


def _restore_class(kind: type, saved: dict[str, Any]) -> None:
    for name in vars(kind).keys() | saved.keys():
        _restore_attribute(kind, name, saved.get(name, _MISSING), partial(vars(kind).get, name, _MISSING))


def _restore_globals(namespace: dict[str, Any], saved: dict[str, Any]) -> None:
    for name, value in saved.items():
        if value is not _MISSING:
            namespace[name] = value
        elif not isinstance(namespace.get(name), ModuleType):  # An import is not undone.
            namespace.pop(name, None)


def _restore_values(tensor: Tensor, saved: Tensor) -> None:
    if not torch.equal(tensor, saved):
        with suppress(RuntimeError):  # Its elements overlap, so no code has written to it.
            tensor.copy_(saved)


class PythonState:
    """Making one raises Unsupported if the code can reach state that cannot be put back."""

    def __init__(self, code: Iterable[Any], given: Iterable[Any] = ()) -> None:
        self._undo: list[Callable[[], Any]] = []
        self._seen: dict[int, Any] = {}
        self._names = set(_IMPLICIT_NAMES)
        # These attributes are searched if some code turns out to use their names.
        self._unnamed: dict[str, list[Any]] = defaultdict(list)
        self._modules: list[ModuleType] = []
        self._waiting = list(code)
        for value in given:
            if not (self._visit(value) or callable(value) or type(value) is object):
                raise Unsupported(f"it takes an object ({type(value).__name__}), which a second call could change")
        while self._waiting:
            self._visit(self._waiting.pop())
            if len(self._seen) + len(self._waiting) > MOST_OBJECTS:
                raise Unsupported(f"it can reach over {MOST_OBJECTS:,} objects, which a second call could change")
        for module in self._modules:
            self._save_globals(vars(module), self._names)

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _visit(self, value: Any) -> bool:
        """Saves one object, and notes those that it holds. Returns False for one of a library's that is passed over."""
        if isinstance(value, _CONSTANTS) or id(value) in self._seen:
            return True
        self._seen[id(value)] = value
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            raise Unsupported(f"it can reach an iterator ({type(value).__name__}), which a second call could advance")
        if isinstance(value, Queue | SimpleQueue):
            raise Unsupported("it can reach a queue, which a second call could change")
        if self._visit_code(value) or self._visit_numbers(value):
            return True
        is_container = self._visit_container(value)
        if _is_library(type(value).__module__) and not isinstance(value, _PLAIN_HOLDERS):
            return is_container
        if not (self._visit_instance(value) or is_container or callable(value)):
            raise Unsupported(f"it can reach a native object ({type(value).__name__}), which a rerun could change")
        return True

    def _offer(self, attributes: Iterable[tuple[str, Any]]) -> None:
        for name, value in attributes:
            is_operator = name.startswith("__") and name != "__init__" and isinstance(value, FunctionType)
            (self._waiting if name in self._names or is_operator else self._unnamed[name]).append(value)

    def _save_globals(self, namespace: dict[str, Any], names: set[str]) -> None:
        self._undo.append(partial(_restore_globals, namespace, {name: namespace.get(name, _MISSING) for name in names}))

    def _save_attribute(self, owner: Any, name: str) -> None:
        def read() -> Any:
            with suppress(AttributeError, ValueError):  # A slot or a cell may be empty.
                return getattr(owner, name)
            return _MISSING

        self._waiting.append(saved := read())
        self._undo.append(partial(_restore_attribute, owner, name, saved, read))

    def _visit_code(self, value: Any) -> bool:
        if isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, CellType):
            self._save_attribute(value, "cell_contents")
        elif isinstance(value, MethodType):
            self._waiting += [value.__func__, value.__self__]
        elif isinstance(value, BuiltinMethodType):
            self._waiting.append(value.__self__)
        elif isinstance(value, _CACHED_FUNCTION):
            # A result that it has kept may be a buffer that the code writes to.
            held = [
                each for part in gc.get_referents(value) for each in (part.values() if type(part) is dict else [part])
            ]
            self._waiting += [each for each in held if isinstance(each, Tensor | numpy.ndarray | FunctionType)]
        elif isinstance(value, staticmethod | classmethod):
            self._waiting.append(value.__func__)
        elif isinstance(value, property):
            self._waiting += [value.fget, value.fset]
        elif isinstance(value, partial):
            self._waiting += [value.func, value.args, value.keywords]
        elif isinstance(value, ModuleType):
            if not _is_library(value.__name__):
                self._modules.append(value)
                self._offer(vars(value).items())
        elif isinstance(value, type):
            if not _is_library(value.__module__):
                self._undo.append(partial(_restore_class, value, dict(vars(value))))
                self._offer(vars(value).items())
                self._waiting += value.__bases__
        else:
            return False
        return True

    def _visit_function(self, function: FunctionType) -> None:
        self._offer(vars(function).items())
        if _is_library(function.__globals__.get("__name__")):
            return
        names, namespace = _names_in(function.__code__), function.__globals__
        for name in names - self._names:
            self._waiting += self._unnamed.pop(name, ())
        self._names |= names
        self._save_globals(namespace, names)
        self._undo.append(partial(_restore_dict, vars(function), dict(vars(function))))
        self._waiting += [namespace[name] for name in names if name in namespace]
        self._waiting += [function.__closure__, function.__defaults__, function.__kwdefaults__]

    def _visit_numbers(self, value: Any) -> bool:
        """Saves a tensor, an array or a random generator."""
        if isinstance(value, Tensor):
            self._visit_container(vars(value))
            if value.is_leaf and value.requires_grad:
                self._save_attribute(value, "grad")
            elif not value.requires_grad and storage_of(value) is not None and value.nbytes <= _MOST_BYTES:
                self._undo.append(partial(_restore_values, value.data, value.clone()))
        elif isinstance(value, numpy.ndarray):
            if value.flags.writeable and value.nbytes > _MOST_ARRAY_BYTES:
                raise Unsupported(f"it can reach an array of {value.nbytes >> 20:,} MiB, which a rerun could change")
            if value.flags.writeable:
                self._undo.append(partial(numpy.copyto, value, value.copy()))
        elif isinstance(value, array | bytearray):
            self._undo.append(partial(value.__setitem__, slice(None), value[:]))
        elif isinstance(value, _CTYPES_DATA) and value._b_needsfree_:  # It owns its memory.
            self._undo.append(partial(ctypes.memmove, ctypes.byref(value), bytes(value), ctypes.sizeof(value)))
        elif isinstance(value, torch.Generator | numpy.random.RandomState):
            self._undo.append(partial(value.set_state, value.get_state()))  # type: ignore[arg-type]
        elif isinstance(value, numpy.random.Generator):
            self._undo.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif isinstance(value, numpy.random.BitGenerator):
            self._undo.append(partial(setattr, value, "state", value.state))
        elif type(value) is random.Random:
            self._undo.append(partial(value.setstate, value.getstate()))
        else:
            return False
        return True

    def _visit_container(self, value: Any) -> bool:
        if isinstance(value, dict):
            self._undo.append(partial(_restore_dict, value, dict(value.items())))
            self._waiting += value.values()
        elif isinstance(value, list | deque | set):
            self._undo.append(partial(_restore_items, value, list(value)))
            self._waiting += value
        elif isinstance(value, tuple | frozenset):
            self._waiting += value
        else:
            return False
        return True

    def _visit_instance(self, value: Any) -> bool:
        """Returns whether the object keeps its state where Python can see it."""
        self._waiting.append(type(value))
        members = (member for kind in type(value).__mro__ for member in vars(kind).values())
        slots = [member.__name__ for member in members if isinstance(member, MemberDescriptorType)]
        for name in slots if hasattr(value, "__slots__") else ():
            self._save_attribute(value, name)
        if isinstance(attributes := getattr(value, "__dict__", None), dict):
            self._undo.append(partial(_restore_dict, attributes, dict(attributes)))
            self._offer(attributes.items())
        if isinstance(value, torch.nn.Module):
            self._waiting += [*tensor_slots(value), *value.children()]
        is_bound_natively = type(type(value)).__name__.startswith(("pybind11", "nb_type"))
        return (attributes is not None or hasattr(value, "__slots__")) and not is_bound_natively
