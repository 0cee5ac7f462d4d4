"""The name under which a torch function appears in reports and in the tables of this package."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch

_OPERATORS = {"add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "matmul"}


@lru_cache(maxsize=4096)
def public_name(fn: Any) -> str:
    """Returns `add_` for `Tensor.__iadd__`, `T` for that property, and `nms` for `torch.ops.torchvision.nms`.

    An assignment to `data` is `data=`.
    """
    name = str(getattr(fn, "__name__", type(fn).__name__))
    if name == "__get__":
        return str(getattr(fn.__self__, "__name__", name))
    if name == "__set__":
        return f"{getattr(fn.__self__, '__name__', name)}="
    core = name.strip("_") if name.endswith("__") else name.partition(".")[0]
    return f"{core[1:]}_" if core[:1] == "i" and core[1:] in _OPERATORS else core


def changes_first_argument(name: str, keywords: Mapping[str, Any]) -> bool:
    """Returns whether a call of the function with this public name works in place."""
    return name.endswith("_") or name == "setitem" or keywords.get("inplace") is True


def aten_overloads(name: str) -> list[Any]:
    """Returns the overloads of the aten op with this name, or an empty list if there is no such op."""
    packet = getattr(torch.ops.aten, name, None)
    return [getattr(packet, overload) for overload in packet.overloads()] if callable(packet) else []
