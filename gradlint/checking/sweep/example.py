"""Makes inputs of other sizes from the user's example, and keeps them inside the domain that the example suggests."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Generator, Tensor

from gradlint.call.replay import Named

# Maps each length in the example to the length that takes its place.
Lengths = Mapping[int, int]

# A tensor with a larger share of exact zeros has them by design, as a triangular matrix does.
_MOST_ZEROS = 0.05


def _looks_unconstrained(tensor: Tensor) -> bool:
    """Returns whether a trainable tensor has both signs and no structure, so that any value is likely to be valid."""
    if not (tensor.requires_grad and tensor.numel()):
        return False
    values = tensor.detach()
    has_both_signs = bool(values.min() < 0 < values.max())
    return has_both_signs and bool(values.isfinite().all()) and float((values == 0).float().mean()) <= _MOST_ZEROS


def _stretched(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Repeats or drops slices evenly. That keeps indices sorted, a causal mask causal, and the first and last slice."""
    for dim, (old, new) in enumerate(zip(values.shape, shape, strict=True)):
        if old != new:
            chosen = torch.arange(new) * old // new
            if new > 1 and new < old:
                chosen[-1] = old - 1
            values = values.index_select(dim, chosen.to(values.device))
    return values


def _still_in_range(indices: Tensor, lengths: Lengths) -> Tensor:
    """Scales integers that may index a dimension which has moved. A negative one is a marker, and stays."""
    largest = int(indices.max())
    for old, new in sorted(lengths.items()):
        # An offset that ends a dimension must go on ending it, and an index must stay below its length.
        if old != new and (largest == old or new <= largest < old):
            indices = torch.where(indices > 0, indices.long() * new // old, indices).to(indices.dtype)
            largest = largest * new // old
    return indices


class Example:
    """The tensors that `check` was given."""

    def __init__(self, tensors: Named) -> None:
        self.tensors = tensors
        self.unconstrained = [name for name, tensor in tensors.items() if _looks_unconstrained(tensor)]
        # Dimensions of equal length move together, and are named after the first of them. A length of 1 may broadcast.
        self.sizes: dict[int, str] = {}
        for name, tensor in tensors.items():
            for dim, length in enumerate(tensor.shape):
                if length > 1:
                    self.sizes.setdefault(length, f"{name}.shape[{dim}]")

    def shape(self, name: str, lengths: Lengths) -> tuple[int, ...]:
        return tuple(lengths.get(length, length) for length in self.tensors[name].shape)

    def values(self, name: str, lengths: Lengths, generator: Generator) -> Tensor:
        """Returns values like those of one tensor, on its device. At its own shape, a float tensor keeps its own."""
        original, shape = self.tensors[name].detach(), self.shape(name, lengths)
        if not original.numel():
            return original.new_empty(shape)
        if not original.is_floating_point():
            stretched = _stretched(original, shape)
            return stretched if original.dtype == torch.bool else _still_in_range(stretched, lengths)
        if shape == original.shape or not self.tensors[name].requires_grad:
            return _stretched(original, shape)
        if name in self.unconstrained:
            spread, mean = torch.std_mean(original.float())
            return (torch.randn(shape, generator=generator).to(original.device) * spread + mean).to(original.dtype)
        # These factors part the repeated slices. They keep each sign and each zero, and keep a probability under 1.
        factors = 0.75 + 0.25 * torch.rand(shape, generator=generator)
        return (_stretched(original, shape) * factors.to(original.device)).to(original.dtype)

    def in_own_order(self, name: str, values: Tensor) -> Tensor:
        """Returns a dense copy of `values` whose dimensions lie in memory as the example's do, as in channels-last."""
        order = self.tensors[name].dim_order() if 0 not in self.tensors[name].stride() else tuple(range(values.dim()))
        return torch.empty_permuted(values.shape, order, dtype=values.dtype, device=values.device).copy_(values)
