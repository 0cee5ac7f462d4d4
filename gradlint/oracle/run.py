"""What one run of a function gave."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradlint.call.replay import Named, backward, named_tensors


@dataclass(frozen=True)
class Run:
    outputs: Named
    gradients: Named
    # What each output was seeded with. An output that is missing here took no part in the backward pass.
    grad_outputs: Named = field(default_factory=dict)


def run_once(fn: Callable[..., Any], inputs: Named, grad_output: Callable[[str, Tensor], Tensor | None]) -> Run:
    """`fn(**inputs)`, and the gradient of each input that requires one."""
    used: Named = {}

    def seed(name: str, output: Tensor) -> Tensor | None:
        tensor = grad_output(name, output)
        if tensor is not None:
            used[name] = tensor
        return tensor

    with torch.enable_grad():
        outputs = named_tensors(fn(**inputs))
        gradients = backward(inputs, outputs, seed)
    return Run({name: output.detach() for name, output in outputs.items()}, gradients, used)


def widen(tensor: Tensor, *, copy: bool = False) -> Tensor:
    """On the host, and in float64 if it holds floats. The move comes first, since some devices have no float64."""
    dtype = torch.float64 if tensor.is_floating_point() else torch.complex128 if tensor.is_complex() else tensor.dtype
    return tensor.cpu().to(dtype, copy=copy)


def wide_copies(tensors: Named) -> Named:
    return {name: widen(tensor, copy=True) for name, tensor in tensors.items()}


def at_least_single(tensor: Tensor) -> Tensor:
    return tensor if tensor.itemsize >= 4 else tensor.float()


def stream(purpose: str) -> torch.Generator:
    """Repeatable, and unrelated to any other purpose and to the small seeds that users choose."""
    return torch.Generator().manual_seed(zlib.crc32(purpose.encode()))


def scattered(shape: torch.Size, generator: torch.Generator, change: Callable[[Tensor], Tensor]) -> Tensor:
    """`change` of uniform numbers. They repeat after a prime count, since a large draw costs more than most kernels."""
    count = shape.numel()
    block = change(torch.rand(min(count, 65_521), generator=generator, device="cpu"))
    return (block if len(block) == count else block.repeat(count // len(block) + 1)[:count]).view(shape)


def overlaps(tensor: Tensor) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def strided_copy(values: Tensor, like: Tensor) -> Tensor:
    """A copy of `values` with the strides of `like`, overlapping ones included, and NaN in any gap."""
    if not like.numel() or (like.is_contiguous() and not like.storage_offset() and values.stride() == like.stride()):
        return values.detach().clone()
    offset = int(like.storage_offset()) % 64  # keeps the alignment
    span = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
    memory = values.new_empty(offset + span)
    if offset + span > like.numel():
        memory.fill_(torch.nan if values.is_floating_point() else 0)
    copy = memory.as_strided(like.shape, like.stride(), offset)
    once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in like.stride())
    copy[once] = values[once]
    return copy.detach()


class Alias(torch.autograd.Function):
    """The same memory, which autograd takes for a copy, and so lets a function change in place."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class Scratch(torch.autograd.Function):
    """A copy that a function may change in place, and through which its gradient passes untouched."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, like: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return strided_copy(values, like)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
