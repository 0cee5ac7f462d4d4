"""Copies and draws of tensors, for running a call again."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from gradlint.call.layouts import with_strides
from gradlint.call.replay import Named
from gradlint.device.backends import backend_of
from gradlint.torch_private import storage_identity


def widen(tensor: Tensor, *, copy: bool = False) -> Tensor:
    """Casts floats to float64, which some devices do not have, and leaves other dtypes as they are."""
    dtype = torch.float64 if tensor.is_floating_point() else torch.complex128 if tensor.is_complex() else tensor.dtype
    return tensor.to(dtype, copy=copy)


def wide_copies(tensors: Named) -> Named:
    return {name: widen(tensor, copy=True) for name, tensor in tensors.items()}


def at_least_single(tensor: Tensor) -> Tensor:
    return tensor if tensor.itemsize >= 4 else tensor.float()


def device_of(tensors: Iterable[Tensor]) -> torch.device:
    """Returns the device that a call on these tensors runs on: the first that is not the host, or else the host."""
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))


def overlaps(tensor: Tensor) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def address(tensor: Tensor) -> int:
    """Returns where a tensor's storage starts, which its views share. Autograd's zero tensors have none, and give 0.

    A lazy device's storage has no memory, so its identity is used.
    """
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return storage_identity(tensor) if backend_of(tensor.device).is_lazy else 0


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """Returns the storage of a dense tensor that has memory of its own, and None for any other."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_nested or tensor.is_quantized:
        return None
    try:
        storage = tensor.untyped_storage()
        return storage if storage.data_ptr() else None
    except RuntimeError:  # It is sparse, lazy, or one of autograd's zero tensors.
        return None


def node_of(tensor: Tensor) -> Any:
    """Returns a tensor's `grad_fn`. Reading that raises for a view from a no_grad block whose base has changed."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def bit_sum(tensor: Tensor) -> Tensor:
    """Returns a checksum of a tensor's elements, on its device. They must be of 1, 2, 4 or 8 bytes."""
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    return tensor.detach().view(integers).sum(dtype=torch.int64 if integers == torch.int64 else torch.int32)


def tensors_among(value: Any) -> list[Tensor]:
    """Returns the tensors in an op's arguments or results. It is several times as fast as pytree."""
    if isinstance(value, Tensor):
        return [value]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    return [tensor for part in parts for tensor in tensors_among(part)]


def strided_copy(values: Tensor, like: Tensor | None = None, device: torch.device | None = None) -> Tensor:
    """Returns a copy with the strides and the alignment of `like`, which by default is `values` itself.

    On a lazy device there are no strides to give it.
    """
    like, device = values if like is None else like, device or values.device
    is_dense = like.is_contiguous() and not like.storage_offset() and values.stride() == like.stride()
    if is_dense or backend_of(device).is_lazy:
        return values.detach().to(device, copy=True)
    return with_strides(values, like.stride(), device, int(like.storage_offset()) % 64)


class _Writable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor, like: Tensor | None) -> Tensor:
        ctx.set_materialize_grads(False)
        return leaf.detach() if like is None else strided_copy(leaf, like)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: Tensor | None) -> Tensor:
        return tangent


def is_writable_node(node: Any) -> bool:
    """Returns whether `writable` made this autograd node."""
    return bool(node.name() == f"{_Writable.__name__}Backward")


def writable(leaf: Tensor, like: Tensor | None = None) -> Tensor:
    """Returns a tensor that autograd lets a function change in place, and whose gradient reaches `leaf` untouched.

    It shares the leaf's memory, unless it is to have the strides of `like`.
    """
    return _Writable.apply(leaf, like) if leaf.requires_grad or like is not None else leaf


def generator_for(purpose: str) -> torch.Generator:
    """Returns a repeatable generator that is unrelated to other purposes and to the small seeds that users choose."""
    return torch.Generator().manual_seed(zlib.crc32(purpose.encode()))


def tiled_random(like: Tensor, generator: torch.Generator, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Returns `change` of uniform numbers, in the shape of `like` and on its device.

    They are the same on any device, and repeat after a prime count, since a large draw on the host is slow.
    """
    count = like.numel()
    block = change(torch.rand(min(count, 65_521), generator=generator, device="cpu")).to(like.device)
    return (block if len(block) == count else block.repeat(count // len(block) + 1)[:count]).view(like.shape)


def random_signs(like: Tensor, generator: torch.Generator) -> Tensor:
    return tiled_random(like, generator, lambda uniform: (uniform < 0.5).float() * 2 - 1)


def drawn_grad_output(name: str, output: Tensor) -> Tensor:
    """Draws a grad_output with sizes from 0.25 to 0.75, of which three in four are positive.

    It stays away from 0 so that every output counts, and from 1 so that a backward which ignores it is far off. The
    positive mean makes long sums one-signed, which shows any that stall.
    """

    def spread(uniform: Tensor) -> Tensor:
        return torch.where(uniform < 0.25, -0.25 - 2 * uniform, 0.25 + (uniform - 0.25) * 2 / 3).to(output.dtype)

    return tiled_random(output, generator_for(f"grad_{name}"), spread)


def has_standard_strides(tensor: Tensor) -> bool:
    """Returns whether a tensor is laid out as a new one is, even along a dimension of length 1, and has no offset."""
    if tensor.layout != torch.strided:
        return True
    expected = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if stride != expected:
            return False
        expected *= max(size, 1)
    return not tensor.storage_offset()


def with_standard_strides(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
