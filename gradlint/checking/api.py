"""`check` and `assert_gradients`: the oracle, for a function or module of the user's own."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import Any

import torch

from gradlint.call.binding import BoundFunction
from gradlint.call.precision import Precision
from gradlint.call.tensors import device_of
from gradlint.checking.verdict import GradOutputs, Subject, verdict_on
from gradlint.device.description import describe
from gradlint.errors import InputError
from gradlint.oracle.constants import coarsest
from gradlint.report import summary
from gradlint.report.display import Report
from gradlint.results import Result


def check(
    fn: Callable[..., Any],
    *inputs: Any,
    grad_output: Any = None,
    reference: Callable[..., Any] | None = None,
    derivative: bool = True,
    sweep: bool | Iterable[str] = False,
    precision: Any = None,
) -> Report:
    """Judge the gradients of `fn(*inputs)`: those of each tensor, and each module parameter, that requires one.

    Tensors are taken as given, in dtype, strides and device, and neither they nor the global generators are changed.
    `grad_output` has the form of the result, with None for an output to leave out; by default it is drawn.
    `reference` takes the same arguments and runs in float64. Without one, native code, such as a Triton kernel, is
    held against its own forward, which is less sharp.
    `derivative=False` is for a gradient that is by design not the derivative, such as a straight-through one.
    `sweep=True` also tries other sizes, layouts, values, and other derivatives; a list of axes picks some of those.
    `precision` is for a kernel that by design works in fewer digits than its tensors have. It is "tf32", a dtype such
    as `torch.float8_e4m3fn` or its name, or a pair of those for the forward and the backward pass.
    """
    started = time.perf_counter()
    for name, given in (("fn", fn), ("reference", reference or fn)):
        if not callable(given):
            raise InputError(f"{name} must be a function or a module, not {type(given).__name__}")
    axes: tuple[str, ...] = ()
    if sweep is not False:
        # A sweep needs the scan's planning, which a plain check should not wait for.
        from gradlint.checking.sweep.cases import chosen_axes
        from gradlint.checking.sweep.run import swept

        axes = chosen_axes(sweep)
    subject, grad_outputs = Subject(fn, reference, derivative, Precision.of(precision)), GradOutputs(grad_output)
    with torch.inference_mode(False), BoundFunction(fn, inputs, reference) as bound:
        verdict, tensors = verdict_on(subject, bound, grad_outputs), bound.inputs.values()
        dtype = str(coarsest(tensor.dtype for tensor in tensors if tensor.requires_grad)).removeprefix("torch.")
        named = {"id": f"check/{bound.name}/{dtype}", "probe": "check", "target": bound.name, "dtype": dtype}
        results = [Result(**named, seconds=time.perf_counter() - started, **verdict.fields())]
        # What keeps the example from being judged would keep every other case from it, or else be hidden by them.
        if axes and verdict.status != "skip":
            results = swept(subject, bound, results[0], grad_outputs.names, axes, is_named=sweep is not True)
    return Report(environment=describe(device_of(tensors)), results=tuple(results))


def assert_gradients(
    fn: Callable[..., Any],
    *inputs: Any,
    grad_output: Any = None,
    reference: Callable[..., Any] | None = None,
    derivative: bool = True,
    sweep: bool | Iterable[str] = False,
    precision: Any = None,
) -> Report:
    """`check`, but it raises AssertionError with the table unless the report is `ok`."""
    __tracebackhide__ = True
    report = check(
        fn,
        *inputs,
        grad_output=grad_output,
        reference=reference,
        derivative=derivative,
        sweep=sweep,
        precision=precision,
    )
    if not report.ok:
        worst = min(report.results, key=summary.simplicity)
        raise AssertionError(f"{worst.message}\n\n{report}")
    return report
