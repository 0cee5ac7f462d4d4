"""The kernel under GradScaler that looks for Inf and NaN, and divides by the scale."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    # (gradients, found_inf, inv_scale), all in place.
    Unscale = Callable[[list[Tensor], Tensor, Tensor], None]


def unscale_formula(gradients: list[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    for gradient in gradients:
        found_inf.masked_fill_(~gradient.isfinite().all(), 1)
        gradient.mul_(inv_scale)


def searched(unscale: Unscale, scale: float, vector: Tensor, matrix: Tensor, single: Tensor) -> dict[str, Tensor]:
    """Returns the unscaled gradients, and whether each planted Inf or NaN was found."""
    import torch

    def lists() -> list[list[Tensor]]:
        sliced = vector.repeat_interleave(2)[::2]
        # Dense tensors of one dtype share a launch; any other list takes the kernel's general path.
        return [[vector.clone(), matrix.flatten().clone()], [sliced, single.clone(), matrix.clone().mT]]

    def found(gradients: list[Tensor]) -> Tensor:
        found_inf = torch.zeros((), device=vector.device)
        unscale(gradients, found_inf, torch.full((), 1 / scale, device=vector.device))
        return found_inf

    clean = lists()
    flags = [found(gradients) for gradients in clean]
    for which, gradients in enumerate(clean):
        for place, gradient in enumerate(gradients):
            length = gradient.shape[-1]
            # The first element, the last, and the first that is left over from blocks of 16.
            for position, value in ((0, torch.inf), (length - 1, torch.nan), ((length - 1) // 16 * 16, -torch.inf)):
                planted = lists()[which]
                planted[place][(-1 if position else 0,) * (gradient.dim() - 1) + (position,)] = value
                flags.append(found(planted))
    names = ("vector", "matrix", "sliced", "single", "transposed")
    return {**dict(zip(names, clean[0] + clean[1], strict=True)), "found_inf": torch.stack(flags)}


def kernel(scale: float, **gradients: Tensor) -> dict[str, Tensor]:
    import torch

    # The op itself, because GradScaler keeps float16 gradients from it, and sharded scalers do not.
    return searched(torch.ops.aten._amp_foreach_non_finite_check_and_unscale_, scale, **gradients)


def formula(scale: float, **gradients: Tensor) -> dict[str, Tensor]:
    return searched(unscale_formula, scale, **gradients)


def fixed(scale: float, **gradients: Tensor) -> dict[str, Tensor]:
    from gradlint import ops

    return searched(ops.non_finite_check_and_unscale_, scale, **gradients)
