"""From a call and what was observed of it to a status, a cause and one sentence."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch

from gradlint.call.call import Call, Run
from gradlint.errors import Unsupported
from gradlint.oracle import constants, sentences
from gradlint.oracle.causes import cause_of
from gradlint.oracle.chunks import joint_norm
from gradlint.oracle.compare.budget import Budget
from gradlint.oracle.compare.grading import Grade, grade, status_of, worst_test
from gradlint.oracle.compare.measure import Measure, Part
from gradlint.oracle.derivative import Cleared, Disagreement, Outcome, Unsure, against_differences
from gradlint.oracle.overwrites import bad_writes
from gradlint.oracle.reference.runs import Reference, element_count, following_real_run, reference_for
from gradlint.results import FINDINGS, STATUSES, Cause, Comparison, Route, Status

OUT_OF_RANGE = "the squares of its inputs are past the range of float32, in which kernels work"
# The host confirms a finding on up to this many elements, where it has this much memory for each.
_MOST_CONFIRMED, _BYTES_PER_ELEMENT = 1 << 25, 96


@dataclass(frozen=True)
class Verdict:
    """The fields of a Result that the oracle decides."""

    status: Status
    cause: Cause | None = None
    message: str = ""
    note: str = ""
    route: Route | None = None
    reference_device: str | None = None
    gradients: tuple[Comparison, ...] = ()
    outputs: tuple[Comparison, ...] = ()

    def fields(self) -> dict[str, Any]:
        return dict(vars(self))

    def noting(self, note: str | None) -> Verdict:
        return replace(self, note="; ".join(filter(None, (self.note, note))))

    def after_fallback(self, ops: Sequence[str]) -> Verdict:
        """Takes account of ops that ran on the CPU in place of the device. They cannot pass for the device."""
        if not ops:
            return self
        reason = f"{', '.join(ops)} fell back to the CPU"
        if self.status == "pass":
            return Verdict("skip", message=f"{reason}, so its right result says nothing of the device")
        return self.noting(reason)

    def at_precision(self, call: Call) -> Verdict:
        """Says how coarse the verdict is, if the user declared a precision."""
        if call.precision is None:
            return self
        note = f"it was held to its declared precision, {call.precision}"
        tensors = self.gradients + self.outputs
        resolution = max((tensor.resolution or 0.0 for tensor in tensors), default=0.0)
        if resolution and all(tensor.status == "pass" for tensor in tensors):
            note += f", at which an error under {100 * resolution:.2g}% may not show"
        return self.noting(note)

    def after_writes(self, writes: Sequence[str]) -> Verdict:
        """Takes account of writes that the call should not have made. They are to blame for whatever else is wrong."""
        if not writes:
            return self
        message = writes[0] + (f" (and {len(writes) - 1} more such)" if len(writes) > 1 else "")
        if self.status in FINDINGS:
            message += f", and {self.message}"
        elif self.status == "pass":
            message += "; the results of this one call are right"
        return replace(self, status="fail", cause=Cause.OVERWRITE, message=message)


@dataclass(frozen=True)
class _Graded:
    budget: Budget
    grade: Grade
    is_forward: bool
    disagreement: Disagreement | None = None
    reads_unwritten: bool = False
    # The relative error down to which differences cleared the float64 gradient, where that is coarser than usual.
    confirmed_to: float = 0.0

    @property
    def rank(self) -> tuple[int, bool, bool, float]:
        """Sorts the worst first. A surrogate gradient may be meant, so any other fault comes before it."""
        is_surrogate = self.disagreement is not None and self.disagreement.cause == Cause.STRAIGHT_THROUGH
        return STATUSES.index(self.grade.status), is_surrogate, self.is_forward, -(self.grade.excess or math.inf)

    def comparison(self) -> Comparison:
        budget, measure, found = self.budget, self.budget.measure, self.disagreement
        is_zero = budget.is_zero or self.grade.is_zero
        ratio, error = (found.ratio, found.error) if found else (measure.ratio, measure.relative_error)
        if measure.nan or measure.inf or measure.undefined or (is_zero and measure.error.norm and not found):
            ratio = error = None
        ratio, error, excess = (x if x is None or math.isfinite(x) else None for x in (ratio, error, self.grade.excess))
        resolution, passed = None, self.grade.status == "pass"
        if passed and not is_zero:
            held_to = constants.PASS * budget.allowed.norm / measure.size.norm
            resolution = max(min(held_to, constants.largest_passing_error(budget.unit)), self.confirmed_to)
        return Comparison(
            name=measure.name,
            status=self.grade.status,
            ratio=ratio,
            error=error,
            excess=excess,
            nan=measure.nan,
            inf=measure.inf,
            test=self.grade.test,
            limit=self.grade.limit,
            resolution=resolution,
            examined=measure.examined if passed else None,
        )

    def name(self, call: Call) -> str:
        name = self.budget.measure.name
        return name if call.is_step or self.is_forward else call.gradient_name.format(name)

    def sentence(self, call: Call) -> str:
        found, what, disagreement = self.comparison(), self.name(call), self.disagreement
        if self.reads_unwritten:
            return f"{what} depends on memory that a custom Function allocates and never writes"
        if found.nan or found.inf:
            return f"{what} has {sentences.non_finite_counts(found)} where the exact result is finite"
        if disagreement and disagreement.cause == Cause.STRAIGHT_THROUGH:
            return f"{what} is a surrogate for that of a step function at {disagreement.source}"
        truth = "the derivative of the forward" if disagreement else "the exact result"
        text = f"{what} {sentences.how_wrong(found.ratio, found.error, truth)}"
        if found.error is not None and found.error < constants.FAIL_ERROR and found.test in ("peak", "row", "zero"):
            places = "has zeros that it should not" if found.test == "zero" else "further off in places"
            text = f"{what} is {100 * found.error:.2g}% off {truth} overall, and {places}"
        if disagreement and disagreement.source:
            return f"{text}, because the graph is cut at {disagreement.source}"
        return text


def _require_comparable(observed: Run, exact: Run) -> None:
    if not (observed.outputs or observed.gradients):
        raise Unsupported("it returns no floating-point tensor")
    if observed.outputs and observed.outputs.keys() != exact.outputs.keys():
        raise Unsupported(f"it returns {list(observed.outputs)}, but its reference returns {list(exact.outputs)}")
    for name, output in observed.outputs.items():
        if output.shape != exact.outputs[name].shape:
            shapes = f"{tuple(output.shape)}, and {tuple(exact.outputs[name].shape)}"
            raise Unsupported(f"{name} has shape {shapes} in the reference")


def _floors(observed: Run, reference: Reference) -> list[Budget]:
    parts: tuple[Part, ...] = ("gradients", "outputs")
    tensors = ((name, part, got) for part in parts for name, got in getattr(observed, part).items())
    return [Budget(Measure(name, part, got, reference), reference) for name, part, got in tensors]


def _with_differences(graded: _Graded, outcome: Outcome) -> _Graded:
    """Adds what differences say. A gradient that matches the float64 one is only as right as that one is."""
    measure = graded.budget.measure
    if isinstance(outcome, Cleared):
        return replace(graded, confirmed_to=outcome.resolution)
    if isinstance(outcome, Unsure):
        skipped = Grade("skip", graded.grade.excess, reason=outcome.reason)
        return replace(graded, grade=skipped) if graded.grade.status == "pass" else graded
    if measure.undefined or measure.shared_nan:
        return graded
    if graded.grade.status == "fail":
        ours, theirs = measure.ratio, outcome.ratio
        if ours and theirs and abs(ours * theirs - 1) < abs(theirs - 1) / 4:
            reason = "the float64 reference disagrees with its own forward, by as much as this differs from it"
            return replace(graded, grade=Grade("skip", None, reason=reason))
        return graded
    # Both sides of this comparison are float64, so a wrong formula gets no allowance for the real run's dtype.
    error = math.inf if outcome.error is None else outcome.error
    status = status_of(excess := error / constants.ACCUMULATION, error)
    return graded if status == "pass" else replace(graded, grade=Grade(status, excess), disagreement=outcome)


def _reads_unwritten(measure: Measure, reference: Reference) -> bool:
    poisoned = reference.with_nan_in_unwritten
    return poisoned is not None and bool((measure.in_run(poisoned).isnan() & ~measure.reference.isnan()).any())


def _is_out_of_range(reference: Reference) -> bool:
    """Returns whether a sum of the inputs' squares would overflow in any kernel, as on a step that has diverged."""
    floats = [tensor for tensor in reference.inputs.values() if tensor.is_floating_point() and tensor.numel()]
    # A mask is huge too, but it is one negative value throughout.
    unmasked = (tensor.where(tensor > tensor.min().clamp(max=0), 0.0) for tensor in floats)
    return joint_norm(unmasked) ** 2 > torch.finfo(torch.float32).max / 16


