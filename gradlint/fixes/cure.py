"""Finds a cure for a call by trying each likely one on it. A cure is claimed only after the call has passed with it."""

from __future__ import annotations

from gradlint.call.call import Call, Run
from gradlint.fixes.candidates import candidates, ops_of
from gradlint.fixes.changes import change_for, change_to_fixed_kernel
from gradlint.fixes.patch import patch
from gradlint.op_rules.cures import REWRITES
from gradlint.oracle.judge import judge
from gradlint.oracle.reference.runs import Reference
from gradlint.report.cures import Remedy, name_of
from gradlint.results import Cause

# A fault that comes and goes must stay away in this many runs.
_RUNS_OF_A_RACE = 8


def _passes(call: Call, name: str, reference: Reference | None) -> bool:
    with patch(name):
        run = call.run()
    return judge(call, run, reference, explain=False).status == "pass"


def _formula_passes(call: Call, name: str, reference: Reference | None) -> bool:
    """The float64 reference shares a wrong formula. So it is made anew under the cure, and held to differences."""
    with patch(name):
        run = call.run()
        if judge(call, run, explain=False).status != "pass":
            return False
    # Unlike a rewrite, a decomposition may compute something else than the op does.
    is_rewrite = name.partition("/")[0] in REWRITES
    return is_rewrite or all(found.status == "pass" for found in judge(call, run, reference, explain=False).outputs)


def _is_cured(
    call: Call, name: str, reference: Reference | None, cause: Cause | None, is_formula: bool = False
) -> bool:
    """Returns whether the call passes under `patch(name)`. A cure that cannot run is no cure."""
    passes = _formula_passes if is_formula else _passes
    runs = _RUNS_OF_A_RACE if cause is Cause.VARIES_BETWEEN_RUNS else 1
    try:
        return all(passes(call, name, reference) for _ in range(runs))
    except Exception:
        return False


def find_cure(
    call: Call, observed: Run | None, cause: Cause | None, fixed_kernel: str | None, reference: Reference | None = None
) -> dict[str, str]:
    """Returns the fields `cure` and `change` of a result, or none of them. `observed` is None if the call raised.

    `fixed_kernel` names the one that replaces the call's op, if there is one. It is the first choice.
    """
    if fixed_kernel and _is_cured(call, fixed_kernel, reference, cause):
        return {"cure": fixed_kernel, "change": change_to_fixed_kernel(fixed_kernel)}
    for seen in ops_of(call):
        for cures in candidates(seen, call, observed, cause):
            is_formula = any(cure.remedy is Remedy.FORMULA for cure in cures)
            if _is_cured(call, name_of(*cures), reference, cause, is_formula):
                return {"cure": name_of(*cures), "change": change_for(cures, seen)}
    return {}
