"""Chooses the sharpest route that is safe for an opaque call, and runs it so that training is left as it was.

A call that is open and fits the memory limit is held against float64, and so is any call that has a formula. Any other
is held against its own forward, once an eager or a float32 run has cleared what it can.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch

from gradlint.audit.capture.copies import DISTURBED, Capture
from gradlint.audit.capture.graphs import TracedGraph
from gradlint.audit.capture.invocation import Invocation
from gradlint.audit.capture.piece import call_of
from gradlint.audit.capture.tensors import NonFinite, nonfinite_kind
from gradlint.audit.large.route import fits_whole
from gradlint.audit.opaque.captures import OpaqueCapture
from gradlint.audit.opaque.dropout import WithMasks, saved_masks
from gradlint.audit.settings import Settings
from gradlint.call import variations
from gradlint.call.call import Call, Run
from gradlint.call.isolation import OutOfRoom, Refused, ReplayGuard, isolated
from gradlint.call.precision import Precision
from gradlint.call.python_state import PythonState
from gradlint.call.replay import Named
from gradlint.call.rollback import Rollback
from gradlint.call.tensors import drawn_grad_output
from gradlint.device.generators import GeneratorStates
from gradlint.errors import InputError, Unsupported
from gradlint.oracle.closed.agreement import agreeing
from gradlint.oracle.closed.judge import is_repeated, judge_closed
from gradlint.oracle.closed.slopes import unit_of
from gradlint.oracle.judge import Verdict, judge
from gradlint.oracle.tracing import trace
from gradlint.results import FINDINGS, Cause, Route
from gradlint.torch_private import eagerly, replays_cuda_graphs

_TOO_BIG = "it is too big for a float64 run within the memory limit (--memory)"
_DRAWS = "compiled code draws its random numbers in its own way"
_STATE_CHANGED = "what it reads had changed since the call, so it was run again and judged on that"
_NAN_IN_NEW_MEMORY = "it was finite on this step, and not when it was run again with NaN in new memory"
_AGAINST_EAGER = "it was held against the same graph run eagerly, which cannot show a fault that both share"


@contextmanager
def guarded(call: Invocation) -> Iterator[None]:
    """Inside this block a call may run again. It cannot reach other ranks, and what it changes is put back."""
    with ExitStack() as stack:
        # A second dtype or stride would make compiled code inside a Function compile again.
        stack.enter_context(eagerly())
        stack.enter_context(ReplayGuard(math.inf))
        if call.kind == "function":
            rollback = Rollback(PythonState([call.owner], call.objects), call.weights.values())
            stack.enter_context(rollback.active())
            call.before_rerun = rollback.restore
            stack.callback(setattr, call, "before_rerun", None)
        yield


def formula_of(capture: Capture, settings: Settings) -> Invocation | None:
    """Returns a call of the user's formula for this call, if there is one. Raises InputError for a broken file."""
    call = capture.call
    formula = None if call.kind in ("torch", "compiled") else settings.formulas.formula_for(call.owner, call.name)
    return None if formula is None else call.of(formula)


def _in_float64(call: Call, observed: Run, settings: Settings) -> Verdict:
    try:
        with ReplayGuard(settings.half_memory):
            return judge(call, observed)
    except OutOfRoom as error:
        raise Unsupported(_TOO_BIG) from error


def _cleared_by(observed: Run, run_other: Callable[[], Run], unit: float, route: Route) -> Verdict:
    """Returns a pass for the tensors that agree with another implementation's, which are none if that cannot run."""
    with suppress(Exception):
        other = run_other()
        outputs = agreeing(observed.outputs, other.outputs, unit)
        if all(name in outputs for name, tensor in observed.outputs.items() if tensor.numel()):
            gradients = agreeing(observed.gradients, other.gradients, unit)
            return Verdict("pass", route=route, gradients=tuple(gradients.values()), outputs=tuple(outputs.values()))
    return Verdict("pass")


