"""Softmax and its relatives."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from gradlint.probes import Input, Workload
from gradlint.probes.shapes import Rows

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from gradlint.call.draws import Shape


def softmax(input: Tensor, function: str, dim: int, mask: Tensor | None = None) -> Tensor:
    import torch

    if mask is None:
        return getattr(torch, function)(input, dim)
    output = getattr(torch, function)(input.masked_fill(mask, -torch.inf), dim)
    # The log of a masked probability is -inf, which no loss can use.
    return output.masked_fill(mask, 0) if function == "log_softmax" else output


def some_masked(shape: Shape, generator: Generator) -> Tensor:
    """Masks about a third of the elements, and never the first of a row or column."""
    import torch

    mask = torch.rand(shape, generator=generator) < 0.3
    mask[0] = mask[:, 0] = False
    return mask


class Exponential(Rows):
    variants = ({"dim": 0}, {"masked": True})

    dim: int = Field(1, ge=0, le=1, description="The dimension to normalise. The last has kernels of its own.")
    masked: bool = Field(False, description="Set some of the input to -inf.")

    def workload(self) -> Workload:
        mask = {"mask": Input(self.shape, some_masked, "bool")} if self.masked else {}
        return Workload(softmax, {"input": Input(self.shape), **mask}, {"function": self.name, "dim": self.dim})


class Softmax(Exponential):
    """Softmax. Kernels change with the length of the row."""

    name = "softmax"


class LogSoftmax(Exponential):
    """Log-softmax. Its backward sums grad_output over each row."""

    name = "log_softmax"


class Logsumexp(Exponential):
    """The log of a sum of exponentials."""

    name = "logsumexp"
