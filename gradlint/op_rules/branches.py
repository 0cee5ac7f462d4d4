"""The ops that choose between results which are equally sound: a side of a kink, one of several ties, or a sign.

Among millions of activations, a few lie within a rounding of a ReLU's kink. The two sides differ by enough to look like
a fault or to hide one, so the float64 run takes the real run's choice wherever only roundoff parts the two. It takes
the choice alone and never a value, so no error of the real run reaches the reference.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradlint.torch_private import Given, op_name

# Takes a float64 tensor and another like it, and says in which elements they differ by no more than roundoff.
IsNear = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Branch:
    # Takes the real run's arguments and result, and returns the tensors that show what it chose.
    choice: Callable[[Given, Any], Sequence[Tensor]]
    # Takes the op, its float64 arguments and those tensors, and returns its result with the same choice.
    follow: Callable[[Any, Given, Sequence[Tensor], IsNear], Any]


def _floats(given: Given, names: Sequence[str]) -> list[str]:
    tensors = {name: given[name] for name in names if isinstance(given.get(name), Tensor)}
    return [name for name, tensor in tensors.items() if tensor.is_floating_point() and tensor.layout == torch.strided]


def _by_operands(*names: str, is_comparison: bool = False) -> Branch:
    """Returns the rule for an op that chooses for each element, by the values of these arguments."""

    def follow(op: Any, given: Given, real: Sequence[Tensor], is_near: IsNear) -> Any:
        moved, all_near = dict(given), given[names[0]].new_ones((), dtype=torch.bool)
        for name, values in zip(_floats(given, names), real, strict=True):
            near = is_near(given[name], values)
            moved[name], all_near = torch.where(near, values, given[name]), all_near & near
        if is_comparison:
            return torch.where(all_near, op(*moved.values()), op(*given.values()))
        return op(*moved.values())

    return Branch(lambda given, result: [given[name] for name in _floats(given, names)], follow)


# These ops return some of their input's values, and the indices of those. The number is how many of the last dimensions
# the op pools over, or 0 if it selects along a `dim`.
SELECTIONS = {
    **dict.fromkeys(("max", "min", "median", "mode", "kthvalue", "topk", "sort", "cummax", "cummin"), 0),
    **dict.fromkeys(("max_pool2d_with_indices", "adaptive_max_pool2d"), 2),
    **dict.fromkeys(("max_pool3d_with_indices", "adaptive_max_pool3d"), 3),
}


def selected(name: str, given: Given, indices: Tensor) -> Tensor:
    """Returns the values that an op of SELECTIONS gives with these indices."""
    input, dim = torch.atleast_1d(given["self"]), given.get("dim", -1)
    if pooled_dims := SELECTIONS[name]:
        values = input.flatten(-pooled_dims).gather(-1, indices.flatten(-pooled_dims))
    else:
        values = input.gather(dim, indices if indices.dim() == input.dim() else indices.unsqueeze(dim))
    return values.view_as(indices)


def _follow_indices(op: Any, given: Given, real: Sequence[Tensor], is_near: IsNear) -> Any:
    result = op(**given)
    if not (real and given["self"].is_floating_point()):
        return result
    values, own = result
    return values, torch.where(is_near(values, selected(op_name(op), given, real[0])), real[0], own)


def _by_signs(columns: int, rows: int | None = None) -> Branch:
    """Returns the rule for a decomposition whose columns, and the matching rows, are defined up to a sign."""

    def follow(op: Any, given: Given, real: Sequence[Tensor], is_near: IsNear) -> Any:
        results = list(op(**given))
        if results[columns].numel():
            signs = (results[columns].conj() * real[0]).sum(-2).sgn()
            signs = signs.where(signs != 0, 1)
            results[columns].mul_(signs[..., None, :])
            if rows is not None:
                count = min(signs.shape[-1], results[rows].shape[-2])
                results[rows][..., :count, :].mul_(signs[..., :count, None].conj())
        return tuple(results)

    return Branch(lambda given, result: [result[columns]], follow)


def _follow_pixels(op: Any, given: Given, real: Sequence[Tensor], is_near: IsNear) -> Any:
    """A sample point within a float32 rounding of a pixel's centre may take the slope on either side of it."""
    of_input, of_grid = op(**given)
    for shift in (-(2.0**-20), 2.0**-20):
        other = op(**given | {"grid": given["grid"] + shift})[1]
        of_grid = torch.where((other - real[0]).abs() < (of_grid - real[0]).abs() / 2, other, of_grid)
    return of_input, of_grid


# These torch functions choose among ties in another way under a dispatch mode, where their choice cannot be recorded.
CHOOSE_UNOBSERVED = ("quantile", "nanquantile")

BRANCHES: dict[str, Branch] = {
    # The backward passes of abs, clamp, maximum and amax are made of these.
    **dict.fromkeys(("ge", "gt", "le", "lt", "eq", "ne"), _by_operands("self", "other", is_comparison=True)),
    **dict.fromkeys(("sgn", "sign"), _by_operands("self", is_comparison=True)),
    **dict.fromkeys(
        (f"{name}_backward" for name in ("threshold", "leaky_relu", "hardtanh", "hardsigmoid", "hardswish")),
        _by_operands("self"),
    ),
    "_prelu_kernel_backward": _by_operands("self"),
    "elu_backward": _by_operands("self_or_result"),
    **dict.fromkeys(
        SELECTIONS, Branch(lambda _, result: result[1:] if isinstance(result, tuple) else [], _follow_indices)
    ),
    **dict.fromkeys(
        ("grid_sampler_2d_backward", "grid_sampler_3d_backward"), Branch(lambda _, result: result[1:], _follow_pixels)
    ),
    "_linalg_eigh": _by_signs(columns=1),
    "linalg_eig": _by_signs(columns=1),
    "_linalg_svd": _by_signs(columns=0, rows=2),
    "linalg_qr": _by_signs(columns=0, rows=1),
}
