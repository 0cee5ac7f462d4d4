"""The precision that a real forward works in, where its inputs and its reference do not show it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gradlint.oracle import limits
from gradlint.oracle.ideal import autocast_dtype, product_kind
from gradlint.torch_private import EagerDispatchMode, op_name


@dataclass(frozen=True)
class Narrowing:
    # The coarsest dtype that it casts a tensor down to, if any.
    dtype: torch.dtype | None = None
    # The kinds of op that it runs, among those that TF32 applies to.
    kinds: frozenset[str] = frozenset()
    autocast: bool = False


class _Tracer(EagerDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.casts: set[torch.dtype] = set()
        self.kinds: set[str] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs or {})), op_name(op)
        if name == "_to_copy" and args[0].dtype == torch.float32 and result.dtype in limits.HALF:
            self.casts.add(result.dtype)
        if kind := "rnn" if "rnn" in name else product_kind(name):
            self.kinds.add(kind)
        return result


class _Regions(TorchFunctionMode):
    """Autocast is switched off by the time that a dispatch mode sees an op."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self.device_type, self.autocast = device_type, False

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.autocast |= autocast_dtype(self.device_type) is not None
        return fn(*args, **(kwargs or {}))


def trace(forward: Callable[[], object], device_type: str) -> Narrowing:
    """Only the forward counts: a backward that alone drops to half precision is a fault."""
    with _Tracer() as tracer, _Regions(device_type) as regions:
        forward()
    return Narrowing(limits.coarsest(tracer.casts) if tracer.casts else None, frozenset(tracer.kinds), regions.autocast)
