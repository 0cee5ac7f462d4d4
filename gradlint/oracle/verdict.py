"""From a real run and its reference to a status, a cause and one sentence."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from gradlint.errors import Unsupported
from gradlint.oracle import limits
from gradlint.oracle.budget import Budget
from gradlint.oracle.causes import Experiments, cause_of
from gradlint.oracle.differences import Disagreement, differences
from gradlint.oracle.grading import Grade, grade, passes_unrounded, status_of
from gradlint.oracle.measure import Measure, Part
from gradlint.oracle.reference import Reference
from gradlint.oracle.run import Run
from gradlint.results import FINDINGS, STATUSES, Comparison, Route, Status


@dataclass(frozen=True)
class Verdict:
    """The fields of a Result that the oracle decides."""

    status: Status
    cause: str | None = None
    message: str = ""
    note: str = ""
    route: Route | None = None
    gradients: tuple[Comparison, ...] = ()
    outputs: tuple[Comparison, ...] = ()

    def fields(self) -> dict[str, Any]:
        return dict(vars(self))


@dataclass
class _Graded:
    budget: Budget
    grade: Grade
    disagreement: Disagreement | None = None

    @property
    def rank(self) -> tuple[int, bool, float]:
        """Worst first. A NaN has no excess, and comes before any figure."""
        return STATUSES.index(self.grade.status), self.grade.ill_conditioned, -(self.grade.excess or math.inf)

    def comparison(self) -> Comparison:
        measure, found = self.budget.measure, self.disagreement
        ratio, error = (found.ratio, found.error) if found else (measure.ratio, measure.relative_error)
        if (
            measure.nan
            or measure.inf
            or measure.undefined
            or (self.budget.is_zero and measure.error.norm and not found)
        ):
            ratio = error = None
        ratio, error, excess = (x if x is None or math.isfinite(x) else None for x in (ratio, error, self.grade.excess))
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
        )


def _grade(name: str, part: Part, run: Run, reference: Reference) -> _Graded:
    got = getattr(run, part)[name]
    budget = Budget(Measure(name, part, got, reference.exact), reference)
    if part == "gradients" and reference.may_steer and not passes_unrounded(budget):
        budget = Budget(Measure(name, part, got, reference.steered.exact), reference.steered)
    return _Graded(budget, grade(budget))


def _with_differences(graded: _Graded, reference: Reference) -> _Graded:
    """A gradient that matches the float64 one is only as right as that is."""
    found, name = differences(reference), graded.budget.measure.name
    if graded.budget.measure.part != "gradients":
        return graded
    if graded.grade.status == "fail":
        ours, theirs = graded.budget.measure.ratio, found.wrong[name].ratio if name in found.wrong else None
        if ours and theirs and abs(ours * theirs - 1) < abs(theirs - 1) / 4:
            reason = "the float64 reference disagrees with its own forward, by as much as this differs from it"
            return _Graded(graded.budget, Grade("skip", None, reason=reason))
        return graded
    if name in found.wrong:
        error = found.wrong[name].error
        # Both sides of this comparison are float64, so a wrong formula gets no allowance for the real run's dtype.
        excess = math.inf if error is None else error / limits.ACCUMULATION
        status = status_of(excess, math.inf if error is None else error)
        return graded if status == "pass" else _Graded(graded.budget, Grade(status, excess), found.wrong[name])
    if name in found.unsure and graded.grade.status == "pass":
        return _Graded(graded.budget, Grade("skip", graded.grade.excess, reason=found.unsure[name]))
    return graded


def _sentence(graded: _Graded, what: str) -> str:
    found = graded.comparison()
    if found.nan or found.inf:
        counts = " and ".join(f"{count:,} {kind}" for count, kind in ((found.nan, "NaN"), (found.inf, "Inf")) if count)
        return f"{what} has {counts} where the exact result is finite"
    truth = "the derivative of the forward" if graded.disagreement else "the exact result"
    if found.ratio is None or found.error is None:
        return f"{what} should be zero, and is not"
    if not 0.5 < found.ratio < 2:
        return f"{what} is {found.ratio:.3g} times the size of {truth}"
    if found.error < limits.FAIL_ERROR and found.test in ("peak", "row", "zero"):
        places = "has zeros that it should not" if found.test == "zero" else "further off in places"
        return f"{what} is {100 * found.error:.2g}% off {truth} overall, and {places}"
    return f"{what} is {100 * found.error:.3g}% off {truth}"


def _require_comparable(run: Run, exact: Run) -> None:
    if not (run.outputs or run.gradients):
        raise Unsupported("it returns no floating-point tensor")
    if run.outputs.keys() != exact.outputs.keys():
        raise Unsupported(f"it returns {list(run.outputs)}, but its reference returns {list(exact.outputs)}")
    for name, output in run.outputs.items():
        if output.shape != exact.outputs[name].shape:
            shapes = f"{tuple(output.shape)}, and {tuple(exact.outputs[name].shape)}"
            raise Unsupported(f"{name} has shape {shapes} in the reference")


def judge(
    run: Run,
    reference: Reference,
    experiments: Experiments | None = None,
    *,
    step: bool = False,
    forward: Collection[str] | None = None,
) -> Verdict:
    """The verdict on `run`. Raises Unsupported, with the reason, if there is no reference to hold it against.

    A run that has no backward pass is judged by its outputs: those named in `forward` as forward results, and the
    rest as gradients, or with `step` as what an optimizer changed.
    """
    _require_comparable(run, reference.exact)
    parts: tuple[Part, ...] = ("gradients", "outputs")
    everything = [
        _with_differences(_grade(name, part, run, reference), reference)
        for part in parts
        for name in getattr(run, part)
    ]

    def is_forward(graded: _Graded) -> bool:
        measure = graded.budget.measure
        return measure.part == "outputs" and (forward is None or bool(run.gradients) or measure.name in forward)

    def described(graded: _Graded) -> str:
        name = graded.budget.measure.name
        return name if step or is_forward(graded) else f"the gradient of {name}"

    gradients = [graded for graded in everything if not is_forward(graded)]
    compared: dict[str, Any] = {
        "gradients": tuple(graded.comparison() for graded in gradients),
        "outputs": tuple(graded.comparison() for graded in everything if is_forward(graded)),
    }
    route: Route = "reference" if reference.independent else "float64"

    findings = [graded for graded in everything if graded.grade.status in FINDINGS]
    if findings:
        worst = min(findings, key=lambda graded: (graded.rank[:2], is_forward(graded), graded.rank))
        if worst.disagreement:
            route, cause = "differences", "disagrees with its forward"
        else:
            cause = cause_of(worst.budget, worst.grade, experiments or {}, step=step, forward=is_forward(worst))
        return Verdict(worst.grade.status, cause, _sentence(worst, described(worst)), "", route, **compared)

    unjudged = [graded for graded in everything if graded.grade.status == "skip"]
    if not unjudged:
        return Verdict("pass", route=route, **compared)
    others = f" (nor {len(unjudged) - 1} more)" if len(unjudged) > 1 else ""
    reason = f"{described(unjudged[0])} could not be judged{others}: {unjudged[0].grade.reason}"
    # A forward result that is swamped, such as a sum that cancels, says nothing against gradients that were judged.
    if gradients and all(map(is_forward, unjudged)):
        return Verdict("pass", note=reason, route=route, **compared)
    return Verdict("skip", message=reason, route=route, **compared)
