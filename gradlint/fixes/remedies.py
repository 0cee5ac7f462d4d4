"""Runs one call of an op under the remedies that apply to it: in float32, on contiguous tensors, and so on."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradlint.call.rollback import WRITTEN_UNDECLARED
from gradlint.call.tensors import device_of, has_standard_strides, tensors_among, with_standard_strides
from gradlint.device.flags import autocast_dtype
from gradlint.fixes.stock_form import in_stock_form
from gradlint.op_rules.cures import EXACT_FORWARD, REWRITES, Kernel
from gradlint.oracle.constants import HALF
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
    updates_statistics = given.get("training", given.get("use_input_stats", True))
    for name in copies.keys() & {*written_arguments(op), *(WRITTEN_UNDECLARED if updates_statistics else ())}:
        for original, copy in zip(tensors_among(given[name]), tensors_among(copies[name]), strict=True):
            if copy is not original:
                with torch.set_grad_enabled(torch.is_grad_enabled() and name not in WRITTEN_UNDECLARED):
                    original.copy_(copy)
                result = original if result is copy else result
    return result


def _upcast(op: Any, kernel: Kernel, given: Given) -> Any:
    copies = tree_map_only(Tensor, lambda tensor: tensor.float() if tensor.dtype in HALF else tensor, given)
    if autocast_dtype(device_type := device_of(tensors_among(given)).type):
        kernel = torch.autocast(device_type, enabled=False)(kernel)
    return _on_copies(op, kernel, given, copies)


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
    if not cures or (op_name(op) in EXACT_FORWARD and not (torch.is_grad_enabled() and args[0].requires_grad)):
        return torchs_autograd_kernel(op, *args, **kwargs)
    given, remedies = by_name(op, args, kwargs), {cure.remedy for cure in cures}
    own_kernel: Kernel = partial(_own_kernel, op)
    kernel = partial(_formula, op) if Remedy.FORMULA in remedies and has_formula(op) else own_kernel
    backends = {cure.remedy.attention_backend for cure in cures if cure.only in ("", mask_kind(given))} - {None}
    if backends:
        # Where two findings name different backends, each of those may be the one that the other avoids.
        kernel = partial(_on_backend, str(backends.pop()) if len(backends) == 1 else "MATH", kernel)
    if Remedy.CONTIGUOUS in remedies:
        kernel = partial(_contiguous, op, {cure.only for cure in cures if cure.remedy is Remedy.CONTIGUOUS}, kernel)
    if Remedy.UPCAST in remedies:
        kernel = partial(_upcast, op, kernel)
    return kernel(given) if kernel is own_kernel else in_stock_form(op, own_kernel, kernel, given)
