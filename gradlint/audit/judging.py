"""Hands a captured call to the oracle: on slices first, and whole after a suspicion."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch

from gradlint.audit.capture.copies import SLICE_ELEMENTS, TOO_BIG, Capture, Piece, choices, slices
from gradlint.audit.capture.invocation import RECURRENT
from gradlint.audit.references import is_plain_rnn, reference_of
from gradlint.audit.rerun import experiments_on, rerun
from gradlint.call.isolation import Fence, Refused
from gradlint.errors import Unsupported
from gradlint.oracle import Reference, Run, Verdict, judge
from gradlint.oracle.run import wide_copies
from gradlint.results import FINDINGS, STATUSES

# Torch functions that keep far more than their inputs and outputs.
_COMPOSITES = {"multi_head_attention_forward", "einsum", "cdist", *RECURRENT}


def passes_again(capture: Capture) -> bool:
    whole = capture.pieces[0]
    return judge(rerun(capture, whole), reference_of(capture, whole)).status == "pass"


def _chose_otherwise(capture: Capture, reference: Reference) -> bool:
    if not capture.choices:
        return False
    with reference.mode():
        exact = choices(capture.call(**wide_copies(reference.values)))
    return not all(map(torch.equal, capture.choices, exact))


def _judged(capture: Capture, piece: Piece) -> Verdict:
    call, whole = capture.call, piece.cut is None
    run, reference = Run(piece.outputs, piece.gradients, piece.seeds), reference_of(capture, piece)
    # A loss is of all rows, so a slice has no output to judge. Nor was one kept for a gradient that held a NaN.
    if not piece.outputs or (piece.cut and piece.cut.output is None):
        if not piece.gradients:
            raise Unsupported(TOO_BIG)
        return replace(judge(replace(run, outputs=reference.exact.outputs), reference), outputs=())
    verdict = judge(run, reference)
    if verdict.status not in FINDINGS or verdict.route == "differences" or not whole:
        return verdict
    if all(output.status == "pass" for output in verdict.outputs) and _chose_otherwise(capture, reference):
        raise Unsupported("it broke a tie another way than the reference, so their gradients cannot be compared")
    if call.kind == "compiled":
        return judge(run, reference, {"eager": partial(rerun, capture, piece)})
    # A user's Function may keep state, so it is not run on the device again just to name a cause.
    return judge(run, reference, experiments_on(capture, piece, run)) if call.kind == "torch" else verdict


def _merged(verdicts: list[Verdict], note: str) -> Verdict:
    worst = min(verdicts, key=lambda verdict: STATUSES.index(verdict.status))
    gradients = {c.name: c for verdict in (*verdicts, worst) for c in verdict.gradients}
    return replace(worst, gradients=tuple(gradients.values()), note=worst.note or note)


def _on_slices(capture: Capture, whole: Piece, elements: int) -> Verdict | None:
    """None unless the call is larger than such slices, and they cover each of its gradients."""
    if max(t.numel() for t in (*whole.inputs.values(), *whole.outputs.values())) <= 2 * elements:
        return None
    pieces = slices(capture.call, whole.inputs, whole.outputs, whole.gradients, elements)
    pieces = [piece for piece in pieces if any(map(piece.judges, whole.gradients))] or pieces[:1]
    if not pieces or not all(any(piece.judges(name) for piece in pieces) for name in whole.gradients):
        return None
    for piece in pieces:
        piece.inputs = {n: piece.of_input(n, t) if piece.judges(n) else t for n, t in whole.inputs.items()}
        piece.gradients = {n: piece.of_input(n, t) for n, t in whole.gradients.items() if piece.judges(n)}
        piece.outputs = {name: piece.of_output(tensor) for name, tensor in whole.outputs.items()}
        piece.seeds = {name: piece.of_output(tensor) for name, tensor in whole.seeds.items()}
        if piece.seeds and not any(seed.any() for seed in piece.seeds.values()):
            return None
    try:
        return _merged([_judged(capture, piece) for piece in pieces], "")
    except Unsupported:  # random draws can be replayed only whole
        return None


def _screened(capture: Capture, whole: Piece) -> Verdict:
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
    call, first = capture.call, capture.pieces[0]
    try:
        fenced = call.kind != "torch" or (call.name in _COMPOSITES and not is_plain_rnn(call))
        with Fence(memory) if fenced else nullcontext():
            if first.cut is None:
                return _screened(capture, first) if screen else _judged(capture, first)
            pieces = [piece for piece in capture.pieces if piece.gradients] or [first]
            left = [name for name in capture.differentiated if not any(piece.judges(name) for piece in pieces)]
            note = "too big for the memory limit, so judged on slices"
            note += f", which leave out the gradient of {', '.join(left)}" if left else ""
            return _merged([_judged(capture, piece) for piece in pieces], note)
    except (Unsupported, Refused) as error:
        return Verdict("skip", message=str(error))
