"""From a function of the user's own, and one set of inputs, to a Call and the verdict on it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradlint.call import variations
from gradlint.call.binding import BoundFunction
from gradlint.call.call import Call, Run
from gradlint.call.isolation import unaudited
from gradlint.call.replay import Named, graph_nodes, named_tensors
from gradlint.call.tensors import device_of, drawn_grad_output
from gradlint.device.generators import generators_preserved
from gradlint.errors import InputError, Unsupported, first_line
from gradlint.oracle.closed.judge import judge_closed
from gradlint.oracle.judge import Verdict, judge
from gradlint.oracle.reference.runs import reference_for
from gradlint.oracle.tracing import Trace, trace
from gradlint.results import FINDINGS, STATUSES, Cause
from gradlint.torch_private import leaf_of


class GradOutputs:
    """The grad_output of each output: the user's, or else drawn once."""

    def __init__(self, given: Any) -> None:
        self.is_single = isinstance(given, Tensor)
        self.given = None if given is None else named_tensors(given)
        self._chosen: Named = {}

    def __call__(self, name: str, output: Tensor) -> Tensor | None:
        if name not in self._chosen and output.requires_grad:
            found = drawn_grad_output(name, output) if self.given is None else self._pick(self.given, name, output)
            if found is not None:
                self._chosen[name] = found
        return self._chosen.get(name)

    def _pick(self, given: Named, name: str, output: Tensor) -> Tensor | None:
        # A single tensor is for the first output, whatever its name.
        found = given.get("output") if self.is_single and not self._chosen else given.get(name)
        if found is not None and found.shape != output.shape:
            raise InputError(f"grad_output has shape {tuple(found.shape)}, but {name} has {tuple(output.shape)}")
        return None if found is None else found.detach().to(output.device, output.dtype)


class _GraphReader:
    """Wraps a function, and notes on its first call which trainable tensors its outputs depend on."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        # The name of each, or None for one that the function captured.
        self.reached: list[str | None] | None = None

    def __call__(self, /, **leaves: Tensor) -> Any:
        result = self.fn(**leaves)
        if self.reached is None:
            names = {id(leaf): name for name, leaf in leaves.items()}
            nodes = graph_nodes(list(named_tensors(result).values()))
            self.reached = [names.get(id(leaf)) for leaf in map(leaf_of, nodes) if leaf is not None]
        return result


def _against_own_forward(call: Call, observed: Run, why: str, traced: Trace) -> Verdict:
    """Judges a call that has no float64 run, for the reason `why`."""
    try:
        verdict = judge_closed(call, observed, cut=traced.conventional)
    except Unsupported as error:
        verdict = Verdict("skip", message=str(error))
    if verdict.status == "skip":
        return replace(verdict, message=f"{why}, and {verdict.message}; pass a plain-torch formula as reference=")
    return verdict


def _judged(call: Call, grad_outputs: GradOutputs) -> Verdict:
    """Runs the call and judges it. An exception from the real run reaches the user as it is."""
    observed = call.run()
    if not any(tensor.numel() for tensor in observed.gradients.values()):
        raise Unsupported("every tensor that requires a gradient is empty")
    if not grad_outputs.is_single and (unknown := (grad_outputs.given or {}).keys() - observed.outputs.keys()):
        raise InputError(f"grad_output names {sorted(unknown)}, but the outputs are {list(observed.outputs)}")
    if not observed.grad_outputs:
        raise Unsupported("no output depends on a tensor that requires a gradient")
    traced = replace(trace(call), run=None)
    call = replace(call, is_closed=bool(traced.closed))
    if call.is_closed and not call.formula:
        return _against_own_forward(call, observed, traced.closed, traced)
    try:
        reference = reference_for(call, observed)
    except Unsupported as error:
        if call.formula:
            raise
        return _against_own_forward(call, observed, str(error), traced)
    if isinstance(call.formula, _GraphReader) and not reference.keeps_strides:
        missing = [name for name in observed.gradients if name not in (call.formula.reached or ())]
        if unused := [n for n in missing if observed.gradients[n].any() and not reference.exact.gradients[n].any()]:
            raise Unsupported(f"the reference's result does not depend on {', '.join(unused)} through torch ops")
    verdict = judge(call, observed, reference)
    if verdict.cause in (Cause.CUT_GRAPH, Cause.STRAIGHT_THROUGH):
        return replace(verdict, message=f"{verdict.message}; if that is meant, pass derivative=False")
    return verdict


def _constant_weights(bound: BoundFunction) -> list[str]:
    """Names the weights that hold one value, as a new module's do. A single number counts if it is 0 or 1."""
    names = []
    for name, tensor in bound.originals.items():
        is_weight = tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)
        if is_weight and tensor.is_floating_point() and tensor.numel():
            low, high = torch.stack(torch.aminmax(tensor.detach())).tolist()
            if low == high and (tensor.numel() > 1 or low in (0, 1)):
                names.append(name)
    return names


def _with_other_values(verdict: Verdict, call: Call, grad_outputs: GradOutputs, names: list[str]) -> Verdict:
    """Judges the call again on other values, since a factor of 1 or 0 can hide a wrong backward."""
    listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    try:
        other = _judged(variations.with_other_values(call, names), grad_outputs)
    except Exception as error:
        other = Verdict("skip", message=first_line(error))
    if other.status == "skip":
        return verdict.noting(f"{listed} held a constant, which can hide a fault, and other values were not judged")
    if other.status in FINDINGS and STATUSES.index(other.status) < STATUSES.index(verdict.status):
        return replace(other, message=f"with other values in {listed}, which held a constant, {other.message}")
    return verdict


def _verdict(bound: BoundFunction, call: Call, grad_outputs: GradOutputs, real: _GraphReader) -> Verdict:
    if bound.trains_sparse:
        raise Unsupported("a sparse or nested input requires a gradient; pass a dense one, and convert it in fn")
    if not any(tensor.requires_grad for tensor in call.inputs.values()):
        raise Unsupported("no input or parameter requires a gradient")
    verdict = _judged(call, grad_outputs)
    if verdict.status != "fail" and (names := _constant_weights(bound)):
        verdict = _with_other_values(verdict, call, grad_outputs, names)
    if captured := (real.reached or []).count(None):
        note = f"fn captures {captured} more trainable tensors, which were not judged; pass them, or their module"
        return verdict.noting(note)
    return verdict


@dataclass(frozen=True)
class Subject:
    """What `check` was given, apart from the inputs."""

    fn: Callable[..., Any]
    reference: Callable[..., Any] | None = None
    derivative: bool = True


@unaudited()
def verdict_on(subject: Subject, bound: BoundFunction, tensors: Named, grad_outputs: GradOutputs) -> Verdict:
    """Judges the subject on `tensors`, which are the inputs of `bound` or stand in for them."""
    device = device_of(tensors.values())
    real = _GraphReader(partial(bound.call, subject.fn))
    formula = None if subject.reference is None else _GraphReader(partial(bound.call, subject.reference))
    with generators_preserved(device) as generators:
        call = Call(real, tensors, grad_outputs, device, may_be_compiled=True, generators=generators)
        call = replace(call, formula=formula, derivative=subject.derivative, reference_on_device=True)
        try:
            return _verdict(bound, call, grad_outputs, real)
        except Unsupported as error:
            return Verdict("skip", message=str(error))
