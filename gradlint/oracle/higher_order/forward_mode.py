"""Judges the tangents that forward mode gives.

The tangents are the outputs of a derived call, so their precision is judged like any other result. A wrong formula is
wrong in float64 too, so the float64 tangents are also held against differences of the float64 forward. A closed call
with no formula has only the differences of its own forward.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from gradlint.call.call import Call, Run
from gradlint.call.replay import Named
from gradlint.call.tensors import strided_copy, wide_copies
from gradlint.errors import Unsupported
from gradlint.op_rules.conventions import CONVENTIONS
from gradlint.oracle import constants, sentences
from gradlint.oracle.closed.judge import OWN_FORWARD, is_repeated
from gradlint.oracle.higher_order.calls import (
    FormulaLacksMode,
    by_best_reference,
    drawn_directions,
    outputs_run,
    prepared,
    trained,
    with_tangents,
)
from gradlint.oracle.higher_order.differences import Agreement, Differences, Forward, agreement
from gradlint.oracle.judge import Verdict, judge
from gradlint.oracle.reference.conventions import BaseRun, WithConventions
from gradlint.oracle.reference.runs import Reference, reference_for
from gradlint.results import FINDINGS, STATUSES, Cause, Comparison

_JITTER, _OTHER_DIRECTIONS = 1e-3, 10
# Differences vouch for a tangent if they examined this share of its elements, and resolve this relative error.
_LEAST_EXAMINED, _COARSEST = 0.5, 0.5
_PREFIX = "tangent of "


@dataclass(frozen=True)
class _Subject:
    """A call, the directions in which its inputs move, and others that show whether its slopes add up."""

    call: Call
    directions: Named
    other: Callable[[int], Named]

    def agreements(
        self, forwards: list[Forward], point: Named, tangents: Named, unit: float, nan_counts: bool
    ) -> dict[str, Agreement]:
        """Holds the tangents at `point` against the first of `forwards`, and against the others if need be."""

        def placed(directions: Named) -> Named:
            return {name: along.to(point[name]) for name, along in directions.items()}

        def compared() -> dict[str, Agreement]:
            slopes = {name: [each.slopes[name.removeprefix(_PREFIX)] for each in taken] for name in tangents}
            return {name: agreement(tangents[name], slopes[name], nan_counts=nan_counts) for name in tangents}

        taken = [Differences(forwards[0], point, placed(self.directions), unit)]
        found = compared()
        if any(each.convicts for each in found.values()):
            taken += [Differences(forward, point, placed(self.directions), unit) for forward in forwards[1:]]
            for each in taken:
                each.add_nonlinearity(placed(self.other(index)) for index in range(_OTHER_DIRECTIONS))
            found = compared()
        return found


def _forwards(reference: Reference, point: Named, base: BaseRun) -> list[Forward]:
    """Returns the plain float64 forward, and the one with torch's conventions. A tangent may be the slope of either."""

    def plain(moved: Named) -> Named:
        return reference.forward(reference.mode(), wide_copies(reference.inputs | moved))

    def conventional(moved: Named) -> Named:
        inputs = wide_copies(reference.inputs | moved)
        # Differences call it at the point itself first, which fills in the base run.
        is_base = all(moved[name] is tensor for name, tensor in point.items())
        frozen = list(base.cuts) if reference.call.allows_cuts else []
        return reference.forward(reference.mode(WithConventions, base=base, is_base=is_base, frozen=frozen), inputs)

    return [plain, conventional]


def _in_float64(subject: _Subject, forward: Reference, tangent: Reference) -> dict[str, Agreement]:
    """Holds the float64 tangents against differences: at the point given, and nearby if it lies on a kink."""
    unit, point = constants.roundoff(torch.float64), wide_copies({n: forward.inputs[n] for n in subject.directions})
    # Where reverse mode gives NaN too, that comes from the maths.
    nan_counts = bool(forward.grad_outputs) and all(g.isfinite().all() for g in forward.exact.gradients.values())
    base = BaseRun()
    found = subject.agreements(_forwards(forward, point, base), point, tangent.exact.outputs, unit, nan_counts)
    if base.absorbs_row and any(each.convicts for each in found.values()):
        raise Unsupported("a finite mask hides a whole row of scores, where differences see no slope")
    if any(each.convicts for each in found.values()) or all(each.examined > 0.99 for each in found.values()):
        return found
    point = {name: point[name] + _JITTER * along.to(point[name]) for name, along in subject.other(0).items()}
    try:
        tangents = tangent.forward(tangent.mode(), wide_copies(tangent.inputs | point))
        nearby = subject.agreements(_forwards(forward, point, BaseRun()), point, tangents, unit, nan_counts=False)
    except Exception:  # the point nearby is outside the function's domain
        return found
    return {name: max(found[name], nearby[name], key=lambda each: (each.convicts, each.examined)) for name in found}


def _comparison(name: str, found: Agreement) -> Comparison:
    if found.nan or found.inf:
        return Comparison(name=name, status="fail", ratio=None, error=None, excess=None, nan=found.nan, inf=found.inf)
    ratio, error = (None, None) if found.is_zero else (found.claimed / found.size, found.gap / found.size)
    excess = constants.PASS * found.gap / found.allowed if found.allowed else None
    comparison = Comparison(name=name, ratio=ratio, error=error, excess=excess)
    if found.convicts:
        return comparison.model_copy(update={"status": "warn" if error and error < constants.FAIL_ERROR else "fail"})
    resolution = None if found.is_zero else found.allowed / found.size
    if found.gap > found.allowed or found.examined < _LEAST_EXAMINED or (resolution or 0.0) > _COARSEST:
        return Comparison(name=name, status="skip", ratio=None, error=None, excess=None)
    return comparison.model_copy(update={"resolution": resolution, "examined": found.examined})