def _with_own_forward(
    cleared: Verdict, call: Call, observed: Run, why: str, judged: Callable[[Call, Run], Verdict]
) -> Verdict:
    """Holds the gradients that have not been cleared against the call's own forward. `why` says why not float64."""
    done = {each.name for each in cleared.gradients}
    left = {name: tensor for name, tensor in observed.gradients.items() if name not in done and tensor.numel()}
    if cleared.route and not left:
        return cleared
    try:
        verdict = judged(call, replace(observed, gradients=left))
    except Unsupported as error:
        verdict = Verdict("skip", message=str(error))
    if verdict.status == "skip":
        verdict = replace(verdict, message=f"{why}, and {verdict.message}")
    if not done:
        return verdict
    verdict = replace(verdict, gradients=verdict.gradients + cleared.gradients, outputs=cleared.outputs)
    return verdict.noting(cleared.note)


def _has_nan(tensors: Named) -> bool:
    return any(nonfinite_kind(tensor) == NonFinite.NAN for tensor in tensors.values())


def _run_to_judge(call: Call, observed: Run, again: Run | None, is_disturbed: bool) -> tuple[Run, str | None]:
    """Chooses between the observed run and a new one, in which new memory held NaN. It says why if it takes that."""
    if again is None:
        return observed, None
    again = replace(again, gradients={name: again.gradients[name] for name in observed.gradients})
    if is_disturbed:
        return again, DISTURBED
    if is_repeated(observed.outputs, again.outputs):
        reads_new_memory = call.is_closed and _has_nan(again.gradients) and not _has_nan(observed.gradients)
        return (again, _NAN_IN_NEW_MEMORY) if reads_new_memory else (observed, None)
    # Outputs that differ from run to run may be a fault. Ones that are steady come from state that has moved on.
    is_steady = not _has_nan(again.outputs) and is_repeated(again.outputs, call.forward({}))
    return (again, _STATE_CHANGED) if is_steady else (observed, None)


def _noting(verdict: Verdict, note: str | None) -> Verdict:
    """A backward that reads state which has moved on is right when it is run again alone, and wrong in training."""
    if verdict.status == "pass" and verdict.gradients and note == _STATE_CHANGED:
        return Verdict(
            "skip", message="what it reads changed after the call, so only a new run could be judged, and passed"
        )
    return verdict.noting(note)


def _function_verdict(capture: Capture, settings: Settings) -> Verdict:
    """Judges a custom Function, a custom op or TorchScript code."""
    (call, captured), formula = call_of(capture), formula_of(capture, settings)
    traced = trace(call)
    call = replace(call, formula=formula, is_closed=bool(traced.closed), may_rerun=True)
    call = replace(call, precision=Precision.of(getattr(capture.call.owner, "gradlint_precision", None)))
    observed, note = _run_to_judge(call, captured, traced.run, capture.is_disturbed)
    why, conventional = "" if formula else traced.closed, traced.conventional
    del traced  # Its run takes memory.
    if not (why or fits_whole(capture, settings.half_memory)):
        why = _TOO_BIG
    if not why:
        try:
            return _noting(_in_float64(call, observed, settings), note)
        except Unsupported as error:
            if formula and str(error) != _TOO_BIG:
                raise
            why = str(error)
    cleared = Verdict("pass")
    if call.formula:
        by_formula = replace(call, fn=call.formula, is_closed=False)
        by_formula = variations.in_float32(by_formula, observed) or by_formula
        cleared = _cleared_by(observed, by_formula.run, unit_of(call, observed), "reference")
        cleared = cleared.noting(f"{why}, so its formula ran in float32")

    def judged(call: Call, run: Run) -> Verdict:
        return judge_closed(call, run, memory=settings.half_memory, cut=conventional)

    verdict = _with_own_forward(cleared, call, observed, why, judged)
    if verdict.status == "skip" and observed.gradients and not formula:
        return replace(verdict, message=f"{verdict.message}; --references can give it a formula")
    return _noting(verdict, note)


def _has_drawn(before: GeneratorStates | None) -> bool:
    """Returns whether the run that has just ended moved torch's generators from these states."""
    if before is None:
        return False
    now = GeneratorStates.now(before.device)
    pairs = [(before.on_host, now.on_host), (before.on_device, now.on_device)]
    return any(old is not None and new is not None and not torch.equal(old, new) for old, new in pairs)


