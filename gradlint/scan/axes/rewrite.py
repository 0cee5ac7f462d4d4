"""Rewrites the declarations of a workload as the axes of a case ask."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from gradlint.call import draws
from gradlint.call.workload import Draw, Input, Workload
from gradlint.probes import Probe
from gradlint.scan.axes import HIGHER_ORDER
from gradlint.scan.axes.sizes import resized

# The axes that change what is computed, and not only how.
VALUE_AXES = ("values", "then", "tf32")
REPEATS = 4

# One-signed but not constant: a float32 sum of equal terms rounds the same way at every step, in any kernel.
_ONE_SIGNED = partial(draws.uniform, low=0.5, high=1.5)


def _value_draws(level: str, dtype: str) -> tuple[Draw, Draw]:
    """Returns the distributions of the first input and of grad_output."""
    half = dtype == "float16"
    levels: dict[str, tuple[Draw, Draw]] = {
        "one-signed": (draws.normal, _ONE_SIGNED),
        "positive": (_ONE_SIGNED, _ONE_SIGNED),
        "offset": (partial(draws.normal, mean=16.0), draws.normal),
        "large": (partial(draws.normal, std=32.0), draws.normal),
        "small": (partial(draws.normal, std=2.0**-8), draws.normal),
        "zeros": (draws.half_zeros, draws.half_zeros),
        "loss-scaled": (draws.normal, partial(draws.normal, std=2.0**7 if half else 2.0**40)),
        # Subnormal in float16. Hardware may flush the subnormals of the other dtypes, so those stay normal.
        "tiny": (draws.normal, partial(draws.normal, std=2.0**-16 if half else 2.0**-60)),
    }
    return levels[level]


VALUES = ("one-signed", "positive", "offset", "large", "small", "zeros", "loss-scaled", "tiny")


def with_values(workload: Workload, level: str, dtype: str) -> Workload:
    def redrawn(declared: Input, draw: Draw) -> Input:
        return replace(declared, draw=draw) if declared.draw is draws.normal else declared

    first_draw, grad_draw = _value_draws(level, dtype)
    inputs = dict(workload.inputs)
    first = next(iter(inputs))
    inputs[first] = redrawn(inputs[first], first_draw)
    # Any value is a valid grad_output, so its distribution is replaced even if the probe shifted it.
    grad_output = inputs.get("grad_output", workload.grad_output)
    if grad_draw is not draws.normal and getattr(grad_output.draw, "func", grad_output.draw) is draws.normal:
        if "grad_output" in inputs:
            inputs["grad_output"] = replace(grad_output, draw=grad_draw)
        elif workload.differentiated:
            workload = replace(workload, grad_output=replace(grad_output, draw=grad_draw))
    return replace(workload, inputs=inputs)


def _with_layout(workload: Workload, name: str, layout: str) -> Workload:
    if name not in workload.inputs:
        return replace(workload, grad_output=replace(workload.grad_output, layout=layout))
    return replace(workload, inputs={**workload.inputs, name: replace(workload.inputs[name], layout=layout)})


def _with_gradients(workload: Workload, level: str) -> Workload:
    """`level` is "only-NAME" or "not-NAME"."""
    kind, _, chosen = level.partition("-")
    inputs = {n: replace(d, grad=d.grad and (n == chosen) == (kind == "only")) for n, d in workload.inputs.items()}
    return replace(workload, inputs=inputs)


def _at_another_shape(probe: Probe) -> Workload:
    """Returns the workload with one dimension doubled, so that the memory that it frees covers the next call."""
    for name in sorted(probe.size_names(), key=vars(probe).__getitem__):
        if larger := resized(probe, {name: 2 * getattr(probe, name) + 1}):
            return larger.workload()
    return probe.workload()


def applies(workload: Workload, dtype: str, axis: str, level: str) -> bool:
    """Returns whether this level changes anything in this workload."""
    if axis.endswith(".layout"):
        name = axis.removesuffix(".layout")
        declared = workload.inputs.get(name)
        if declared is None:
            return name == "grad_output" and workload.differentiated
        return level != "expanded" or (declared.draw is draws.normal and len(declared.shape) >= 2)
    if axis == "values":
        return with_values(workload, level, dtype) != workload
    if axis == "requires_grad":
        subset = _with_gradients(workload, level)
        return subset.differentiated and subset != workload
    return axis != "autocast" or dtype != "float32"


def rewritten(probe: Probe, axes: Mapping[str, str]) -> Workload:
    workload = probe.workload()
    for axis, level in axes.items():
        if axis.endswith(".layout"):
            workload = _with_layout(workload, axis.removesuffix(".layout"), level)
        elif axis == "values":
            workload = with_values(workload, level, probe.dtype)
        elif axis == "requires_grad":
            workload = _with_gradients(workload, level)
        elif axis == "history":
            workload = replace(workload, earlier=_at_another_shape(probe))
        elif axis == "repeat":
            workload = replace(workload, repeats=int(level))
        elif axis == "autocast":
            workload = replace(workload, autocast=True)
        elif axis == "compile":
            workload = replace(workload, compiled=True)
        elif axis == "then":
            workload = replace(workload, summed=True)
        elif axis not in ("tf32", *HIGHER_ORDER):  # These change only how the case is run and judged.
            raise ValueError(f"unknown axis {axis!r}")
    return workload
