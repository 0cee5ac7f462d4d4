"""Asks the oracle about samples of what a step or a clipping changed, and joins its answers into one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from gradlint.call.call import Call, Run
from gradlint.call.isolation import isolated
from gradlint.call.replay import Named
from gradlint.errors import Unsupported
from gradlint.oracle.judge import Verdict, judge
from gradlint.oracle.reference.runs import Reference
from gradlint.results import STATUSES, Comparison


def judge_samples(formula: Callable[..., Named], inputs: Named, observed: Named, *, casts: bool = False) -> Verdict:
    """Holds `observed` against `formula(**inputs)`. Unless it `casts`, the formula must keep its inputs' dtype."""
    call = Call(
        formula,
        inputs,
        formula=formula,
        follows_input_dtype=not casts,
        may_rerun=False,
        forward_outputs=(),
        is_step=True,
    )
    try:
        with isolated(None):
            reference = Reference(call, {})
            outputs = {name: observed[name] for name in reference.exact.outputs if name in observed}
            return judge(call, Run(outputs, {}), reference)
    except Unsupported as reason:
        return Verdict("skip", message=str(reason))


def worst_verdict(verdicts: Sequence[Verdict]) -> Verdict:
    """Returns the worst verdict, with the notes of all, and with the worst comparison of each name."""
    comparisons: dict[str, Comparison] = {}
    for found in (found for verdict in verdicts for found in verdict.gradients):
        comparisons[found.name] = min(comparisons.get(found.name, found), found, key=lambda each: each.severity)
    worst = min(verdicts, key=lambda verdict: STATUSES.index(verdict.status))
    notes = dict.fromkeys(verdict.note for verdict in verdicts if verdict.note)
    return replace(worst, gradients=tuple(comparisons.values()), note="; ".join(notes))
