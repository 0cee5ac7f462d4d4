"""Judges second derivatives, in each order of forward and reverse mode that the function supports."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from gradlint.call.call import Call, Run
from gradlint.errors import Unsupported
from gradlint.op_rules.conventions import CONVENTIONS
from gradlint.oracle.closed.judge import judge_closed
from gradlint.oracle.higher_order.calls import (
    FormulaLacksMode,
    attempted,
    by_best_reference,
    drawn_directions,
    outputs_run,
    prepared,
    trained,
    with_gradients,
    with_second_backward,
    with_tangents,
)
from gradlint.oracle.higher_order.custom_functions import CustomFunctions, custom_functions
from gradlint.oracle.higher_order.forward_mode import judge_tangents
from gradlint.oracle.judge import Verdict, judge
from gradlint.oracle.reference.runs import reference_for
from gradlint.oracle.tracing import trace
from gradlint.results import FINDINGS, STATUSES

REVERSE_OVER_REVERSE = "reverse-over-reverse"
FORWARD_OVER_REVERSE = "forward-over-reverse"
FORWARD_OVER_FORWARD = "forward-over-forward"


def _by_backward(derived: Call) -> Verdict:
    """Judges the backward pass of a call whose outputs are first derivatives."""
    run = attempted(derived, "a second backward pass")
    # The first derivatives have their own verdict.
    second = replace(run, outputs={})
    reference = None
    if derived.formula or not derived.is_closed:
        try:
            reference = reference_for(derived, run)
        except Unsupported as error:
            if derived.formula:
                raise FormulaLacksMode from error
    if reference is None:
        verdict = judge_closed(derived, run, cut=trace(derived).conventional)
    else:
        verdict = judge(derived, second, reference)
    renamed = (each.model_copy(update={"name": f"second derivative by {each.name}"}) for each in verdict.gradients)
    return replace(verdict, gradients=tuple(renamed))


def _reverse_over_reverse(call: Call, observed: Run, *, trains_grad_outputs: bool = True) -> Verdict:
    if call.formula:
        _require_second_backward(call, observed)
    return _by_backward(with_gradients(call, observed.grad_outputs, trains_grad_outputs=trains_grad_outputs))


def judge_reverse_over_forward(call: Call, observed: Run, moving: Collection[str]) -> Verdict:
    """Judges the gradients of the tangents that these inputs give, as a loss that holds a tangent needs them."""

    def judged(best: Call, run: Run) -> Verdict:
        drawn = drawn_directions(best, moving, "first tangent", CONVENTIONS.keys())
        derived = with_tangents(best, {name: direction.requires_grad_() for name, direction in drawn.items()})
        return _by_backward(replace(with_second_backward(derived), derivative=best.derivative))

    return by_best_reference(*prepared(call, observed), judged)


def _require_second_backward(call: Call, observed: Run) -> None:
    """A formula with a backward of its own may drop its second derivative without an error."""
    assert call.formula is not None
    inputs = {name: t.detach().cpu().requires_grad_(t.requires_grad) for name, t in call.inputs.items()}
    formula = Call(call.formula, inputs, generators=call.generators, autocast=call.autocast)
    on_host = replace(observed, grad_outputs={name: tensor.cpu() for name, tensor in observed.grad_outputs.items()})
    try:
        if not custom_functions(formula, on_host).without_graph:
            return
    except Unsupported as error:
        raise FormulaLacksMode from error
    raise FormulaLacksMode


def _forward_over_reverse(call: Call, observed: Run) -> Verdict:
    first = with_gradients(call, observed.grad_outputs)
    first = replace(first, grad_output=lambda name, output: None)
    return judge_tangents(first, outputs_run(first, "a second backward pass"), trained(first), FORWARD_OVER_REVERSE)


def _forward_over_forward(call: Call, observed: Run) -> Verdict:
    directions = drawn_directions(call, trained(call), "first tangent", CONVENTIONS.keys())
    first = replace(with_tangents(call, directions, nestable=True), derivative=call.derivative)
    again = partial(with_tangents, label="second tangent", nestable=True)
    return judge_tangents(first, outputs_run(first, "forward mode"), trained(call), FORWARD_OVER_FORWARD, again)


def _as_warning(verdict: Verdict, name: str) -> Verdict:
    """Most hand-written backward passes are not meant to be differentiated. Their fault is that they do not say so."""
    gradients = (c.model_copy(update={"status": "warn"}) if c.status == "fail" else c for c in verdict.gradients)
    message = (
        f"{verdict.message}: autograd cannot follow all of the backward of {name}, and raises no error. "
        "If it is not meant for second derivatives, mark it with torch.autograd.function.once_differentiable"
    )
    return replace(verdict, status="warn", message=message, gradients=tuple(gradients))


def _without_graph(call: Call, observed: Run, name: str) -> Verdict:
    """Judges a call in which the backward of the Function `name` builds no graph."""
    verdict = by_best_reference(call, observed, partial(_reverse_over_reverse, trains_grad_outputs=False))
    if verdict.status not in FINDINGS:
        raise Unsupported(f"the backward of {name} builds no graph, so it has no second derivative to judge")
    return _as_warning(verdict, name)


def _never_meant(call: Call, functions: CustomFunctions) -> str | None:
    """Names a Function whose backward uses what autograd cannot follow, unless one has a second backward of its own."""
    suspects = functions.names if call.is_closed else functions.with_hidden_state
    return min(suspects) if suspects and not functions.has_second_backward else None


def judge_second_order(call: Call, observed: Run) -> Verdict:
    """Judges the second derivatives, and returns the worst verdict. Its note names each order that was not judged.

    `observed` is the call's first-order run. Raises Unsupported, with the reason, if the function has none.
    """
    call, observed = prepared(call, observed)
    functions = custom_functions(call, observed)
    if functions.without_graph:
        return _without_graph(call, observed, functions.without_graph[0])
    orders: dict[str, Callable[[Call, Run], Verdict]] = {
        REVERSE_OVER_REVERSE: _reverse_over_reverse,
        FORWARD_OVER_REVERSE: _forward_over_reverse,
    }
    # torch turns forward mode off inside the `jvp` of a custom Function, so that no author could make this order work.
    if not functions.names:
        orders[FORWARD_OVER_FORWARD] = _forward_over_forward

    verdicts, refused = {}, {}
    for order, judge_it in orders.items():
        try:
            verdicts[order] = by_best_reference(call, observed, judge_it)
        except Unsupported as error:
            refused[order] = str(error)
    if not verdicts:
        raise Unsupported(refused[REVERSE_OVER_REVERSE])

    order = min(verdicts, key=lambda each: STATUSES.index(verdicts[each].status))
    if verdicts[order].status in FINDINGS:
        verdict = replace(verdicts[order], message=f"in {order} mode, {verdicts[order].message}")
        name = _never_meant(call, functions)
        return _as_warning(verdict, name) if name else verdict
    passed = [verdict for verdict in verdicts.values() if verdict.status == "pass"]
    if not passed:
        return verdicts[order]
    verdict = replace(passed[0], gradients=tuple(each for verdict in passed for each in verdict.gradients))
    reasons = refused | {order: each.message for order, each in verdicts.items() if each.status == "skip"}
    for order, reason in reasons.items():
        verdict = verdict.noting(f"{order} was not judged: {reason}")
    return verdict