def _graded_tensors(call: Call, observed: Run, reference: Reference) -> list[_Graded]:
    budgets = _floors(observed, reference)
    at_floors = list(map(worst_test, budgets))
    if any(at_floor.status != "pass" for at_floor in at_floors):
        informed = following_real_run(reference, call, observed)
        if informed is not reference:
            budgets = _floors(observed, informed)
            at_floors = list(map(worst_test, budgets))
    found = []
    for budget, at_floor in zip(budgets, at_floors, strict=True):
        measure, forward = budget.measure, call.forward_outputs
        is_forward = measure.part == "outputs" and (
            forward is None or bool(observed.gradients) or measure.name in forward
        )
        if _reads_unwritten(measure, reference):
            found.append(_Graded(budget, Grade("fail", None), is_forward, reads_unwritten=True))
        elif measure.part == "gradients":
            outcome = against_differences(reference).get(measure.name, Cleared())
            found.append(_with_differences(_Graded(budget, grade(budget, at_floor), is_forward), outcome))
        else:
            found.append(_Graded(budget, grade(budget, at_floor), is_forward))
    return found


def _verdict(call: Call, observed: Run, reference: Reference, explain: bool) -> Verdict:
    is_explained = bool(observed.overwrites or observed.overruns)
    verdict = _graded_verdict(call, observed, reference, explain and not is_explained)
    writes = bad_writes(call, observed, is_wrong=explain and verdict.status == "fail")
    return verdict.after_writes(writes).after_fallback(observed.fell_back)


