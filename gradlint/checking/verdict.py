"""Makes a Call of the user's own function and one set of inputs, and judges it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradlint.call import variations
from gradlint.call.binding import BoundFunction
from gradlint.call.call import Call, Run
from gradlint.call.isolation import unaudited
from gradlint.call.precision import Precision
from gradlint.call.replay import Named, graph_nodes, named_tensors
from gradlint.call.tensors import device_of, drawn_grad_output
from gradlint.call.writes import same_values
from gradlint.device.generators import generators_preserved
from gradlint.errors import InputError, Unsupported, first_line
from gradlint.oracle.closed.judge import is_repeated, judge_closed
from gradlint.oracle.judge import Verdict, judge, verdict_on_repeats
from gradlint.oracle.kinks import is_at_kink
from gradlint.oracle.overwrites import bad_writes
from gradlint.oracle.precision import likely_format
from gradlint.oracle.reference.runs import reference_for
from gradlint.oracle.tracing import Trace, trace
from gradlint.report.wording import listed
from gradlint.results import FINDINGS, STATUSES, Cause
from gradlint.torch_private import leaf_of

_AT_A_KINK = "the reference has a kink at these inputs, so the gradients were held against the function's own forward"


class GradOutputs:
    """The grad_output of each output: the user's, or else drawn once."""

    def __init__(self, given: Any) -> None:
        self.is_single = isinstance(given, Tensor)
        self.given = None if given is None else named_tensors(given)
        self._chosen: Named = {}

    def __call__(self, name: str, output: Tensor) -> Tensor | None:
        if name not in self._chosen and output.requires_grad:
            found = self.drawn(name, output) if self.given is None else self._pick(self.given, name, output)
            if found is not None:
                self._chosen[name] = found
        return self._chosen.get(name)

    def drawn(self, name: str, output: Tensor) -> Tensor | None:
        return drawn_grad_output(name, output)

    @property
    def names(self) -> frozenset[str]:
        """The outputs that have had a grad_output so far."""
        return frozenset(self._chosen)

    def require_names_among(self, outputs: Named) -> None:
        if not self.is_single and (unknown := (self.given or {}).keys() - outputs.keys()):
            raise InputError(f"grad_output names {sorted(unknown)}, but the outputs are {list(outputs)}")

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


def judged(call: Call, repeats: int = 1) -> Verdict:
    """Runs the call and judges it. An exception from the real run reaches the user as it is."""
    # The trace comes first, because only it keeps a kernel that overruns its own results from corrupting the heap.
    traced = trace(replace(call, guards_allocations=True))
    if traced.run and traced.run.overruns:
        return Verdict("skip").after_writes(traced.run.overruns)
    first, traced = traced.run, replace(traced, run=None)
    call = replace(call, is_closed=bool(traced.closed), watches_writes=not traced.communicates)
    runs = [call.run() for _ in range(repeats)]
    observed = runs[0]
    if isinstance(call.grad_output, GradOutputs):
        call.grad_output.require_names_among(observed.outputs)
    if not any(tensor.numel() for tensor in observed.gradients.values()):
        raise Unsupported("every tensor that requires a gradient is empty")
    if not observed.grad_outputs:
        raise Unsupported("no output depends on a tensor that requires a gradient")
    if first and _is_like(first, observed):
        first = None
    verdict = verdict_on_repeats(runs, lambda run: _with_writes(call, run, traced))
    if first and verdict.status == "pass" and not _is_steady_in_eager(call, first):
        # A fault of the first call alone is common: an autotuner's trials add to a buffer, or a cache is cold.
        with suppress(Unsupported):
            if (earlier := _by_best_route(call, first, traced)).status == "fail":
                return replace(earlier, cause=Cause.VARIES_BETWEEN_RUNS)
    if name := likely_format(call, verdict, traced.casts):
        advice = f'if it works in {name} by design, pass precision="{name}"'
        return replace(verdict, message=f"{verdict.message}; {advice}")
    return verdict


