"""Elementwise functions, ops that only move values, and a custom autograd.Function."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from gradlint.probes import Input, Workload, draws
from gradlint.probes.shapes import Rows

if TYPE_CHECKING:
    from torch import Tensor


def elementwise(input: Tensor, function: str) -> Tensor:
    import torch

    return input**2.5 if function == "pow" else getattr(torch, function)(input)


def rearrange(input: Tensor, form: str) -> Tensor:
    import torch
    import torch.nn.functional as F

    if form == "cat":
        return torch.cat([*input.chunk(3, 1)[::-1], input[:, ::2]], 1)
    if form == "reshape":
        return input.T.reshape(input.shape)
    if form == "repeat":
        return input.repeat(2, 3)
    if form == "repeat_interleave":
        return input.repeat_interleave(3, 0)
    if form == "roll":
        return input.roll((1, -2), (0, 1)).flip(1)
    if form == "tril":
        return input.tril(1)
    return F.unfold(input[None, None], 3, padding=1, stride=2)


def custom_function(input: Tensor, other: Tensor | None = None) -> Tensor:
    import torch

    class Blend(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
            ctx.save_for_backward(right)
            return 3 * left + right * right

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
            return 3 * grad, 2 * grad * ctx.saved_tensors[0]

    return call(Blend, input, input if other is None else other)


def call(function: Any, left: Tensor, right: Tensor) -> Tensor:
    """Gives the call a frame of its own, since torch.compile may give up on a frame that defines a class."""
    return function.apply(left, right)


def blend(input: Tensor, other: Tensor | None = None) -> Tensor:
    return 3 * input + (input if other is None else other) ** 2


class Elementwise(Rows):
    """Exponentials, logs, powers and sines."""

    name = "elementwise"
    variants = tuple(
        {"function": name} for name in ("log", "log1p", "sqrt", "rsqrt", "reciprocal", "pow", "sin", "erf")
    )

    function: Literal["exp", "log", "log1p", "sqrt", "rsqrt", "reciprocal", "pow", "sin", "erf"] = Field(
        "exp", description="The function to call."
    )

    def workload(self) -> Workload:
        low = -3.0 if self.function in ("exp", "sin", "erf") else 0.25
        values = Input(self.shape, partial(draws.uniform, low=low, high=3.0))
        return Workload(elementwise, {"input": values}, {"function": self.function})


class Rearrange(Rows):
    """Ops that only move or copy values: slicing and joining, reshaping, repeating, rolling, masking, unfolding."""

    name = "rearrange"
    variants = tuple({"form": form} for form in ("reshape", "repeat", "repeat_interleave", "roll", "tril", "unfold"))

    form: Literal["cat", "reshape", "repeat", "repeat_interleave", "roll", "tril", "unfold"] = Field(
        "cat", description="The op."
    )

    def workload(self) -> Workload:
        return Workload(rearrange, {"input": Input(self.shape)}, {"form": self.form}, scratch=2 * prod(self.shape))


class CustomFunction(Rows):
    """A custom autograd.Function. torch.compile traces its backward, and must add both gradients of a shared input."""

    name = "custom_function"
    variants = ({"shared": True},)

    shared: bool = Field(False, description="Pass one tensor as both arguments.")

    def workload(self) -> Workload:
        names = ("input",) if self.shared else ("input", "other")
        return Workload(custom_function, dict.fromkeys(names, Input(self.shape)), reference=blend)