def _graded_verdict(call: Call, observed: Run, reference: Reference, explain: bool) -> Verdict:
    _require_comparable(observed, reference.exact)
    everything = _graded_tensors(call, observed, reference)
    gradients = [graded for graded in everything if not graded.is_forward]
    verdict = Verdict(
        "pass",
        route="reference" if call.formula else "float64",
        reference_device=str(reference.device),
        gradients=tuple(graded.comparison() for graded in gradients),
        outputs=tuple(graded.comparison() for graded in everything if graded.is_forward),
    ).at_precision(call)

    if findings := [graded for graded in everything if graded.grade.status in FINDINGS]:
        worst = min(findings, key=lambda graded: graded.rank)
        if reference.dtype != torch.float64 and not worst.disagreement and _is_out_of_range(reference):
            raise Unsupported(OUT_OF_RANGE)
        verdict = replace(verdict, status=worst.grade.status, message=worst.sentence(call))
        if worst.disagreement:
            return replace(verdict, route="differences", cause=worst.disagreement.cause)
        if worst.reads_unwritten:
            return replace(verdict, cause=Cause.GARBAGE_VALUES)
        cause = cause_of(worst.budget, worst.grade, call, observed, is_forward=worst.is_forward) if explain else None
        return replace(verdict, cause=cause)

    if unjudged := [graded for graded in everything if graded.grade.status == "skip"]:
        others = f" (nor {len(unjudged) - 1} more)" if len(unjudged) > 1 else ""
        reason = f"{unjudged[0].name(call)} could not be judged{others}: {unjudged[0].grade.reason}"
        # A forward result that is swamped, such as a sum that cancels, says nothing against gradients that were judged.
        if gradients and all(graded.is_forward for graded in unjudged):
            return verdict.noting(reason)
        return replace(verdict, status="skip", message=reason)
    return verdict


def verdict_on_repeats(runs: Sequence[Run], judge_run: Callable[[Run], Verdict], is_step: bool = False) -> Verdict:
    """Returns the worst verdict on several runs of one call. Runs that equal the first are not judged again."""
    verdicts = [judge_run(run) for run in runs if run is runs[0] or not run.equals(runs[0])]
    verdict = min(verdicts, key=lambda each: STATUSES.index(each.status))
    # Half-precision atomics vary too, but their fault is the precision.
    is_explained = is_step or verdict.cause in (Cause.LOW_PRECISION_SUM, Cause.OVERWRITE)
    if verdict.status in FINDINGS and not is_explained and any(each.status == "pass" for each in verdicts):
        return replace(verdict, cause=Cause.VARIES_BETWEEN_RUNS)
    return verdict


def _fits_host(call: Call, observed: Run) -> bool:
    return element_count(call, observed) <= min(
        _MOST_CONFIRMED, psutil.virtual_memory().available // _BYTES_PER_ELEMENT
    )


def judge(call: Call, observed: Run, reference: Reference | None = None, *, explain: bool = True) -> Verdict:
    """Judges one run of a call. Raises Unsupported, with the reason, if there is no reference to hold it against.

    Calls with the same values may share a `reference`. Without `explain`, no experiment is run to find a cause.
    """
    reference = reference or reference_for(call, observed)
    if reference.call.reference_on_device:
        # A finding or a skip may be the fault of the device's float64, so the host has the last word where it can.
        is_last = not _fits_host(call, observed)
        with suppress(torch.cuda.OutOfMemoryError):
            verdict = _verdict(call, observed, reference, explain and is_last)
            if verdict.status == "pass":
                return verdict
            if is_last:
                return verdict.noting("it is too large to confirm with a reference on the host")
        reference = reference_for(replace(call, reference_on_device=False), observed)
    return _verdict(call, observed, reference, explain)
