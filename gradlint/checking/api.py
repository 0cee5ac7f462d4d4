"""`check` and `assert_gradients`: the oracle, for a function or module of the user's own."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch

from gradlint.call.binding import BoundFunction
from gradlint.call.precision import Precision
from gradlint.call.tensors import device_of
from gradlint.checking.verdict import GradOutputs, Subject, verdict_on
from gradlint.device.description import describe
from gradlint.errors import InputError
from gradlint.oracle.constants import coarsest
from gradlint.report.display import Report
from gradlint.results import Result


def check(
    fn: Callable[..., Any],
    *inputs: Any,
    grad_output: Any = None,
    reference: Callable[..., Any] | None = None,
    derivative: bool = True,
    precision: Any = None,
) -> Report:
    """Judge the gradients of `fn(*inputs)`: those of each tensor, and each module parameter, that requires one.

    Tensors are taken as given, in dtype, strides and device, and neither they nor the global generators are changed.
    `grad_output` has the form of the result, with None for an output to leave out; by default it is drawn.
    `reference` takes the same arguments and runs in float64. Without one, native code, such as a Triton kernel, is
    held against its own forward, which is less sharp.
    `derivative=False` is for a gradient that is by design not the derivative, such as a straight-through one.
    `precision` is for a kernel that by design works in fewer digits than its tensors have. It is "tf32", a dtype such
    as `torch.float8_e4m3fn` or its name, or a pair of those for the forward and the backward pass.
    """
    started = time.perf_counter()
    for name, given in (("fn", fn), ("reference", reference or fn)):
        if not callable(given):
            raise InputError(f"{name} must be a function or a module, not {type(given).__name__}")
    subject = Subject(fn, reference, derivative, Precision.of(precision))
    with torch.inference_mode(False), BoundFunction(fn, inputs, reference) as bound:
        tensors = bound.inputs
        verdict = verdict_on(subject, bound, tensors, GradOutputs(grad_output))
    dtype = str(coarsest(t.dtype for t in tensors.values() if t.requires_grad)).removeprefix("torch.")
    result = Result(
        id=f"check/{bound.name}/{dtype}",
        probe="check",
        target=bound.name,
        dtype=dtype,
        seconds=time.perf_counter() - started,
        **verdict.fields(),
    )
    return Report(environment=describe(device_of(tensors.values())), results=(result,))


def assert_gradients(
    fn: Callable[..., Any],
    *inputs: Any,
    grad_output: Any = None,
    reference: Callable[..., Any] | None = None,
    derivative: bool = True,
    precision: Any = None,
) -> Report:
    """`check`, but it raises AssertionError with the table unless the report is `ok`."""
    __tracebackhide__ = True
    report = check(
        fn, *inputs, grad_output=grad_output, reference=reference, derivative=derivative, precision=precision
    )
    if not report.ok:
        raise AssertionError(f"{report.results[0].message}\n\n{report}")
    return report