def _is_like(first: Run, second: Run) -> bool:
    def agree(ours: Named, theirs: Named) -> bool:
        differing = {name: t for name, t in ours.items() if name not in theirs or not same_values(t, theirs[name])}
        is_finite = all(tensor.isfinite().all() for tensor in differing.values())
        return is_finite and is_repeated(differing, theirs)

    return agree(first.outputs, second.outputs) and agree(first.gradients, second.gradients)


def _is_steady_in_eager(call: Call, first: Run) -> bool:
    """Returns whether the traced run differs from the real one only because a trace does not compile."""
    eager = variations.eager(call) or call
    return all(_is_like(first, eager.run()) for _ in range(2))


def _with_writes(call: Call, observed: Run, traced: Trace) -> Verdict:
    """`judge` takes account of bad writes. This does so where the call was judged another way, or not at all."""
    try:
        verdict = _by_best_route(call, observed, traced)
    except Unsupported as error:
        if not (observed.overwrites or observed.overruns):
            raise
        verdict = Verdict("skip", message=str(error))
    if verdict.route not in (None, "own forward"):
        return verdict
    return verdict.after_writes(bad_writes(call, observed, is_wrong=verdict.status == "fail"))


def _by_best_route(call: Call, observed: Run, traced: Trace) -> Verdict:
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
    if call.formula and is_at_kink(verdict, reference):
        # Either side of a kink is sound, whichever the formula takes. Differences of the call's own forward know that.
        verdict = _by_best_route(replace(call, formula=None), observed, traced).noting(_AT_A_KINK)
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


def _with_other_values(verdict: Verdict, call: Call, names: list[str]) -> Verdict:
    """Judges the call again on other values, since a factor of 1 or 0 can hide a wrong backward."""
    named = listed(names, 3)
    try:
        other = judged(variations.with_other_values(call, names))
    except Exception as error:
        other = Verdict("skip", message=first_line(error))
    if other.status == "skip":
        return verdict.noting(f"{named} held a constant, which can hide a fault, and other values were not judged")
    if other.status in FINDINGS and STATUSES.index(other.status) < STATUSES.index(verdict.status):
        return replace(other, message=f"with other values in {named}, which held a constant, {other.message}")
    return verdict


def _verdict(bound: BoundFunction, call: Call) -> Verdict:
    if bound.trains_sparse:
        raise Unsupported("a sparse or nested input requires a gradient; pass a dense one, and convert it in fn")
    if not any(tensor.requires_grad for tensor in call.inputs.values()):
        raise Unsupported("no input or parameter requires a gradient")
    verdict = judged(call)
    if verdict.status != "fail" and (names := _constant_weights(bound)):
        verdict = _with_other_values(verdict, call, names)
    if isinstance(call.fn, _GraphReader) and (captured := (call.fn.reached or []).count(None)):
        note = f"fn captures {captured} more trainable tensors, which were not judged; pass them, or their module"
        return verdict.noting(note)
    return verdict


@dataclass(frozen=True)
class Subject:
    """What `check` was given, apart from the inputs."""

    fn: Callable[..., Any]
    reference: Callable[..., Any] | None = None
    derivative: bool = True
    precision: Precision | None = None


@contextmanager
def call_on(subject: Subject, bound: BoundFunction, tensors: Named, grad_outputs: GradOutputs) -> Iterator[Call]:
    """Gives the subject's Call on `tensors`, which are the inputs of `bound` or stand in for them."""
    device = device_of(tensors.values())
    real = _GraphReader(partial(bound.call, subject.fn))
    formula = None if subject.reference is None else _GraphReader(partial(bound.call, subject.reference))
    with unaudited(), generators_preserved(device) as generators:
        call = Call(real, tensors, grad_outputs, device, may_be_compiled=True, generators=generators)
        call = replace(call, formula=formula, derivative=subject.derivative, reference_on_device=True)
        yield replace(call, watches_writes=True, buffers=bound.buffers, precision=subject.precision)


def verdict_on(subject: Subject, bound: BoundFunction, grad_outputs: GradOutputs) -> Verdict:
    """Judges the subject on the inputs that it was given."""
    with call_on(subject, bound, bound.inputs, grad_outputs) as call:
        try:
            return _verdict(bound, call)
        except Unsupported as error:
            return Verdict("skip", message=str(error))
