"""From a closed call and what was observed of it to a verdict."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from gradlint.call.call import Call, Run
from gradlint.call.precision import is_8_bit
from gradlint.call.replay import Named
from gradlint.call.tensors import strided_copy
from gradlint.errors import Unsupported, first_line
from gradlint.oracle import constants, sentences
from gradlint.oracle.closed.agreement import norms
from gradlint.oracle.closed.examination import Agrees, Disagrees, Examination, Outcome, first_step
from gradlint.oracle.closed.slopes import Directions, Point
from gradlint.oracle.derivative import Unsure
from gradlint.oracle.judge import Verdict
from gradlint.results import STATUSES, Cause, Comparison

OWN_FORWARD = "it was held against its own forward, which cannot show a wrong forward"


def is_repeated(observed: Named, again: Named) -> bool:
    """Returns whether a second run gave the same outputs, but for the order in which atomics may add."""
    for name, first in observed.items():
        if name not in again or again[name].shape != first.shape:
            return False
        _, size, gap = norms(first, again[name])
        if gap > constants.PASS * constants.floor(constants.roundoff(first.dtype)) * size:
            return False
    return True


def _point(call: Call, observed: Run) -> Point:
    def placed(name: str, tensor: Tensor) -> Tensor:
        device = call.placement.get(name, tensor.device)
        if device == tensor.device:
            return tensor
        return strided_copy(tensor, device=device).requires_grad_(tensor.requires_grad)

    call = replace(call, inputs={name: placed(name, tensor) for name, tensor in call.inputs.items()})
    try:
        outputs = call.forward({})
    except Exception as error:
        raise Unsupported(f"it could not be run again ({first_line(error)})") from error
    if not is_repeated(observed.outputs, outputs):
        raise Unsupported("it gives other outputs on a second run, so it cannot be held against its own forward")
    grad_outputs = {name: tensor.to(outputs[name].device) for name, tensor in observed.grad_outputs.items()}
    gradients = {n: t.detach().to(call.inputs[n].device) for n, t in observed.gradients.items() if t.numel()}
    if not all(outputs[name].isfinite().logical_or_(tensor == 0).all() for name, tensor in grad_outputs.items()):
        raise Unsupported("its outputs are not finite, and only a reference can tell whether they should be")
    return Point(call, outputs, grad_outputs, gradients)


def _non_finite(point: Point, name: str) -> Comparison:
    """A gradient should be finite if the forward has a slope all around, unless it may be too large for float16."""
    gradient = point.gradients[name]
    nan, inf = int(gradient.isnan().sum()), int(gradient.isinf().sum())
    cleaned = Point(point.call, point.outputs, point.grad_outputs, {name: gradient.nan_to_num(0.0, 0.0, 0.0)})
    has_slope = math.isfinite(cleaned.slopes(Directions((name,)), first_step(point.unit), 1, "finite").noise)
    if has_slope and (nan or gradient.dtype != torch.float16):
        return Comparison(name=name, status="fail", ratio=None, error=None, excess=None, nan=nan, inf=inf)
    return Comparison(name=name, status="skip", ratio=None, error=None, excess=None)


def _comparison(name: str, outcome: Outcome) -> Comparison:
    if isinstance(outcome, Unsure):
        return Comparison(name=name, status="skip", ratio=None, error=None, excess=None)
    excess = outcome.excess if math.isfinite(outcome.excess) else None
    found = Comparison(name=name, ratio=outcome.ratio, error=outcome.error, excess=excess)
    if isinstance(outcome, Agrees):
        return found.model_copy(update={"resolution": outcome.resolution, "examined": 1.0})
    is_slight = outcome.error is not None and outcome.error < constants.FAIL_ERROR
    return found.model_copy(update={"status": "warn" if is_slight else "fail"})


def _sentence(what: str, found: Disagrees) -> str:
    if found.ratio == 0:
        return f"{what} has zeros where its forward has a slope"
    text = sentences.how_wrong(found.ratio, found.error, "the derivative of the forward", is_estimate=True)
    return f"{what} {text} {found.part}".strip()


def judge_closed(call: Call, observed: Run, *, memory: float = math.inf, cut: Collection[str] = ()) -> Verdict:
    """Judges the gradients of one run. Raises Unsupported, with the reason, if the call cannot be judged this way.

    `memory` bounds the bytes of the inputs that are moved together. `cut` names the inputs whose gradient is by design
    not the derivative, as after a `detach`. They may pass, and never fail.
    """
    if not (observed.gradients and observed.grad_outputs):
        raise Unsupported("it had no backward pass, and only a reference can judge its forward")
    if not call.derivative:
        raise Unsupported("its gradient is not the derivative, so only a reference can judge it")
    if call.precision and is_8_bit(call.precision.coarsest):
        raise Unsupported(f"{call.precision.coarsest} is too coarse for differences of its own forward")
    point = _point(call, observed)
    broken = {name: _non_finite(point, name) for name, tensor in point.gradients.items() if not tensor.isfinite().all()}
    point.gradients = {name: tensor for name, tensor in point.gradients.items() if name not in broken}
    outcomes = Examination(point, memory).run()
    for name in cut:
        if isinstance(outcomes.get(name), Disagrees):
            outcomes[name] = Unsure("it is not the derivative, which a detach or a convention on its path explains")
    outcomes |= dict.fromkeys(broken, Unsure("it is not finite, and the exact one may not be either"))
    names = [name for name in observed.gradients if name in outcomes]
    comparisons = tuple(broken.get(name) or _comparison(name, outcomes[name]) for name in names)
    if not comparisons:
        raise Unsupported("every tensor that requires a gradient is empty")

    worst = min(comparisons, key=lambda each: (STATUSES.index(each.status), each.severity))
    verdict, outcome = Verdict(worst.status, route="own forward", gradients=comparisons), outcomes[worst.name]
    what = call.gradient_name.format(worst.name)
    if worst.nan or worst.inf:
        counts = sentences.non_finite_counts(worst)
        message = f"{what} has {counts}, though the forward is finite all around its inputs"
        return replace(verdict, message=message, cause=Cause.NAN_FROM_FINITE_VALUES if worst.nan else Cause.OVERFLOW)
    if isinstance(outcome, Disagrees):
        return replace(verdict, message=_sentence(what, outcome), cause=outcome.cause)
    if isinstance(outcome, Unsure):
        others = sum(each.status == "skip" for each in comparisons) - 1
        more = f" (nor {others} more)" if others else ""
        return replace(verdict, message=f"{what} could not be judged{more}: {outcome.reason}")
    verdict = verdict.noting(OWN_FORWARD).at_precision(call)
    if resolution := max(each.resolution or 0.0 for each in comparisons):
        verdict = verdict.noting(f"an error under {100 * resolution:.2g}% of a gradient may not show")
    if any(isinstance(each, Agrees) and each.on_kink for each in outcomes.values()):
        verdict = verdict.noting("its inputs lie on a kink, where either side's slope is sound")
    return verdict.after_fallback(observed.fell_back)
