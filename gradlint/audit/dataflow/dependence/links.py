"""Finds the op of a rerun at which a prediction begins to depend on what it should not."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from gradlint.audit.dataflow.dependence.rerun import Activation, Link, Rerun
from gradlint.op_rules.dataflow import (
    ADDITIONS,
    CASTS,
    DIVISIONS,
    MULTIPLICATIONS,
    RESHAPES,
    SEQUENCE_LAYERS,
    SOFTMAXES,
)

_ARITHMETIC = ADDITIONS | MULTIPLICATIONS | DIVISIONS | CASTS
NO_GRADIENT = "no gradient of its predictions reached its inputs, as when a layer starts at zero"


class Inconclusive(Exception):
    """The rerun shows neither a leak nor that there is none. The message says why."""


class Mixing(NamedTuple):
    """This op puts this share of a prediction's gradient into other samples."""

    link: Link
    share: float


def share_of(part: Tensor, whole: Tensor) -> float:
    return float(part.float().norm() / whole.float().norm())


def is_accident(link: Link, rerun: Rerun) -> bool:
    """Samples meet by design in statistics, products and graphs. These ops mix them when an axis is mistaken."""
    shape = link.inputs[0].shape
    if link.name in SEQUENCE_LAYERS:
        # An axial model runs along both axes in turn.
        others = (other.inputs[0].shape[:2] for other in rerun.links if other.name in SEQUENCE_LAYERS)
        is_axial = shape[0] != shape[1] and shape[1::-1] in others
        return len(shape) == 3 and min(shape[:2]) > 1 and not is_axial
    return link.name in RESHAPES or (link.name in SOFTMAXES and len(shape) > 1)


def first_leaks(rerun: Rerun, is_confined: Callable[[Activation], bool | None]) -> list[Link]:
    """Returns the ops nearest the prediction that take an activation whose gradient has spread, and give none.

    `is_confined` returns None for an activation of which it cannot tell.
    """
    reached = [link for link in reversed(rerun.links) if any(output.footprints for output in link.outputs)]
    tight = [link for link in reached if not any(is_confined(output) is False for output in link.outputs)]
    made_at = {output: position for position, link in enumerate(rerun.links) for output in link.outputs}
    spread = [given for link in tight for given in link.inputs if is_confined(given) is False]
    latest = max(spread, key=lambda activation: made_at.get(activation, -1), default=None)
    # A residual connection takes the same activation, and mixes nothing.
    return sorted((link for link in tight if latest in link.inputs), key=lambda link: link.name in _ARITHMETIC)
