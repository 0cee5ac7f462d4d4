"""What the namespace of an op says about the code behind it."""

from __future__ import annotations

from typing import Any

# The ops in these check their arguments, and have a float64 kernel on the host or else raise.
OPEN_NAMESPACES = frozenset({"aten", "prim", "prims", "profiler", "quantized", "torchvision", "gradlint"})


def is_foreign(op: Any) -> bool:
    """Returns whether this is a custom op, whose kernel may assume the dtype and device that it was written for."""
    return hasattr(op, "namespace") and op.namespace not in OPEN_NAMESPACES
