"""Declares one sample of an op as a workload, which a scan then examines as it does any probe's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradlint.call.replay import named_tensors
from gradlint.call.tensors import widen
from gradlint.call.workload import Input, Workload
from gradlint.device.refusals import is_fault
from gradlint.errors import Unsupported, first_line
from gradlint.op_rules.opinfo import ON_HOST, RIGHT_HAND_SIDES
from gradlint.probes.opinfo.choice import SCALES, chosen_samples, scaled, with_shared_rhs
from gradlint.probes.opinfo.samples import Sample, differentiable_ops, full_name
from gradlint.results import Case

# OpInfo says which dtypes each op takes on these devices. On any other, every dtype is tried.
LISTED_DEVICES = ("cpu", "cuda")


def takes(op: Any, dtype: str, device_type: str) -> bool:
    return getattr(torch, dtype) in op.supported_backward_dtypes(device_type)


def _is_defined(sample: Sample) -> bool:
    """Returns whether the op takes the sample's values in float64, and gives no NaN."""
    try:
        outputs = named_tensors(sample.run(**{n: widen(t.detach(), copy=True) for n, t in sample.tensors.items()}))
    except Exception:
        return False
    return not any(output.isnan().any() for output in outputs.values())


def _name(case: Case) -> str:
    return full_name(case.probe, str(case.params.get("variant", "")))


def sample_of(case: Case) -> Sample:
    """Returns the case's sample, with the values that its axes ask for. Raises Unsupported if there is none."""
    name, number = _name(case), case.params.get("sample")
    samples = chosen_samples(name, case.dtype, case.seed) if name in differentiable_ops() else {}
    if not isinstance(number, int) or number not in samples:
        raise Unsupported(f"gradlint examines no sample {number} of {name} in torch {torch.__version__}")
    if "rhs" in case.params and case.probe in RIGHT_HAND_SIDES:
        return with_shared_rhs(samples[number], RIGHT_HAND_SIDES[case.probe])
    if (level := case.axes.get("values")) not in SCALES:
        return samples[number]
    sample = scaled(samples[number], level)
    if not _is_defined(sample) and _is_defined(samples[number]):
        raise Unsupported(f"{level} values are outside its domain")
    return sample


@contextmanager
def _tried(op: Any, dtype: str, device: torch.device) -> Iterator[None]:
    """Where no list vouches for a dtype, an error is a refusal of it, in whatever words it is put."""
    try:
        yield
    except Exception as error:
        if is_fault(error) or takes(op, dtype, device.type if device.type in LISTED_DEVICES else "cpu"):
            raise
        raise Unsupported(f"it does not take {dtype} ({first_line(error)})") from error


def _given(shape: tuple[int, ...], generator: torch.Generator, values: Tensor) -> Tensor:
    return values


def workload_of_sample(case: Case) -> Workload:
    sample = sample_of(case)
    inputs = {
        name: Input(
            tuple(tensor.shape),
            partial(_given, values=tensor.detach()),
            str(tensor.dtype).removeprefix("torch."),
            grad=tensor.requires_grad,
            on_host=name in ON_HOST.get(case.probe, ()),
            strides=tensor.stride(),
        )
        for name, tensor in sample.tensors.items()
    }
    return Workload(sample.run, inputs, prepare=partial(_tried, differentiable_ops()[_name(case)], case.dtype))
