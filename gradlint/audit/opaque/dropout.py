"""Gives an eager graph the dropout masks of its compiled code, which draws them in its own way."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from gradlint.call.call import Call
from gradlint.op_rules import random_ops
from gradlint.torch_private import EagerDispatchMode, by_name, op_name


def saved_masks(compiled: Call) -> list[Tensor]:
    """Runs the compiled forward, and returns the boolean tensors that it saves for its backward, in order."""
    masks = []

    def note(tensor: Tensor) -> None:
        if tensor.dtype == torch.bool:
            masks.append(tensor)

    with torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
        compiled.forward({})
    return masks


class WithMasks(EagerDispatchMode):
    """Each dropout takes the first mask that has its size and keeps its share of the elements.

    That is a guess. A wrong one makes the gradients differ, so it can only fail to clear them.
    """

    supports_higher_order_operators = True

    def __init__(self, masks: list[Tensor]) -> None:
        super().__init__()
        self._masks = masks

    def _take(self, count: int, share: float) -> Tensor | None:
        tolerance = 6 * math.sqrt(count * share * (1 - share))
        for index, mask in enumerate(self._masks):
            if mask.numel() == count and abs(int(mask.count_nonzero()) - count * share) <= tolerance:
                return self._masks.pop(index)
        return None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if hasattr(op, "tags") and op_name(op) in ("bernoulli_", "native_dropout"):
            given = by_name(op, args, kwargs)
            if random_ops.draws(op, given) and isinstance(probability := given.get("p", 0.5), float):
                kept = probability if op_name(op) == "bernoulli_" else 1 - probability
                if (mask := self._take(args[0].numel(), kept)) is not None:
                    return random_ops.replayed(op, given, mask.reshape(args[0].shape))
        return op(*args, **kwargs)
