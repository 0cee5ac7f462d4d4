"""What a result of `gradlint run` keeps of the call that it is about, so that a reproducer can make it again."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import JsonValue
from torch import Tensor

from gradlint.results import CallRecord, TensorStats


def sketch(tensor: Tensor) -> TensorStats:
    values = tensor.detach().cpu().flatten()
    finite = values[values.isfinite()].double()
    figures: dict[str, Any] = {}
    if finite.numel():
        figures = {"mean": finite.mean(), "std": finite.std(correction=0), "low": finite.min(), "high": finite.max()}
        if tensor.is_floating_point() and tensor.dim() > 1 and finite.numel() == values.numel():
            figures["column_std"] = finite.view(-1, tensor.shape[-1]).mean(0).std(correction=0)
        if not tensor.is_floating_point():
            figures["commonest"] = finite.unique(return_counts=True)[1].max() / finite.numel()
            figures["ascending"] = (finite.diff() >= 0).all()
    return TensorStats(
        shape=tuple(tensor.shape),
        stride=tensor.stride(),
        dtype=str(tensor.dtype).removeprefix("torch."),
        requires_grad=tensor.requires_grad,
        **{name: figure.nan_to_num().item() for name, figure in figures.items()},
    )


def _encoded(value: Any, names: Mapping[int, str], tensors: dict[str, Tensor]) -> JsonValue:
    """A dict stands for what JSON has no form for. Raises TypeError where nothing does."""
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
) -> CallRecord | None:
    """The record of `function(*args, **kwargs)`, or None if an argument cannot be written down.

    `inputs` names the tensors among the arguments, and `grad_outputs` the outputs, as the result's comparisons do.
    Values are the user's data: they are written only to `save_to`.
    """
    names, tensors = {id(tensor): name for name, tensor in inputs.items()}, dict[str, Tensor]()
    try:
        positional = tuple(_encoded(value, names, tensors) for value in args)
        keywords = {key: _encoded(value, names, tensors) for key, value in kwargs.items()}
    except TypeError:
        return None
    tensors |= {f"grad_{name}": tensor.detach() for name, tensor in grad_outputs.items()}
    if save_to is not None:
        # A copy, since saving a view would save all of its base.
        torch.save({name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}, save_to)
    sketches = {name: sketch(tensor) for name, tensor in tensors.items()}
    saved = None if save_to is None else str(save_to.resolve())
    return CallRecord(function=function, args=positional, keywords=keywords, tensors=sketches, saved=saved)
