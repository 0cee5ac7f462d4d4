"""Describes what a kernel sees of a case: dtypes, shapes, strides, options, values and the calls before it."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from gradlint.call.call import Call, Run
from gradlint.call.workload import Workload
from gradlint.oracle.constants import MASK
from gradlint.results import Case
from gradlint.scan.cases import probe_of

GRAD_OUTPUT = "grad_output"


@dataclass(frozen=True)
class TensorTraits:
    shape: tuple[int, ...]
    itemsize: int
    is_float: bool
    requires_grad: bool
    # The names, as `stride_properties` gives them, of all that sets its memory apart from a new dense tensor's.
    strides: frozenset[str]
    # These describe the elements that are not masked.
    peak: float
    mean: float
    std: float
    zero_share: float
    is_masked: bool
    has_masked_row: bool

    @property
    def numel(self) -> int:
        return prod(self.shape)


@dataclass(frozen=True)
class Traits:
    id: str
    dtype: str
    # The inputs in order, and then the first grad_output.
    tensors: dict[str, TensorTraits]
    sizes: dict[str, int]
    options: dict[str, object]
    autocast: bool
    has_history: bool
    repeats: int
    ranks: int
    is_step: bool
    # The tensors that a fault may spoil, each as ("gradients" or "outputs", its name).
    results: tuple[tuple[str, str], ...]
    runs_on_gpu: bool


def stride_properties(tensor: Tensor) -> frozenset[str]:
    steps = [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    span = 1 + sum((size - 1) * step for step, size in zip(tensor.stride(), tensor.shape, strict=True))
    is_strided, is_gapped = not tensor.is_contiguous(), span > tensor.numel()
    found = {
        "non-contiguous": is_strided,
        "unaligned": tensor.storage_offset() * tensor.itemsize % 16 != 0,
        "stride 0": 0 in steps,
        "gaps": is_gapped,
        "inner stride": is_strided and steps[-1] > 1,
        "column-major": is_strided and tensor.dim() >= 2 and tensor.mT.is_contiguous(),
        "channels-last": is_strided and tensor.dim() >= 4 and tensor.movedim(1, -1).is_contiguous(),
        "padded rows": is_gapped and steps[-1] == 1,
    }
    return frozenset(name for name, holds in found.items() if holds)


def _tensor_traits(tensor: Tensor) -> TensorTraits:
    values = tensor.detach().float()
    masked = ~tensor if tensor.dtype == torch.bool else values <= MASK
    if tensor.dtype == torch.float16:
        masked |= values == torch.finfo(torch.float16).min
    # A loss-scaled gradient is past the mask's level too, but on both sides of zero.
    is_masked = bool(masked.any()) and not bool((values >= -MASK).any())
    kept = values[~masked] if is_masked else values
    kept = kept.double() if kept.numel() else torch.zeros(1)
    return TensorTraits(
        shape=tuple(tensor.shape),
        itemsize=tensor.itemsize,
        is_float=tensor.is_floating_point(),
        requires_grad=tensor.requires_grad,
        strides=stride_properties(tensor),
        peak=float(kept.abs().max()),
        mean=float(kept.mean()),
        std=float(kept.std(correction=0)),
        zero_share=float((kept == 0).float().mean()),
        is_masked=is_masked,
        has_masked_row=is_masked and bool(masked.all(-1).any()),
    )


def _runs_on_gpu(case: Case, call: Call) -> bool:
    """Whether CUDA has a kernel for this case. Only its fused attention kernels are known to refuse some inputs."""
    if case.target not in ("flash", "efficient", "cudnn"):
        return True
    query, key, value = (call.inputs[name] for name in ("query", "key", "value"))
    mask, width, is_half = call.inputs.get("attn_mask"), query.shape[-1], case.dtype != "float32"
    if any(tensor.stride(-1) != 1 for tensor in (query, key, value)):
        return False
    if case.target == "flash":
        return is_half and mask is None and (not case.params.get("causal") or query.shape[-2] == key.shape[-2])
    if case.target == "cudnn":
        has_fixed_mask = mask is None or not mask.requires_grad
        return is_half and width % 8 == 0 and width <= 128 and has_fixed_mask and key.shape[-2] > 1
    is_aligned = width % (8 if is_half else 4) == 0 and not any(t.storage_offset() for t in (query, key, value))
    return is_aligned and (mask is None or mask.stride(-1) == 1)


def traits_of(case: Case, workload: Workload, call: Call, run: Run) -> Traits:
    tensors = dict(call.inputs)
    if run.grad_outputs:
        tensors[GRAD_OUTPUT] = next(iter(run.grad_outputs.values()))
    size_names = probe_of(case).size_names()
    return Traits(
        id=case.id,
        dtype=case.dtype,
        tensors={name: _tensor_traits(tensor) for name, tensor in tensors.items()},
        sizes={name: value for name, value in case.params.items() if name in size_names},
        options={name: value for name, value in case.params.items() if name not in size_names},
        autocast=workload.autocast,
        has_history=workload.earlier is not None,
        repeats=workload.repeats,
        ranks=case.ranks,
        is_step=workload.step,
        results=tuple((part, name) for part in ("gradients", "outputs") for name in getattr(run, part)),
        runs_on_gpu=_runs_on_gpu(case, call),
    )
