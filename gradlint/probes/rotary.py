"""Rotary position embeddings, in the three forms that models write them in."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from gradlint.probes import Input, Probe, Workload, size
from gradlint.probes.availability import refusing

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from gradlint.call.draws import Shape

STRIDE_REFUSALS = ("last dimension with stride 1", "stride divisible by 2", "storage_offset divisible by 2")


def rotary(input: Tensor, cos: Tensor, sin: Tensor, form: str) -> Tensor:
    import torch

    width = 2 * cos.shape[-1]
    turned, passed = input[..., :width], input[..., width:]
    if form == "half-split":
        first, second = turned.chunk(2, -1)
        turned = turned * torch.cat((cos, cos), -1) + torch.cat((-second, first), -1) * torch.cat((sin, sin), -1)
    elif form == "interleaved":
        swapped = torch.stack((-turned[..., 1::2], turned[..., ::2]), -1).flatten(-2)
        turned = turned * cos.repeat_interleave(2, -1) + swapped * sin.repeat_interleave(2, -1)
    else:
        numbers = torch.view_as_complex(turned.float().unflatten(-1, (-1, 2)))
        turned = torch.view_as_real(numbers * torch.complex(cos.float(), sin.float())).flatten(-2).to(input.dtype)
    return torch.cat((turned, passed), -1) if passed.shape[-1] else turned


def formula(input: Tensor, cos: Tensor, sin: Tensor, form: str) -> Tensor:
    """Turns each pair of features, which it picks by their indices."""
    import torch

    pair = torch.arange(cos.shape[-1])
    first, second = (pair, pair + len(pair)) if form == "half-split" else (2 * pair, 2 * pair + 1)
    x, y = input.index_select(-1, first), input.index_select(-1, second)
    return input.index_copy(-1, first, x * cos - y * sin).index_copy(-1, second, x * sin + y * cos)


def table(shape: Shape, generator: Generator, function: str) -> Tensor:
    """Returns the cosine or sine of each pair's angle at each position, from position 1 on."""
    import torch

    positions, pairs = shape
    frequencies = 10_000 ** -(torch.arange(pairs, dtype=torch.float64) / pairs)
    return getattr(torch.arange(1, positions + 1)[:, None] * frequencies, function)()


def complex_view_accepted(device: object) -> AbstractContextManager[None]:
    return refusing("view_as_complex takes only adjacent pairs that start at an even offset", STRIDE_REFUSALS)


class Rotary(Probe):
    """Rotary position embeddings: half-split, interleaved and complex.

    The backward turns each pair back. It adds up slices of one tensor, or multiplies by a complex conjugate.
    """

    name = "rotary"
    variants = (
        {"form": "interleaved"},
        {"form": "complex"},
        {"passed": 6},
        {"form": "complex", "passed": 6},
    )

    positions: int = size(9, "Length of the sequence.")
    pairs: int = size(4, "Pairs of features that are turned in each head.", most=256)
    heads: int = size(3, "Heads.", most=256)
    batch: int = Field(2, ge=1, description="Samples in the batch.")
    form: Literal["half-split", "interleaved", "complex"] = Field(
        "half-split", description="A feature's partner is half a head away, beside it, or its imaginary part."
    )
    passed: int = Field(0, ge=0, description="Further features in each head, which are not turned.")

    def workload(self) -> Workload:
        inputs = {"input": Input((self.batch, self.heads, self.positions, 2 * self.pairs + self.passed))}
        for name in ("cos", "sin"):
            inputs[name] = Input((self.positions, self.pairs), partial(table, function=name), grad=False)
        return Workload(rotary, inputs, {"form": self.form}, reference=formula, prepare=complex_view_accepted)
