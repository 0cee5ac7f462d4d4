"""The ops that draw random numbers. Draws differ by dtype and device, so a float64 run replays the real run's."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradlint.call.tensors import widen
from gradlint.errors import Unsupported
from gradlint.op_rules.arithmetic import RECURRENT
from gradlint.torch_private import argument_names, op_name, written_arguments

# A fused attention or RNN kernel takes one of these, and gives no way to see its dropout mask.
_FUSED_DROPOUT = {"dropout_p", "dropout"}
_RRELU = ("rrelu_with_noise", "rrelu_with_noise_")
# These torch functions may run such a kernel. The probability is the only float that they take by position.
HIDDEN_DROPOUT = {"scaled_dot_product_attention", "multi_head_attention_forward", *RECURRENT}


@cache
def may_draw(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags and _FUSED_DROPOUT.isdisjoint(argument_names(op))


def draws(op: Any, given: dict[str, Any]) -> bool:
    """Returns whether an op that may draw does so with these arguments."""
    return bool(given.get("training")) if op_name(op) in _RRELU else given.get("train") is not False


def drawn(op: Any, given: dict[str, Any], result: Any) -> Any:
    """Returns the tensor that holds what the op drew."""
    name = op_name(op)
    return result[1] if name == "native_dropout" else given["noise"] if name in _RRELU else result


def replayed(op: Any, given: dict[str, Any], values: Tensor | None) -> Any:
    """Returns the op's result for float64 arguments, given the `values` that it drew in the real run."""
    name, input = op_name(op), next(iter(given.values()))
    elementwise = name == "native_dropout" or name in _RRELU or written_arguments(op) == ("self",)
    if values is None or (elementwise and values.shape != input.shape):
        raise Unsupported(f"its random draws ({name}) cannot be replayed in float64: the real run drew them elsewhere")
    if name == "native_dropout":
        return input * values / (1 - given["p"]) if given["p"] < 1 else input * 0, values
    if name in _RRELU:
        slopes = given["noise"].copy_(values)
        return input.mul_(slopes) if name.endswith("_") else input * slopes
    return input.copy_(values) if elementwise else widen(values, copy=True)
