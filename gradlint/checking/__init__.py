"""`check` and `assert_gradients`: the oracle, for a function or module of the user's own."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradlint.environment import describe
from gradlint.errors import InputError, Unsupported
from gradlint.oracle import Experiments, Reference, Run, Verdict, judge, run_once
from gradlint.oracle.randomness import record
from gradlint.oracle.run import scattered, stream, strided_copy
from gradlint.results import Report, Result
from gradlint.subject import Subject
from gradlint.torch_private import eagerly
from gradlint.workload.execute import Named, named_tensors


class _Seeds:
    """The grad_output of each output: the user's, or else drawn once, the same for every run."""

    def __init__(self, given: Any) -> None:
        single = isinstance(given, Tensor)
        self.given: Named | None = None if given is None else named_tensors(given)
        self.single = given if single else None
        self.drawn: Named = {}
        self.generator = stream("grad_output")

    def __call__(self, name: str, output: Tensor) -> Tensor | None:
        if name not in self.drawn and output.requires_grad:
            found = self._draw(output) if self.given is None else self._pick(self.given, name, output)
            if found is not None:
                self.drawn[name] = found
        return self.drawn[name].to(output.dtype) if name in self.drawn else None

    def _draw(self, output: Tensor) -> Tensor:
        # Away from zero, so that every output counts. The mean makes long sums one-signed, and shows any that stall.
        values = scattered(output.shape, self.generator, lambda u: (u - 0.25 + (u - 0.25).sign() / 2).to(output.dtype))
        return values.to(output.device)

    def _pick(self, given: Named, name: str, output: Tensor) -> Tensor | None:
        found = given.get(name)
        if found is None and self.single is not None and not self.drawn:
            found = given.get("output")  # one tensor seeds the first output
        if found is not None and found.shape != output.shape:
            raise InputError(f"grad_output has shape {tuple(found.shape)}, but {name} has {tuple(output.shape)}")
        return None if found is None else found.detach().to(output.device, output.dtype)


def _experiments(subject: Subject, real: Callable[..., Run], eager: Callable[[], Run], run: Run) -> Experiments:
    tensors = [*subject.tensors.values(), *run.grad_outputs.values()]
    found: dict[str, Callable[[], Run]] = {"again": real, "eager": eager}
    if not all(tensor.is_contiguous() for tensor in tensors):
        found["dense"] = partial(real, change=Tensor.contiguous)
    if any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in subject.tensors.values()):
        found["float32"] = partial(real, change=lambda t: t.float() if t.is_floating_point() else t)
    return found


def _verdict(subject: Subject, seeds: _Seeds, formula: Callable[..., Any] | None, derivative: bool) -> Verdict:
    if subject.trains_sparse:
        raise Unsupported("a sparse or nested input requires a gradient; pass a dense one, and convert it in fn")
    if not any(tensor.requires_grad for tensor in subject.tensors.values()):
        raise Unsupported("no input or parameter requires a gradient")

    def real(change: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Run:
        inputs = {n: change(t.detach()).requires_grad_(t.requires_grad) for n, t in subject.tensors.items()}

        def grad_output(name: str, output: Tensor) -> Tensor | None:
            seed = seeds(name, output)
            return None if seed is None else strided_copy(change(seed), change(seed))

        return run_once(partial(subject.call_on_copies, subject.fn), inputs, grad_output)

    def eager() -> Run:
        with eagerly():
            return real()

    run = real()
    if not any(tensor.numel() for tensor in run.gradients.values()):
        raise Unsupported("every tensor that requires a gradient is empty")
    if not seeds.drawn:
        if seeds.given is not None and run.outputs:
            raise InputError(f"grad_output names {list(seeds.given)}, but the outputs are {list(run.outputs)}")
        raise Unsupported("no output depends on a tensor that requires a gradient")
    reference = Reference(
        partial(subject.call, formula or subject.fn),
        subject.tensors,
        seeds.drawn,
        independent=formula is not None,
        derivative=derivative,
        record=partial(record, eager, run),
        device=subject.device,
    )
    try:
        return judge(run, reference, _experiments(subject, real, eager, run))
    except Unsupported as error:
        raise Unsupported(f"{error}{'' if formula else '; pass a plain-torch formula as reference='}") from error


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
            verdict = _verdict(subject, _Seeds(grad_output), reference, derivative)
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
