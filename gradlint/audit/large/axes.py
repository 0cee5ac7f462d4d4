"""Finds the axes along which a function splits, by running it on a few indices together and then apart."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor

from gradlint.call.replay import Named, named_tensors
from gradlint.call.tensors import generator_for, tiled_random
from gradlint.op_rules.splitting import Axis

# A trial has this many indices of the axis, and should have no more than this many elements in a tensor.
_TRIAL_INDICES, _TRIAL_ELEMENTS = 4, 1 << 22
_MOST_TRIALS_PER_DIM = 16


def narrowed(tensors: Named, dims: dict[str, int], length: int, start: int, stop: int) -> Named:
    """Returns views of the part from `start` to `stop` of `length`, along these dimensions of these tensors."""
    parts = dict(tensors)
    for name in dims.keys() & tensors.keys():
        width = tensors[name].shape[dims[name]] // length
        parts[name] = tensors[name].narrow(dims[name], start * width, (stop - start) * width)
    return parts


def _stand_in(name: str, tensor: Tensor) -> Tensor:
    """Real values may be all zeros, on which any function seems to split. Indices and masks stay as they are."""
    if not tensor.is_floating_point():
        return tensor.cpu()
    like = torch.empty((), device="cpu").expand(tensor.shape)
    return tiled_random(like, generator_for(name), lambda uniform: 0.1 + 0.8 * uniform)


def _output_dims(fn: Callable[..., Any], inputs: Named, dims: dict[str, int], length: int) -> dict[str, int] | None:
    """Returns the dimension of each output along which two halves join to give the whole, or None if there is none."""
    count = min(length, _TRIAL_INDICES)
    trial = {name: _stand_in(name, tensor) for name, tensor in narrowed(inputs, dims, length, 0, count).items()}

    def run(start: int, stop: int) -> Named:
        part = narrowed(trial, dims, count, start, stop)
        return named_tensors(fn(**{name: tensor.clone() for name, tensor in part.items()}))

    found = {}
    try:
        whole, first, second = run(0, count), run(0, count // 2), run(count // 2, count)
        for name, output in whole.items():
            (dim,) = [dim for dim in range(output.dim()) if output.shape[dim] != first[name].shape[dim]]
            joined = torch.cat([first[name], second[name]], dim)
            if output.shape[dim] != count or not torch.allclose(joined, output, 1e-4, 1e-6, equal_nan=True):
                return None
            found[name] = dim
    except Exception:  # Most wrong guesses give shapes that the function refuses.
        return None
    return found


def _guesses(inputs: Named, target: str, dim: int, taken: list[Axis]) -> Iterator[dict[str, int]]:
    """Yields ways to split the other inputs along with this dimension of the target, first as broadcasting would."""
    length, from_end = inputs[target].shape[dim], dim - inputs[target].dim()
    choices: dict[str, list[int | None]] = {}
    for name, tensor in inputs.items():
        used = {axis.inputs.get(name) for axis in taken}
        matching = [other for other, size in enumerate(tensor.shape) if size == length and other not in used]
        likeliest = [other for other in (tensor.dim() + from_end, dim) if other in matching]
        choices[name] = [dim] if name == target else [*dict.fromkeys([*likeliest, *matching]), None]
    for chosen in islice(product(*choices.values()), _MOST_TRIALS_PER_DIM):
        yield {name: other for name, other in zip(choices, chosen, strict=True) if other is not None}


def found_axes(fn: Callable[..., Any], inputs: Named, outputs: Named, target: str) -> Iterator[Axis]:
    """Yields axes that split the input `target`. Outer ones come first, since their chunks are contiguous."""
    shape, taken = inputs[target].shape, list[Axis]()
    largest = max(tensor.numel() for tensor in (*inputs.values(), *outputs.values()))

    def preference(dim: int) -> tuple[int, int]:
        return max(largest * _TRIAL_INDICES // shape[dim], _TRIAL_ELEMENTS), dim

    for dim in sorted((dim for dim, size in enumerate(shape) if size > 1), key=preference):
        length = shape[dim]
        for dims in _guesses(inputs, target, dim, taken):
            found = _output_dims(fn, inputs, dims, length)
            if found and all(name in found and output.shape[found[name]] == length for name, output in outputs.items()):
                taken.append(Axis(length, dims, found))
                yield taken[-1]
                inputs = narrowed(inputs, dims, length, 0, min(length, 2))
                break
