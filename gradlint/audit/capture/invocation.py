"""One call that a program makes, as a function of named tensors that can be made again on copies."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy
import torch
from torch import Tensor

from gradlint.call.replay import Named
from gradlint.torch_private import argument_names

Kind = Literal["torch", "function", "compiled"]

RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_DATA = (int, float, complex, str, bytes, type(None), type(...), range, numpy.generic, torch.Size)
_PLAIN = (*_DATA, torch.dtype, torch.device, torch.layout, torch.memory_format)
_OPERATORS = {"add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "matmul"}


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor among the arguments."""

    name: str


def aten_overloads(name: str) -> list[Any]:
    packet = getattr(torch.ops.aten, name, None)
    return [getattr(packet, overload) for overload in packet.overloads()] if callable(packet) else []


@lru_cache(maxsize=4096)
def public_name(fn: Any) -> str:
    """`add_` for `Tensor.__iadd__`, `T` for that property, and `roi_align` for `torch.ops.torchvision.roi_align`."""
    name = str(getattr(fn, "__name__", type(fn).__name__))
    if name == "__get__":
        return str(getattr(fn.__self__, "__name__", name))
    core = name.strip("_") if name.endswith("__") else name.partition(".")[0]
    return f"{core[1:]}_" if core[:1] == "i" and core[1:] in _OPERATORS else core


@lru_cache(maxsize=4096)
def _positional_names(fn: Any, name: str, count: int) -> list[str]:
    found: list[str] = []
    if inspect.isfunction(inspect.unwrap(fn)):
        parameters = inspect.signature(fn).parameters.values()
        found = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        found = found[1:] if found and found[0].endswith("ctx") else found
    else:
        with suppress(AttributeError, RuntimeError):  # not every function has a schema
            own = getattr(fn, "default", fn)
            schemas = map(argument_names, [own] if hasattr(own, "tags") else aten_overloads(name))
            found = next((list(names) for names in schemas if len(names) >= count and "out" not in names), [])
    found = ["input" if label == "self" else label for label in found]
    return [found[i] if i < len(found) else f"input{i or ''}" for i in range(count)]


def _filled(value: Any, tensors: Named) -> Any:
    kind = type(value)
    if kind is Slot:
        return tensors[value.name]
    if kind is tuple or kind is list:
        return kind(_filled(part, tensors) for part in value)
    if kind is dict:
        return {key: _filled(part, tensors) for key, part in value.items()}
    return slice(*_filled((value.start, value.stop, value.step), tensors)) if kind is slice else value


class Invocation:
    """Holds no tensor once `take_tensors` has been called. `signed` is the function whose parameters name them."""

    def __init__(self, kind: Kind, name: str, fn: Callable[..., Any], args: Any, kwargs: Any, signed: Any = None):
        self.kind, self.name, self.fn = kind, name, fn
        self._tensors: Named = {}
        self._names: dict[int, str] = {}
        self._traits: list[Any] = []
        # Why it must not be made again.
        self.obstacle = ""
        labels = _positional_names(signed or fn, name, len(args))
        self.args = tuple(map(self._template, args, labels))
        self.kwargs = {key: self._template(value, key) for key, value in kwargs.items()}
        self.given = dict(zip(labels, self.args, strict=True)) | self.kwargs
        self.shapes = {label: tensor.shape for label, tensor in self._tensors.items() if not tensor.is_nested}
        self.device = next((t.device for t in self._tensors.values() if not t.is_cpu), torch.device("cpu"))
        where = self.device.type
        # Beside tensors on an accelerator, a single number or a list of lengths may be on the host.
        self.on_host = {label for label, tensor in self._tensors.items() if tensor.is_cpu and where != "cpu"}
        narrowing = torch.amp.is_autocast_available(where) and torch.is_autocast_enabled(where)
        self.autocast = torch.get_autocast_dtype(where) if narrowing else None
        in_place = name.endswith("_") or name == "setitem" or self.given.get("inplace") is True
        first = next(iter(self.given.values()), None)
        # The tensor that it changes.
        self.target = first.name if kind == "torch" and in_place and type(first) is Slot else None
        self.may_change_inputs = self.target is not None or kind != "torch"
        self.key = (signed or fn, *self._traits, *self.kwargs, self.autocast, torch.is_grad_enabled())

    def _template(self, value: Any, label: str) -> Any:
        kind = type(value)
        if isinstance(value, Tensor):
            return self._slot(value, label)
        if kind is tuple or kind is list:
            return kind(self._template(part, f"{label}[{index}]") for index, part in enumerate(value))
        if kind is dict:
            return {key: self._template(part, f"{label}.{key}") for key, part in value.items()}
        if kind is slice:
            return slice(*self._template((value.start, value.stop, value.step), label))
        if not isinstance(value, _PLAIN):
            self.obstacle = f"it takes an object ({kind.__name__}), which a second call could change"
            return None
        # A loop over x[t] is one call, and so is a call with a NaN argument, which equals nothing.
        alike = (kind is int and self.name in ("getitem", "setitem")) or value != value
        self._traits.append(kind if alike else value)
        return value

    def _slot(self, tensor: Tensor, label: str) -> Slot:
        if id(tensor) not in self._names:
            self._names[id(tensor)], self._tensors[label] = label, tensor
            if is_plain(tensor):
                self._traits.append((tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad))
            else:
                self.obstacle = "it takes a sparse, nested, complex or subclassed tensor"
        self._traits.append(self._names[id(tensor)])
        return Slot(self._names[id(tensor)])

    def take_tensors(self) -> Named:
        tensors, self._tensors = self._tensors, {}
        return tensors

    def arguments(self, tensors: Named) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return _filled(self.args, tensors), _filled(self.kwargs, tensors)

    def precision(self) -> AbstractContextManager[Any]:
        """The autocast region that it was made in."""
        return torch.autocast(self.device.type, self.autocast, cache_enabled=False) if self.autocast else nullcontext()

    def __call__(self, /, **tensors: Tensor) -> Any:
        args, kwargs = self.arguments(tensors)
        with self.precision():
            result = self.fn(*args, **kwargs)
        return tensors[self.target] if self.target else result


def is_capturing(device: torch.device) -> bool:
    """While a CUDA graph is being captured, no value can be read."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, and any other tensor as it is."""
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor  # type: ignore[attr-defined]


def is_plain(tensor: Tensor) -> bool:
    """Dense real numbers that can be copied to the host."""
    exotic = tensor.is_nested or tensor.is_meta or tensor.is_quantized or tensor.is_complex()
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not exotic