def _sentence(found: Comparison) -> str:
    if found.nan or found.inf:
        return f"the {found.name} has {sentences.non_finite_counts(found)} where the forward is smooth"
    if found.status == "skip":
        return f"the {found.name} could not be judged: its forward is too rough for differences to confirm it"
    if found.ratio == 0:
        return f"the {found.name} is zero where the forward has a slope"
    return f"the {found.name} {sentences.how_wrong(found.ratio, found.error, 'what differences of the forward give')}"


def _cause(found: Agreement) -> Cause:
    if found.nan or found.inf:
        return Cause.NAN_FROM_FINITE_VALUES if found.nan else Cause.OVERFLOW
    if found.zeroed > 0.7 * found.gap:
        return Cause.ZEROED_OR_DROPPED
    is_scaled = not found.is_zero and abs(found.factor - 1) * found.size > 0.999 * found.gap
    return Cause.SCALED if is_scaled else Cause.DISAGREES_WITH_ITS_FORWARD


def _by_differences(agreements: dict[str, Agreement]) -> Verdict:
    comparisons = tuple(_comparison(name, found) for name, found in agreements.items())
    worst = min(comparisons, key=lambda each: each.severity)
    verdict = Verdict(worst.status, route="differences", gradients=comparisons)
    if worst.status == "pass":
        return verdict
    cause = _cause(agreements[worst.name]) if worst.status in FINDINGS else None
    return replace(verdict, message=_sentence(worst), cause=cause)


def _against_own_forward(subject: _Subject, observed: Run) -> Verdict:
    call = subject.call
    if not call.derivative:
        raise Unsupported("its gradient is not the derivative, so only a reference can judge its tangent")

    def forward(moved: Named) -> Named:
        inputs = call.inputs
        placed = {name: (values.to(inputs[name].dtype), call.placement.get(name)) for name, values in moved.items()}
        return call.forward({name: strided_copy(values, inputs[name], at) for name, (values, at) in placed.items()})

    def on_host(tensors: Named) -> Named:
        return {name: tensor.detach().cpu() for name, tensor in tensors.items()}

    outputs = call.forward({})
    if not is_repeated(outputs, call.forward({})):
        raise Unsupported("it gives other outputs on a second run, so it cannot be held against its own forward")
    dtypes = [tensor.dtype for tensor in (*outputs.values(), *subject.directions.values())]
    unit = constants.roundoff(constants.coarsest([*dtypes, call.autocast] if call.autocast else dtypes))
    point = wide_copies(on_host({name: call.inputs[name] for name in subject.directions}))
    found = subject.agreements([lambda moved: on_host(forward(moved))], point, observed.outputs, unit, nan_counts=True)
    verdict = replace(_by_differences(found), route="own forward")
    # A slope that is lost in the roundoff of a narrow dtype only looks like zero.
    if verdict.status == "pass" and any(each.is_zero and each.claimed for each in found.values()):
        return Verdict("skip", message="its forward is too coarse for differences to confirm its tangent")
    return verdict.noting(OWN_FORWARD).after_fallback(observed.fell_back) if verdict.status == "pass" else verdict


def judge_tangents(
    call: Call,
    observed: Run,
    names: list[str],
    mode: str,
    derive: Callable[[Call, Named], Call] = with_tangents,
) -> Verdict:
    """Judges the tangents of a call's outputs when the inputs in `names` move. `derive` makes the call with them."""
    forward: Reference | None = None
    if call.formula or not call.is_closed:
        try:
            forward = reference_for(call, observed)
        except Unsupported as error:
            if call.formula:
                raise FormulaLacksMode from error
    ops = forward.ops if forward else CONVENTIONS.keys()
    directions = drawn_directions(call, names, mode, ops)
    if not directions:
        raise Unsupported("every tensor that requires a gradient is empty")
    subject = _Subject(call, directions, lambda index: drawn_directions(call, names, f"{mode} {index}", ops))
    derived = derive(call, directions)
    run = outputs_run(derived, mode)
    if forward is None:
        return _against_own_forward(subject, run)
    try:
        reference = reference_for(derived, run)
    except Unsupported as error:
        if call.formula:
            raise FormulaLacksMode from error
        return _against_own_forward(subject, run)

    # A formula is there to say what the gradient is, where that is not the derivative.
    if not call.derivative:
        return judge(derived, run, reference)
    confirmed = _by_differences(_in_float64(subject, forward, reference))
    if confirmed.status in FINDINGS:
        if call.formula:
            raise FormulaLacksMode
        return replace(confirmed, reference_device=str(reference.device))
    verdict = judge(derived, run, reference)
    return confirmed if STATUSES.index(confirmed.status) < STATUSES.index(verdict.status) else verdict


def judge_forward_mode(call: Call, observed: Run) -> Verdict:
    """Judges the tangents of the outputs, as every input that requires a gradient moves.

    `observed` is the call's first-order run. Raises Unsupported, with the reason, if the function has no forward mode.
    """
    call, observed = prepared(call, observed)
    return by_best_reference(call, observed, lambda best, run: judge_tangents(best, run, trained(best), "forward mode"))