def _graph_verdict(capture: Capture, graph: TracedGraph, settings: Settings) -> Verdict:
    eager, observed = call_of(capture)
    if isinstance(capture, OpaqueCapture):
        eager = replace(eager, read_only=capture.held)
    is_vouched_for, why = not graph.has_custom_code, _TOO_BIG
    if fits_whole(capture, settings.half_memory):
        traced = trace(eager)
        draws, why = _has_drawn(capture.generators), traced.closed or _DRAWS
        if traced.run and not traced.closed:
            try:
                if not draws:
                    return _in_float64(eager, observed, settings)
                # A wrong formula is wrong under any mask, so the eager graph is judged under its own.
                own_run = replace(traced.run, gradients={n: traced.run.gradients[n] for n in observed.gradients})
                verdict = _in_float64(replace(eager, stands_for_compiled=False), own_run, settings)
                if verdict.status in FINDINGS and verdict.route == "differences":
                    return verdict
                is_vouched_for = verdict.status == "pass"
            except Unsupported as error:
                why = str(error)

    compiled = replace(eager, fn=capture.call.of(graph.run_compiled), stands_for_compiled=False)
    obstacle = ""
    if replays_cuda_graphs(eager.device):
        obstacle = "a second run of a CUDA graph would overwrite the outputs of the first"
    elif capture.call.is_sharded:
        obstacle = "it was compiled for DTensors, and may communicate with other ranks"
    elif graph.own_tensors():
        obstacle = "this version of torch compiles the weights in, so the code cannot run on copies"

    def run_eagerly() -> Run:
        masks = [] if obstacle else saved_masks(compiled)
        with WithMasks(masks) if masks else ExitStack():
            return eager.run()

    def judged(call: Call, run: Run) -> Verdict:
        if obstacle:
            raise Unsupported(obstacle)
        return judge_closed(call, run, memory=settings.half_memory, cut=graph.cut_inputs)

    cleared = Verdict("pass")
    if is_vouched_for:
        cleared = _cleared_by(observed, run_eagerly, unit_of(eager, observed), "eager").noting(_AGAINST_EAGER)
    return _with_own_forward(cleared, compiled, observed, why, judged)


def _only_changes_gradients(capture: Capture) -> bool:
    """Returns whether a Function returns its inputs as they are, over a wide range, as a gradient reversal does."""
    call = call_of(capture)[0]
    drawn = {
        name: (4096 * drawn_grad_output(name, call.inputs[name]) ** 5).to(call.device) for name in capture.gradients
    }
    with suppress(Exception):  # It may refuse these values.
        outputs = call.forward({name: tensor.clone() for name, tensor in drawn.items()})
        return len(outputs) == len(drawn) and all(map(torch.equal, outputs.values(), drawn.values()))
    return False


def verdict_on(capture: Capture, settings: Settings) -> Verdict:
    """Judges a capture. Call it inside `isolated`."""
    if isinstance(capture, OpaqueCapture) and capture.is_stale:
        return Verdict("skip", message="it is too big to copy (--memory), and its weights changed before its check")
    try:
        # The file of references runs on first use, and what it imports must not be undone.
        formula_of(capture, settings)
        with guarded(capture.call):
            graph = capture.call.fn
            if isinstance(graph, TracedGraph):
                verdict = _graph_verdict(capture, graph, settings)
            else:
                verdict = _function_verdict(capture, settings)
            is_no_derivative = verdict.status == "fail" and verdict.route in ("differences", "own forward")
            is_identity = is_no_derivative and capture.call.kind == "function" and _only_changes_gradients(capture)
    except (Unsupported, Refused, InputError) as error:
        return Verdict("skip", message=str(error))
    except torch.cuda.OutOfMemoryError:
        return Verdict("skip", message="its device has too little free memory to run it again")
    if is_identity:
        verdict = replace(verdict, message=f"{verdict.message}; its forward changes nothing, as in a gradient reversal")
    elif verdict.cause != Cause.STRAIGHT_THROUGH:
        return verdict
    meant = f"if that is meant, pass --ignore {capture.call.name}"
    gradients = [g.model_copy(update={"status": "warn"}) if g.status == "fail" else g for g in verdict.gradients]
    return replace(verdict, status="warn", message=f"{verdict.message}; {meant}", gradients=tuple(gradients))


def check(capture: Capture, settings: Settings) -> dict[str, Any]:
    """Returns the fields of a result."""
    with isolated(capture.call.device):
        return verdict_on(capture, settings).fields()
