"""One call that a program makes, as a function of named tensors that can run again on copies."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from typing import Any, Literal

import numpy
import torch
from torch import Tensor
from torch.nn import Parameter

from gradlint.audit.capture.tensors import is_dtensor, is_partial, is_plain, plain
from gradlint.call.arguments import Slot, filled, positional_parameters, split
from gradlint.call.isolation import COLLECTIVE
from gradlint.call.replay import Named
from gradlint.call.tensors import device_of, writable
from gradlint.device.flags import autocast_dtype
from gradlint.op_rules.names import aten_overloads, changes_first_argument
from gradlint.op_rules.namespaces import is_foreign
from gradlint.torch_private import argument_names, tree_map

# A call is of a torch function, of a custom autograd Function, of a custom op, of TorchScript or of a compiled graph.
Kind = Literal["torch", "function", "op", "script", "compiled"]

_DATA = (int, float, complex, str, bytes, type(None), type(...), range, numpy.generic, torch.Size, Enum)
_IMMUTABLE = (*_DATA, torch.dtype, torch.device, torch.layout, torch.memory_format)
_LEAVES = (Slot, *_IMMUTABLE)
# `make_graphed_callables` wraps its replays in a Function of this name. A second run would repeat their side effects.
_GRAPHED = "Graphed"


@lru_cache(maxsize=4096)
def _positional_names(fn: Any, name: str, count: int, keywords: tuple[str, ...]) -> list[str]:
    """Returns a name for each of `count` positional arguments. The names differ from each other and from `keywords`."""
    declared: list[str] = []
    if inspect.isfunction(inspect.unwrap(fn)):
        declared = positional_parameters(fn)
        declared = declared[1:] if declared and declared[0].endswith("ctx") else declared
    else:
        with suppress(AttributeError, RuntimeError):  # Not every function has a schema.
            overload = getattr(fn, "default", fn)
            schemas = map(argument_names, [overload] if hasattr(overload, "tags") else aten_overloads(name))
            declared = next((list(names) for names in schemas if len(names) >= count and "out" not in names), [])
    declared = ["input" if label == "self" else label for label in declared]
    labels: list[str] = []
    for position in range(count):
        label = declared[position] if position < len(declared) else f"input{position or ''}"
        # The schema may be that of another overload, as for `x.std(1, unbiased=False)`.
        while label in labels or label in keywords:
            label += "_"
        labels.append(label)
    return labels


class Invocation:
    """A function with its arguments, in which a Slot stands for each tensor.

    It holds no tensor once `take_tensors` has been called. The parameters of `signature_of` name the tensors, where
    those of `fn` do not, as for a Function's `apply`.
    """

    def __init__(
        self, kind: Kind, name: str, fn: Callable[..., Any], args: Any, kwargs: Any, signature_of: Any = None
    ) -> None:
        self.kind: Kind = "op" if kind == "torch" and is_foreign(fn) else kind
        self.name, self.fn = name, fn
        # This is the Function class or the op, by which a user may give it a formula.
        self.owner = getattr(fn, "__self__" if kind == "function" else "overloadpacket", fn)
        # These are the arguments of a Function that are neither tensors nor plain values.
        self.objects: list[Any] = []
        # This runs before each rerun, to undo what the last one changed.
        self.before_rerun: Callable[[], None] | None = None
        # This says why the call must not run again, and is empty if it may.
        self.obstacle = ""
        labels = _positional_names(signature_of or fn, name, len(args), tuple(kwargs))
        template, self._tensors = split(dict(zip(labels, args, strict=True)) | kwargs)
        self._key_parts: list[Any] = []
        # These are all of the arguments by name, whether they were passed by position or by keyword.
        self.given: dict[str, Any] = {}
        for label, value in template.items():
            # Most arguments are leaves, and pytree would slow every recorded call.
            self.given[label] = self._kept(value) if isinstance(value, _LEAVES) else tree_map(self._kept, value)
        self.args = tuple(self.given[label] for label in labels)
        self.kwargs = {keyword: self.given[keyword] for keyword in kwargs}
        self.shapes = {label: plain(tensor).shape for label, tensor in self._tensors.items() if not tensor.is_nested}
        self.trainable = [label for label, tensor in self._tensors.items() if tensor.requires_grad]
        self.weights = {label: id(tensor) for label, tensor in self._tensors.items() if isinstance(tensor, Parameter)}
        # A copy holds a complex number as two real ones, and only this rank's shard of a DTensor.
        self.complex_inputs = {label for label, tensor in self._tensors.items() if tensor.is_complex()}
        self.is_sharded = any(map(is_dtensor, self._tensors.values()))
        # It was given a DTensor whose value is a sum over the ranks, which it may make first, with no change of shape.
        self.takes_partial_sum = any(map(is_partial, self._tensors.values()))
        # It returned a DTensor whose value is a sum over the ranks, still to be made.
        self.gives_partial_sum = False
        self.device = device_of(self._tensors.values())
        backend = self.device.type
        # Beside tensors on an accelerator, a single number or a list of lengths may be on the host.
        self.on_host = {label for label, tensor in self._tensors.items() if tensor.is_cpu and backend != "cpu"}
        self.autocast = autocast_dtype(backend)
        in_place = changes_first_argument(name, self.given)
        first = next(iter(self.given.values()), None)
        # This names the tensor that an in-place call changes.
        self.target = first.name if kind == "torch" and in_place and type(first) is Slot else None
        self.may_change_inputs = self.target is not None or self.kind != "torch"
        # Calls with equal keys share a call site.
        self.key = (signature_of or fn, *self._key_parts, *self.kwargs, self.autocast, torch.is_grad_enabled())

    def _kept(self, value: Any) -> Any:
        """Returns what the template keeps of one leaf of the arguments, and adds that leaf to the key."""
        if isinstance(value, Slot):
            tensor = self._tensors[value.name]
            if is_plain(plain(tensor)):
                self._key_parts += [tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad]
                self._key_parts += getattr(tensor, "placements", ())
            else:
                self.obstacle = "it takes a sparse, nested or subclassed tensor"
        elif isinstance(value, slice):
            # A bound may be a tensor, which the program could change before the call is judged.
            bounds = (value.start, value.stop, value.step)
            return slice(*(self._kept(int(bound) if isinstance(bound, Tensor) else bound) for bound in bounds))
        elif not isinstance(value, _IMMUTABLE) and self.kind == "function":
            self.objects.append(value)
            # A lambda or a config may be made anew for each call.
            self._key_parts.append(value if inspect.isbuiltin(value) else getattr(value, "__code__", type(value)))
            return value
        elif not isinstance(value, _IMMUTABLE):
            self.obstacle = f"it takes an object ({type(value).__name__}), which a second call could change"
            return None
        # A loop over x[t] is one call site, and so is a call with a NaN argument, though NaN equals nothing.
        only_type_counts = (type(value) is int and self.name in ("getitem", "setitem")) or value != value
        self._key_parts.append(type(value) if only_type_counts else value)
        return value

    def take_tensors(self) -> Named:
        tensors, self._tensors = self._tensors, {}
        return tensors

    def arguments(self, tensors: Named) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def argument(value: Any) -> Any:
            if isinstance(value, Slot):
                return tensors[value.name]
            return value if isinstance(value, _IMMUTABLE) else filled(value, tensors)

        return tuple(map(argument, self.args)), {name: argument(value) for name, value in self.kwargs.items()}

    def of(self, fn: Callable[..., Any]) -> Invocation:
        """Returns a call of another function with the same arguments."""
        other = copy.copy(self)
        other.fn = fn
        return other

    def with_tensors(self, tensors: Named) -> Any:
        """Makes the call on these very tensors, which it may change."""
        args, kwargs = self.arguments(tensors)
        result = self.fn(*args, **kwargs)
        return tensors[self.target] if self.target else result

    def __call__(self, /, **tensors: Tensor) -> Any:
        if self.before_rerun:
            self.before_rerun()
        if self.may_change_inputs:
            tensors = {name: writable(leaf) for name, leaf in tensors.items()}
        tensors |= {name: torch.view_as_complex(tensors[name].contiguous()) for name in self.complex_inputs}
        return self.with_tensors(tensors)


def describe_function(function: Any, args: Any, kwargs: Any) -> Invocation:
    """Returns the call of a custom Function. It looks up `forward` past the hook that is on that lookup."""
    forward = type.__getattribute__(function, "forward")
    call = Invocation("function", function.__name__, function.apply, args, kwargs, signature_of=forward)
    call.owner = function
    if any(type(value).__name__.startswith(("ProcessGroup", "DeviceMesh")) for value in call.objects):
        call.obstacle = COLLECTIVE
    elif function.__name__ == _GRAPHED:
        call.obstacle = "it replays a captured graph, which cannot run on other tensors"
    return call
