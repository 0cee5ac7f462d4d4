"""Runs one call of an op under the remedies that apply to it: in float32, on contiguous tensors, and so on."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradlint.call.rollback import WRITTEN_UNDECLARED
from gradlint.call.tensors import has_standard_strides, tensors_among, with_standard_strides
from gradlint.op_rules.cures import LOSSES, REWRITES, Kernel
from gradlint.report.cures import Cure, Remedy
from gradlint.torch_private import (
    Given,
    by_name,
    decomposition_of,
    op_name,
    split_arguments,
    torchs_autograd_kernel,
    tree_map_only,
    written_arguments,
)

GRAD_OUTPUT = "grad_output"
HALF = (torch.float16, torch.bfloat16)


def dtype_of(value: Any) -> str | None:
    """Returns the name of the dtype of the first floating-point tensor in `value`."""
    dtypes = (tensor.dtype for tensor in tensors_among(value) if tensor.is_floating_point())
    return next((str(dtype).removeprefix("torch.") for dtype in dtypes), None)


def mask_kind(given: Given) -> str:
    mask = given.get("attn_mask")
    return "no-mask" if mask is None else "bool-mask" if mask.dtype == torch.bool else "float-mask"


def _on_copies(op: Any, kernel: Kernel, given: Given, copies: Given) -> Any:
    """Runs `kernel` with `copies` in place of some arguments. What it writes to a copy reaches the original."""
    result = kernel(given | copies)
    for name in copies.keys() & {*written_arguments(op), *WRITTEN_UNDECLARED}:
        for original, copy in zip(tensors_among(given[name]), tensors_among(copies[name]), strict=True):
            if copy is not original:
                with torch.set_grad_enabled(torch.is_grad_enabled() and name not in WRITTEN_UNDECLARED):
                    original.copy_(copy)
                result = original if result is copy else result
    return result


def _upcast(op: Any, kernel: Kernel, given: Given) -> Any:
    first = next(tensor for tensor in tensors_among(given) if tensor.is_floating_point())
    keeps_float32 = op_name(op) in LOSSES and torch.is_autocast_enabled(first.device.type)
    # An elementwise op promotes its result to the dtype of a wider operand.
    is_mixed = any(tensor.dim() and tensor.dtype == torch.float32 for tensor in tensors_among(given))
    keeps_float32 |= is_mixed and torch.Tag.pointwise in op.tags
    copies = tree_map_only(Tensor, lambda tensor: tensor.float() if tensor.dtype in HALF else tensor, given)
    if torch.is_autocast_enabled(first.device.type):
        kernel = torch.autocast(first.device.type, enabled=False)(kernel)
    result = _on_copies(op, kernel, given, copies)
    if keeps_float32:
        return result
    return tree_map_only(Tensor, lambda t: t.to(first.dtype) if t.dtype == torch.float32 else t, result)


def _standard(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or has_standard_strides(tensor) else with_standard_strides(tensor)


def _contiguous(op: Any, names: Collection[str], kernel: Kernel, given: Given) -> Any:
    """An empty name stands for every tensor."""
    chosen = {name: value for name, value in given.items() if name in names or "" in names}
    result = _on_copies(op, kernel, given, tree_map_only(Tensor, _standard, chosen))
    if GRAD_OUTPUT in names or "" in names:
        for output in tensors_among(result):
            if output.requires_grad:
                output.register_hook(_standard)
    return result


def _on_backend(backend: str, kernel: Kernel, given: Given) -> Any:
    # The math backend takes whatever the chosen one refuses.
    with sdpa_kernel([getattr(SDPBackend, backend), SDPBackend.MATH]):
        return kernel(given)


def has_formula(op: Any) -> bool:
    return op_name(op) in REWRITES or decomposition_of(op) is not None


def _own_kernel(op: Any, given: Given) -> Any:
    args, kwargs = split_arguments(op, given)
    return torchs_autograd_kernel(op, *args, **kwargs)


def _formula(op: Any, given: Given) -> Any:
    if op_name(op) in REWRITES:
        return REWRITES[op_name(op)].run(partial(_own_kernel, op), given)
    args, kwargs = split_arguments(op, given)
    return decomposition_of(op)(*args, **kwargs)


def _applying(cures: Sequence[Cure], dtype: str | None) -> list[Cure]:
    if dtype == "float64":
        # A wrong formula is wrong in float64 too, where an audit computes its reference.
        return [cure for cure in cures if cure.remedy is Remedy.FORMULA]
    found = [cure for cure in cures if cure.dtype == dtype]
    if any(cure.remedy is Remedy.UPCAST for cure in found):
        found += [cure for cure in cures if cure.dtype == "float32"]
    return found


def cured_call(op: Any, cures: Sequence[Cure], *args: Any, **kwargs: Any) -> Any:
    """Runs an overload of an op under those of `cures` whose conditions this call meets."""
    cures = _applying(cures, dtype_of(args))
    if not cures:
        return torchs_autograd_kernel(op, *args, **kwargs)
    given, remedies = by_name(op, args, kwargs), {cure.remedy for cure in cures}
    kernel: Kernel = partial(_formula if Remedy.FORMULA in remedies and has_formula(op) else _own_kernel, op)
    backends = {cure.remedy.attention_backend for cure in cures if cure.only in ("", mask_kind(given))} - {None}
    if backends:
        # Where two findings name different backends, each of those may be the one that the other avoids.
        kernel = partial(_on_backend, str(backends.pop()) if len(backends) == 1 else "MATH", kernel)
    if Remedy.CONTIGUOUS in remedies:
        kernel = partial(_contiguous, op, {cure.only for cure in cures if cure.remedy is Remedy.CONTIGUOUS}, kernel)
    if Remedy.UPCAST in remedies:
        kernel = partial(_upcast, op, kernel)
    return kernel(given)
