"""Dropout, whose backward must use the mask that its forward drew."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from pydantic import Field

from gradlint.probes import Input, Probe, Workload, draws, size
from gradlint.probes.availability import module_present
from gradlint.probes.shapes import Rows

if TYPE_CHECKING:
    from torch import Tensor


def dropout(input: Tensor, p: float) -> Tensor:
    import torch.nn.functional as F

    return F.dropout(input, p)


def block(input: Tensor, weight: Tensor, out_weight: Tensor, p: float, **unused: bool) -> Tensor:
    import torch.nn.functional as F

    return F.linear(F.dropout(F.gelu(F.linear(input, weight)), p), out_weight)


def checkpointed(input: Tensor, weight: Tensor, out_weight: Tensor, p: float, reentrant: bool) -> Tensor:
    from torch.utils.checkpoint import checkpoint

    return checkpoint(block, input, weight, out_weight, p, use_reentrant=reentrant)


class Dropout(Rows):
    """Dropout."""

    name = "dropout"
    variants = ({"p": 0.5},)

    p: float = Field(0.1, ge=0, lt=1, description="Chance that an element is dropped.")

    def workload(self) -> Workload:
        return Workload(dropout, {"input": Input(self.shape)}, {"p": self.p})


class Checkpoint(Probe):
    """Activation checkpointing around a block with dropout, against the same block without it.

    The backward runs the block again, and must restore the device's random state and autocast to get the same mask.
    """

    name = "checkpoint"
    targets = ("non-reentrant", "reentrant")

    rows: int = size(6, "Rows of the input.")
    features: int = size(12, "Features in and out.")
    hidden: int = size(20, "Features inside the block.")
    p: float = Field(0.25, ge=0, lt=1, description="Chance that an element is dropped.")

    def workload(self) -> Workload:
        def weight(rows: int, columns: int) -> Input:
            return Input((rows, columns), partial(draws.normal, std=columns**-0.5), weight=True)

        inputs = {
            "input": Input((self.rows, self.features)),
            "weight": weight(self.hidden, self.features),
            "out_weight": weight(self.features, self.hidden),
        }
        options = {"p": self.p, "reentrant": self.target == "reentrant"}
        scratch = self.rows * self.hidden
        return Workload(checkpointed, inputs, options, reference=block, scratch=scratch, prepare=module_present)
