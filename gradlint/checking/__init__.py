"""`check` and `assert_gradients`: the oracle, for a function or module of the user's own."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch

from gradlint.checking.runs import Check
from gradlint.checking.seeds import Seeds
from gradlint.checking.subject import Subject
from gradlint.device.environment import describe
from gradlint.errors import InputError, Unsupported
from gradlint.oracle import Verdict
from gradlint.report.display import Report
from gradlint.results import Result


def check(
    fn: Callable[..., Any],
    *inputs: Any,
    grad_output: Any = None,
    reference: Callable[..., Any] | None = None,
    derivative: bool = True,
) -> Report:
    """Judge the gradients of `fn(*inputs)`: those of each tensor, and each module parameter, that requires one.

    Tensors are taken as given, in dtype, strides and device, and neither they nor any generator's state is changed.
    `grad_output` has the form of the result, with None for an output to leave out; by default it is drawn.
    `reference` takes the same arguments and runs in float64 on the host. It is needed where `fn` itself cannot.
    `derivative=False` is for a gradient that is by design not the derivative, such as a straight-through one.
    """
    started = time.perf_counter()
    for name, given in (("fn", fn), ("reference", reference or fn)):
        if not callable(given):
            raise InputError(f"{name} must be a function or a module, not {type(given).__name__}")
    with torch.inference_mode(False), Subject(fn, inputs, reference) as subject:
        try:
            verdict = Check(subject, Seeds(grad_output), reference).verdict(derivative)
        except Unsupported as error:
            verdict = Verdict("skip", message=str(error))
    result = Result(
        id=f"check/{subject.name}/{subject.dtype}",
        probe="check",
        target=subject.name,
        dtype=subject.dtype,
        seconds=time.perf_counter() - started,
        **verdict.fields(),
    )
    return Report(environment=describe(subject.device), results=(result,))


def assert_gradients(
    fn: Callable[..., Any],
    *inputs: Any,
    grad_output: Any = None,
    reference: Callable[..., Any] | None = None,
    derivative: bool = True,
) -> Report:
    """`check`, but it raises AssertionError with the table unless the report is `ok`."""
    __tracebackhide__ = True
    report = check(fn, *inputs, grad_output=grad_output, reference=reference, derivative=derivative)
    if not report.ok:
        raise AssertionError(f"{report.results[0].message}\n\n{report}")
    return report
