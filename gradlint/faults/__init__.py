"""Upstream faults, re-created on top of the fixed kernels, to prove that the probes can see them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

from gradlint.call.workload import Workload
from gradlint.errors import InputError, unknown
from gradlint.results import Case

# The name under which the correct kernel runs alone.
NONE = "none"


@dataclass(frozen=True)
class Fault:
    """`gradlint.faults.<probe>` has a function of the fault's name, with the signature of the probe's workload."""

    probe: str
    name: str
    summary: str
    # The target, dtype and params of a case that shows it, and the cause that the oracle must name there.
    trigger: Mapping[str, Any]
    cause: str


FAULTS = (
    Fault(
        "roi_align",
        "over-accumulation",
        "Each group of 512 threads strides by 512, not by the whole grid, so later outputs are added many times.",
        {"target": "composed", "dtype": "float32", "rois": 512},
        "over-accumulated",
    ),
    Fault(
        "embedding",
        "half-partial-sums",
        "The sum of every ten rows is stored in half precision, where it overflows.",
        {"dtype": "float16", "indices": 3080, "tokens": "hot", "gradient": "cancelling"},
        "overflow",
    ),
    Fault(
        "sync_batch_norm",
        "mean-of-means",
        "The backward pass averages the ranks' means, whatever their batch sizes.",
        {"dtype": "float32", "batches": "1+7"},
        "disagrees with its forward",
    ),
    Fault(
        "layer_norm",
        "half-statistics",
        "From 128 rows, the weight gradient uses a mean and rstd rounded to half precision.",
        {"dtype": "float16", "rows": 1024, "mean": 300.0},
        "low-precision sum",
    ),
    Fault(
        "grad_scaler",
        "misread-inv-scale",
        "The float32 inv_scale is read as if it had the dtype of the gradient.",
        {"target": "unscale", "dtype": "bfloat16"},
        "wrong step",
    ),
    Fault(
        "grad_scaler",
        "ignored-found-inf",
        "A fused optimizer steps although found_inf is set.",
        {"target": "fused", "dtype": "float32"},
        "wrong step",
    ),
)


def find(probe_name: str, fault_name: str) -> Fault:
    """Returns the probe's fault of that name, in any letter case, with hyphens or underscores."""
    faults = {fault.name: fault for fault in FAULTS if fault.probe == probe_name}
    if not faults:
        probes = ", ".join(dict.fromkeys(fault.probe for fault in FAULTS))
        raise InputError(f"{probe_name} has no simulated fault; the probes that have one are {probes}")
    faults[NONE] = Fault(probe_name, NONE, "The fixed kernel, with no fault.", {}, "")
    plain = fault_name.strip().lower().replace("_", "-")
    if plain not in faults:
        raise InputError(f"{probe_name}: {unknown('fault', fault_name, faults)}")
    return faults[plain]


def simulated(case: Case, workload: Workload) -> Workload:
    """Returns `workload` with the case's fault running in place of its target."""
    fault = find(case.probe, case.fault or NONE)
    if fault.name == NONE:
        assert workload.fixed is not None
        fn = workload.fixed
    else:
        fn = getattr(import_module(f"{__name__}.{fault.probe}"), fault.name.replace("-", "_"))
    earlier = workload.earlier and simulated(case, workload.earlier)
    # `prepare` concerns the target, which does not run.
    return replace(workload, fn=fn, prepare=None, earlier=earlier)
