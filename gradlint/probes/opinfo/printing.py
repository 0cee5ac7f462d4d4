"""Prints a sample's call as statements that need only torch, by following the torch functions that it runs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name

from gradlint.call.tensors import at_least_single, tensors_among
from gradlint.errors import Unsupported
from gradlint.probes.opinfo.samples import Sample


class _Printer(TorchFunctionMode):
    """With `wide`, arguments that name a floating-point dtype or a device name float64 and the CPU."""

    def __init__(self, inputs: dict[str, Tensor], wide: bool) -> None:
        super().__init__()
        self.statements: list[str] = []
        self._wide, self._is_inside = wide, False
        # Each tensor is kept alive here, so that no other can get its id.
        self._names = {id(tensor): (f"inputs[{name!r}]", tensor) for name, tensor in inputs.items()}

    def source(self, value: Any) -> str:
        match value:
            case Tensor() if id(value) in self._names:
                return self._names[id(value)][0]
            case float() if not math.isfinite(value):
                return f"float({str(value)!r})"
            case torch.device():
                return "'cpu'" if self._wide else "DEVICE"
            case torch.dtype() if self._wide and value.is_floating_point:
                return "torch.float64"
            case None | int() | float() | str() | torch.dtype() | torch.layout() | torch.memory_format():
                return repr(value)
            case list():
                return f"[{', '.join(map(self.source, value))}]"
            case tuple():
                return f"({', '.join(map(self.source, value))}{',' if len(value) == 1 else ''})"
            case slice():
                return f"slice{self.source((value.start, value.stop, value.step))}"
            case torch.nn.PairwiseDistance():
                return f"torch.nn.PairwiseDistance{self.source((value.norm, value.eps, value.keepdim))}"
        if value is Ellipsis:
            return "..."
        if is_dataclass(value) and hasattr(torch.nn, kind := type(value).__name__):
            return self._call(f"torch.nn.{kind}", (), {f.name: getattr(value, f.name) for f in fields(value)})
        raise Unsupported(f"its sample has an argument of type {type(value).__name__}, which cannot be printed")

    def _call(self, name: str, args: Any, kwargs: Any) -> str:
        arguments = [*map(self.source, args), *(f"{key}={self.source(value)}" for key, value in kwargs.items())]
        return f"{name}({', '.join(arguments)})"

    def _name_tensors(self, value: Any, source: str) -> None:
        if isinstance(value, Tensor):
            self._names[id(value)] = source, value
        for index, part in enumerate(value if isinstance(value, tuple | list) else ()):
            self._name_tensors(part, f"{source}[{index}]")

    def record(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs a function, and adds a statement for it if it gives tensors or raises."""
        variable = f"result{len(self.statements) + 1}"
        self.statements.append(f"{variable} = {self._call(name, args, kwargs)}")
        self._is_inside = True
        try:
            result = function(*args, **kwargs)
        finally:
            self._is_inside = False
        if not tensors_among(result):
            self.statements.pop()
        self._name_tensors(result, variable)
        return result

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_inside:
            return function(*args, **kwargs or {})
        name = resolve_name(function) or f"{function.__module__ or 'torch.Tensor'}.{function.__name__}"
        return self.record(f"torch.ops.{name}" if name.startswith("aten.") else name, function, args, kwargs or {})


def statements(sample: Sample, name: str, *, wide: bool) -> list[str]:
    """Returns the body of a function of `**inputs`. `name` is the op's name in OpInfo."""
    # The host has every op in float32, and the statements are the same in any dtype.
    inputs = {key: at_least_single(t.detach()) if t.is_floating_point() else t for key, t in sample.tensors.items()}
    inputs = {key: tensor.clone() for key, tensor in inputs.items()}
    printer = _Printer(inputs, wide)

    def whole(*args: Any, **kwargs: Any) -> Any:
        return printer.record(f"torch.{name}", sample.op, args, kwargs)

    # An op that is written in Python is printed as one call. Where OpInfo has wrapped it, the wrapper is followed.
    public: Any = torch
    for part in name.split("."):
        public = getattr(public, part, None)
    whole.__name__ = name.rpartition(".")[2]
    try:
        with printer:
            result = (replace(sample, op=whole) if public is sample.op else sample).run(**inputs)
    except Unsupported:
        raise
    except Exception:
        return [*printer.statements, f"return result{len(printer.statements)}"]
    return [*printer.statements, f"return {printer.source(result)}"]
