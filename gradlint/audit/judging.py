"""Hands a captured call to the oracle: on slices first, and whole after a suspicion."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch

from gradlint.audit.capture.copies import TOO_BIG, Capture, chosen_indices
from gradlint.audit.capture.slicing import SLICE_ELEMENTS, Slice, slices
from gradlint.audit.references import is_plain_rnn, reference_of
from gradlint.audit.rerun import experiments_on, rerun
from gradlint.call.isolation import Fence, Refused
from gradlint.errors import Unsupported
from gradlint.op_rules.slicing import RECURRENT
from gradlint.oracle import Reference, Run, Verdict, judge
from gradlint.oracle.run import wide_copies
from gradlint.results import FINDINGS, STATUSES

# Torch functions that keep far more than their inputs and outputs.
_COMPOSITES = {"multi_head_attention_forward", "einsum", "cdist", *RECURRENT}


def passes_again(capture: Capture) -> bool:
    whole = capture.slices[0]
    return judge(rerun(capture, whole), reference_of(capture, whole)).status == "pass"


def _chose_otherwise(capture: Capture, reference: Reference) -> bool:
    if not capture.chosen_indices:
        return False
    with reference.mode():
        exact = chosen_indices(capture.call(**wide_copies(reference.values)))
    return not all(map(torch.equal, capture.chosen_indices, exact))


def _judged(capture: Capture, part: Slice) -> Verdict:
    call, whole = capture.call, part.axis is None
    run, reference = Run(part.outputs, part.gradients, part.grad_outputs), reference_of(capture, part)
    # A loss is of all rows, so a slice has no output to judge. Nor was one kept for a gradient that held a NaN.
    if not part.outputs or (part.axis and part.axis.output is None):
        if not part.gradients:
            raise Unsupported(TOO_BIG)
        return replace(judge(replace(run, outputs=reference.exact.outputs), reference), outputs=())
    verdict = judge(run, reference)
    if verdict.status not in FINDINGS or verdict.route == "differences" or not whole:
        return verdict
    if all(output.status == "pass" for output in verdict.outputs) and _chose_otherwise(capture, reference):
        raise Unsupported("it broke a tie another way than the reference, so their gradients cannot be compared")
    if call.kind == "compiled":
        return judge(run, reference, {"eager": partial(rerun, capture, part)})
    # A user's Function may keep state, so it is not run on the device again just to name a cause.
    return judge(run, reference, experiments_on(capture, part, run)) if call.kind == "torch" else verdict


def _merged(verdicts: list[Verdict], note: str) -> Verdict:
    worst = min(verdicts, key=lambda verdict: STATUSES.index(verdict.status))
    gradients = {c.name: c for verdict in (*verdicts, worst) for c in verdict.gradients}
    return replace(worst, gradients=tuple(gradients.values()), note=worst.note or note)


def _on_slices(capture: Capture, whole: Slice, elements: int) -> Verdict | None:
    """None unless the call is larger than such slices, and they cover each of its gradients."""
    if max(t.numel() for t in (*whole.inputs.values(), *whole.outputs.values())) <= 2 * elements:
        return None
    parts = slices(capture.call, whole.inputs, whole.outputs, whole.gradients, elements)
    parts = [part for part in parts if any(map(part.judges, whole.gradients))] or parts[:1]
    if not parts or not all(any(part.judges(name) for part in parts) for name in whole.gradients):
        return None
    for part in parts:
        part.inputs = {n: part.of_input(n, t) if part.judges(n) else t for n, t in whole.inputs.items()}
        part.gradients = {n: part.of_input(n, t) for n, t in whole.gradients.items() if part.judges(n)}
        part.outputs = {name: part.of_output(tensor) for name, tensor in whole.outputs.items()}
        part.grad_outputs = {name: part.of_output(tensor) for name, tensor in whole.grad_outputs.items()}
        if part.grad_outputs and not any(grad_output.any() for grad_output in part.grad_outputs.values()):
            return None
    try:
        return _merged([_judged(capture, part) for part in parts], "")
    except Unsupported:  # random draws can be replayed only whole
        return None


def _screened(capture: Capture, whole: Slice) -> Verdict:
    screen = _on_slices(capture, whole, SLICE_ELEMENTS)
    if screen and screen.status == "pass":
        return screen
    verdict = _judged(capture, whole)
    if verdict.status == "skip" and not (screen and screen.status in FINDINGS):
        # Among many ties, such as a pooling's after a ReLU, differences always cross some kink. Among few they do not.
        screen = _on_slices(capture, whole, SLICE_ELEMENTS // 16)
    return screen if screen and verdict.status == "skip" else verdict


def verdict_on(capture: Capture, memory: int, *, screen: bool = True) -> Verdict:
    """Call it inside `apart`."""
    call, first = capture.call, capture.slices[0]
    try:
        fenced = call.kind != "torch" or (call.name in _COMPOSITES and not is_plain_rnn(call))
        with Fence(memory) if fenced else nullcontext():
            if first.axis is None:
                return _screened(capture, first) if screen else _judged(capture, first)
            parts = [part for part in capture.slices if part.gradients] or [first]
            left = [name for name in capture.differentiated if not any(part.judges(name) for part in parts)]
            note = "too big for the memory limit, so judged on slices"
            note += f", which leave out the gradient of {', '.join(left)}" if left else ""
            return _merged([_judged(capture, part) for part in parts], note)
    except (Unsupported, Refused) as error:
        return Verdict("skip", message=str(error))
