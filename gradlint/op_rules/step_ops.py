"""Sorts the torch functions that an optimizer's step calls by how the audit can judge them."""

from __future__ import annotations

from enum import Enum, auto
from functools import lru_cache
from typing import Any

import torch

from gradlint.op_rules.names import aten_overloads, public_name
from gradlint.op_rules.random_ops import may_draw
from gradlint.op_rules.watched import is_watched

FOREACH = "_foreach_"
# The result of these has the values of their first tensor, or for `copy_` of their second, perhaps in another dtype.
_COPIES = ("copy_", "clone", "contiguous", "to", "type", "type_as", "float", "double", "half", "bfloat16")
# These go by another name in aten, or lack its tag.
_ELEMENTWISE = ("truediv", "rtruediv", "rdiv", "rpow", "rsub", "divide", "multiply", "subtract", "negative", "where")
# These are elementwise on two tensors, and reductions on one.
ELEMENTWISE_ON_PAIRS = ("max", "min")
# The foreach forms of these may take their list of numbers as a vector.
TAKE_NUMBERS_AS_VECTOR = ("addcmul", "addcdiv")


class OpKind(Enum):
    # Each element of the result depends only on the same element of the operands, so a sample can be judged alone.
    ELEMENTWISE = auto()
    COPY = auto()
    VIEW = auto()
    RANDOM = auto()
    UNWATCHED = auto()
    # This is a reduction, a product, or any other call that has to be judged whole.
    OTHER = auto()


def base_name(fn: Any) -> str:
    """Returns `add` for `add`, `add_` and `_foreach_add_`."""
    return public_name(fn).removeprefix(FOREACH).removesuffix("_")


def _is_torchs_own(fn: Any) -> bool:
    """A custom op may have the name of one of torch's. A method that is written in C has no module."""
    module = getattr(fn, "__module__", None) or "torch"
    return module == "torch._ops.aten" or (module.partition(".")[0] == "torch" and not module.startswith("torch._ops"))


@lru_cache(maxsize=4096)
def op_kind(fn: Any) -> OpKind:
    name = public_name(fn).removeprefix(FOREACH)
    overloads = aten_overloads(name) + aten_overloads(base_name(fn))
    if any(map(may_draw, overloads)):
        return OpKind.RANDOM
    if not is_watched(fn):
        return OpKind.UNWATCHED
    if not _is_torchs_own(fn):
        return OpKind.OTHER
    if name in _COPIES:
        return OpKind.COPY
    if name in ("T", "mT", "getitem") or any(op.is_view for op in overloads):
        return OpKind.VIEW
    if base_name(fn) in _ELEMENTWISE or any(torch.Tag.pointwise in op.tags for op in overloads):
        return OpKind.ELEMENTWISE
    return OpKind.OTHER
