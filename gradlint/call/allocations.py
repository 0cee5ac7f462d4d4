"""Puts guard bands around the tensors that a custom Function allocates, which is where its kernels write."""

from __future__ import annotations

from typing import Any

import torch

from gradlint.call.guards import can_guard
from gradlint.call.tensors import storage_of, tensors_among
from gradlint.call.writes import Writes, is_torchs
from gradlint.torch_private import (
    EagerDispatchMode,
    current_node,
    in_backward,
    in_function_forward,
    op_name,
    unobserved,
)

# A guarded tensor lives until the run ends, so a Function that loops gets only this many.
_MOST_GUARDED = 64


class GuardedAllocations(EagerDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, writes: Writes) -> None:
        super().__init__()
        self.writes, self.count = writes, 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs or {})), op_name(op)
        if name.startswith("resize") or "out" in (kwargs or ()):
            for tensor in tensors_among(result):
                self.writes.unguard(tensor)
        is_new = name.removeprefix("new_").startswith(("empty", "zeros")) and isinstance(result, torch.Tensor)
        if not (is_new and self.count < _MOST_GUARDED and can_guard(result) and storage_of(result) is not None):
            return result
        in_custom_function = not is_torchs(current_node()) if in_backward() else in_function_forward()
        if not in_custom_function:
            return result
        self.count += 1
        part = "backward" if in_backward() else "forward"
        label = f"a tensor of shape {tuple(result.shape)} that its {part} allocates"
        with unobserved():
            guarded = self.writes.guarded(label, result, result, result.device)
        return guarded.detach()  # a tracer knows only the memory that it has seen an op return
