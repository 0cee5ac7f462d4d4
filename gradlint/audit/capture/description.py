"""Describes a call of a user's step for its result, so that a reproducer can make the call again."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import JsonValue
from torch import Tensor

from gradlint.results import CallRecord, MaskStats, TensorStats


def _masked_elements(values: Tensor) -> Tensor | None:
    """Returns which elements hold a mask value, or None if none does.

    A mask value is the lowest, and is -inf, or a negative label, or further below the others than they are apart.
    """
    if not values.dim() or not values.numel() or values.isnan().any():
        return None
    lowest = values.min()
    masked = values == lowest
    others = values[~masked]
    if lowest == -math.inf:
        return masked
    if not others.numel():
        return None
    if values.is_floating_point() or values.dtype == torch.bool:
        low, high = float(others.min()), float(others.max())
        return masked if low - float(lowest) > high - low and masked.sum() > 1 else None
    return masked if lowest < 0 <= others.min() else None


def _mask_stats(values: Tensor, masked: Tensor) -> MaskStats:
    rows, value = masked.reshape(-1, masked.shape[-1]), float(values.min())
    whole = rows.all(dim=1)
    share = float(rows[~whole].double().mean().nan_to_num())
    return MaskStats(value=value if math.isfinite(value) else None, whole_rows=int(whole.sum()), share=share)


def tensor_stats(tensor: Tensor) -> TensorStats:
    """Returns the figures from which a reproducer draws a stand-in for this tensor."""
    values = tensor.detach().cpu()
    if values.dtype != torch.bool:  # torch has no min or max for some of the narrow dtypes
        values = values.double() if values.is_floating_point() else values.long()
    masked = _masked_elements(values)
    plain = values[values.isfinite() if masked is None else values.isfinite() & ~masked].double()
    figures: dict[str, Any] = {}
    if plain.numel():
        figures = {"mean": plain.mean(), "std": plain.std(correction=0), "low": plain.min(), "high": plain.max()}
        if tensor.is_floating_point() and tensor.dim() > 1 and plain.numel() == values.numel():
            figures["column_std"] = plain.view(-1, tensor.shape[-1]).mean(0).std(correction=0)
        if not tensor.is_floating_point():
            figures["commonest"] = plain.unique(return_counts=True)[1].max() / plain.numel()
            figures["ascending"] = (plain.diff() >= 0).all()
    return TensorStats(
        shape=tuple(tensor.shape),
        stride=tensor.stride(),
        dtype=str(tensor.dtype).removeprefix("torch."),
        requires_grad=tensor.requires_grad,
        mask=None if masked is None else _mask_stats(values, masked),
        **{name: figure.nan_to_num().item() for name, figure in figures.items()},
    )


def _encoded(value: Any, names: Mapping[int, str], tensors: dict[str, Tensor]) -> JsonValue:
    """Returns an argument as JSON, in which a one-key dict stands for any other type, or raises TypeError.

    Each tensor in it is added to `tensors`.
    """
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_complex() or value.is_nested:
            raise TypeError(value.layout)
        name = next((n for n, seen in tensors.items() if seen is value), names.get(id(value), f"tensor{len(tensors)}"))
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, list | tuple):
        parts = [_encoded(part, names, tensors) for part in value]
        return parts if isinstance(value, list) else {"tuple": parts}
    if isinstance(value, slice):
        return {"slice": _encoded([value.start, value.stop, value.step], names, tensors)}
    if value is Ellipsis:
        return {"ellipsis": None}
    if isinstance(value, torch.dtype | torch.memory_format | torch.layout):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(type(value))


def describe(
    function: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    inputs: Mapping[str, Tensor],
    grad_outputs: Mapping[str, Tensor],
    save_to: Path | None = None,
    autocast: torch.dtype | None = None,
) -> CallRecord | None:
    """Returns the record of `function(*args, **kwargs)`, or None if an argument cannot be written down.

    `inputs` names the tensors among the arguments, and `grad_outputs` the outputs, as the result's comparisons do.
    `autocast` is the dtype of the autocast region around the call. Values are the user's data, so they are written
    only to `save_to`.
    """
    names, tensors = {id(tensor): name for name, tensor in inputs.items()}, dict[str, Tensor]()
    try:
        positional = tuple(_encoded(value, names, tensors) for value in args)
        keywords = {key: _encoded(value, names, tensors) for key, value in kwargs.items()}
    except TypeError:
        return None
    tensors |= {f"grad_{name}": tensor.detach() for name, tensor in grad_outputs.items()}
    if save_to is not None:
        # They are cloned, since saving a view would save all of its base.
        torch.save({name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}, save_to)
    return CallRecord(
        function=function,
        args=positional,
        keywords=keywords,
        tensors={name: tensor_stats(tensor) for name, tensor in tensors.items()},
        autocast=None if autocast is None else str(autocast).removeprefix("torch."),
        saved=None if save_to is None else str(save_to.resolve()),
    )
