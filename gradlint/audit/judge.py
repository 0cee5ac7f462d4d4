"""Judges a captured call of a torch function: in pieces if it is large, and whole after a doubt where that fits."""

from __future__ import annotations

import copy
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor

from gradlint.audit.capture.copies import DISTURBED, TOO_BIG, Capture, Values
from gradlint.audit.capture.description import describe
from gradlint.audit.capture.invocation import Invocation
from gradlint.audit.capture.piece import call_of, is_plain_rnn
from gradlint.audit.capture.tensors import NonFinite, nonfinite_kind
from gradlint.audit.large.route import fits_whole, pieces_of
from gradlint.audit.large.sketches import SketchedCapture
from gradlint.audit.large.verdict import verdict_on_pieces
from gradlint.audit.settings import Settings
from gradlint.call.isolation import Refused, ReplayGuard, isolated
from gradlint.call.tensors import drawn_grad_output
from gradlint.device.backends import backend_of
from gradlint.errors import Unsupported, first_line
from gradlint.fixes.cure import find_cure
from gradlint.fixes.overrides import OVERRIDES
from gradlint.op_rules.random_ops import HIDDEN_DROPOUT
from gradlint.op_rules.splitting import COMPOSITES
from gradlint.oracle.judge import Verdict, judge
from gradlint.report import store
from gradlint.results import FINDINGS, Cause

_REDISTRIBUTED = "DTensor redistributes its tensors, so it was run again on this rank's shards and judged on that"


def _without_dropout(invocation: Invocation) -> Invocation | None:
    """Returns None unless this may be a fused kernel with dropout."""
    if invocation.name not in HIDDEN_DROPOUT:
        return None
    plain = copy.copy(invocation)
    plain.args = tuple(0.0 if type(value) is float else value for value in invocation.args)
    plain.kwargs = {name: 0.0 if name.startswith("dropout") else value for name, value in invocation.kwargs.items()}
    plain.given = dict(zip(invocation.given, (*plain.args, *plain.kwargs.values()), strict=True))
    return None if (plain.args, plain.kwargs) == (invocation.args, invocation.kwargs) else plain


def verdict_on_whole(capture: Capture, memory: int) -> Verdict:
    """Judges all of a capture at once. Call it inside `isolated`."""
    if not fits_whole(capture, memory):
        return Verdict("skip", message=TOO_BIG)
    is_unbounded = capture.call.name in COMPOSITES and not is_plain_rnn(capture)
    try:
        with ReplayGuard(memory) if is_unbounded else nullcontext():
            return judge(*call_of(capture))
    except (Unsupported, Refused) as error:
        return Verdict("skip", message=str(error))


def _verdict(capture: Capture, memory: int, *, rerun_pieces: bool = False) -> Verdict:
    try:
        if (pieces := pieces_of(capture, memory)) is None:
            return verdict_on_whole(capture, memory)
        verdict = verdict_on_pieces(capture, pieces, memory, rerun=rerun_pieces)
    except Unsupported as error:
        verdict = Verdict("skip", message=str(error))
    if verdict.status == "pass" or not fits_whole(capture, memory):
        return verdict
    # Only the whole call can be run again as training ran it, to follow its branches and to find a cause.
    whole = verdict_on_whole(capture, memory)
    return verdict if whole.status == "skip" and verdict.status in FINDINGS else whole


def _rerun(capture: Capture) -> None:
    """Replaces the captured results by those of a new run, in which new memory holds NaN."""

    def grad_output(name: str, output: Tensor) -> Tensor | None:
        given = capture.grad_outputs.get(name)
        is_usable = given is None or (given.shape == output.shape and bool(given.any()))
        return given if is_usable else drawn_grad_output(name, output).cpu()

    run = replace(call_of(capture)[0], grad_output=grad_output).run()
    capture.outputs, capture.grad_outputs = (
        {name: run.outputs[name].cpu() for name in capture.outputs},
        run.grad_outputs,
    )
    capture.gradients = {name: run.gradients[name].to("cpu", real.dtype) for name, real in capture.gradients.items()}


def _verdict_on_rerun(capture: Capture, memory: int) -> Verdict:
    if capture.is_whole:
        _rerun(capture)
    return _verdict(capture, memory, rerun_pieces=not capture.is_whole)


def _parts(capture: Capture) -> list[Values]:
    if isinstance(capture, SketchedCapture):
        return [block.values for block in capture.gradient_blocks.values()]
    return [capture]


def _got_only_zeros(capture: Capture) -> bool:
    """Returns whether every grad_output was zeros, which shows nothing of a kernel's arithmetic."""
    grad_outputs = [tensor for part in _parts(capture) for tensor in part.grad_outputs.values() if tensor.numel()]
    return bool(capture.differentiated and grad_outputs) and not any(tensor.any() for tensor in grad_outputs)


def _reads_new_memory(capture: Capture) -> bool:
    """Returns whether a gradient changes when new memory holds NaN. In training it is often zeros by chance."""
    if not capture.gradients:
        return False
    again = call_of(capture)[0].run().gradients
    return any(nonfinite_kind(again[name]) > nonfinite_kind(real) for name, real in capture.gradients.items())


def _fallbacks(capture: Capture, memory: int) -> tuple[str, ...]:
    """Returns the ops of a call that run on the CPU in place of its device, which only another run can show."""
    if backend_of(capture.call.device).fallback_sign is None:
        return ()
    pieces = [None] if capture.is_whole else list(pieces_of(capture, memory) or ())[-2:]
    return tuple(dict.fromkeys(op for piece in pieces for op in call_of(capture, piece)[0].run().fell_back))


def skip_reason(capture: Capture, scaled: bool, is_last_attempt: bool) -> str:
    """Says why these values are not worth judging, if so. Under a GradScaler, gradients overflow now and then."""
    parts = _parts(capture)
    grad_outputs = [grad_output for part in parts for grad_output in part.grad_outputs.values()]
    gradients = [gradient for part in parts for gradient in part.gradients.values()]
    if any(nonfinite_kind(tensor) == NonFinite.NAN for part in parts for tensor in part.inputs.values()):
        return "its inputs held NaN"
    if any(map(nonfinite_kind, grad_outputs)) or (scaled and any(map(nonfinite_kind, gradients))):
        return "the gradient that reached it was not finite"
    # A call of torch's is run again with a drawn gradient. A piece of one shows less, so that is left until last.
    is_run_again = capture.call.kind == "torch" and (capture.is_whole or is_last_attempt)
    if not is_run_again and _got_only_zeros(capture) and not any(gradient.any() for gradient in gradients):
        return "the gradient that reached it was all zeros"
    return ""


def advice(capture: Capture, cause: Cause | None, settings: Settings) -> dict[str, Any]:
    """Returns what a finding needs beside its verdict: the patch that cures it, and the call, for a reproducer."""
    invocation, found = capture.call, dict[str, Any]()
    if invocation.kind != "torch" or invocation.complex_inputs or not fits_whole(capture, settings.half_memory):
        return found
    call, observed = call_of(capture)
    found |= find_cure(call, observed, cause, invocation.name if invocation.name in OVERRIDES else None)
    if found.get("cure") == invocation.name:
        found["control"] = "pass"
    is_op = hasattr(invocation.fn, "overloads") or hasattr(invocation.fn, "tags")
    if function := f"torch.ops.{invocation.fn}" if is_op else torch.overrides.resolve_name(invocation.fn):
        path = store.FOLDER / f"tensors-{uuid4().hex[:12]}.pt" if settings.save_tensors else None
        with suppress(OSError, RuntimeError):  # a disk that refuses must not cost the finding
            if path:
                store.FOLDER.mkdir(exist_ok=True)
            arguments = invocation.arguments(call.inputs)
            found["call"] = describe(function, *arguments, call.inputs, observed.grad_outputs, path, call.autocast)
    return found


def _has_local_shapes(capture: Capture) -> bool:
    if not capture.is_whole:  # It has compared them by itself.
        return True
    pairs = [(capture.inputs[name], gradient) for name, gradient in capture.gradients.items()]
    pairs += [(capture.outputs[name], grad_output) for name, grad_output in capture.grad_outputs.items()]
    return all(value.shape == gradient.shape for value, gradient in pairs)


def _verdict_on_shards(capture: Capture, memory: int) -> Verdict:
    """Judges a call on DTensors, which is the same call on local shards unless they were redistributed on the way."""
    if _has_local_shapes(capture):
        verdict = _verdict(capture, memory)
        may_have_summed = capture.call.takes_partial_sum or capture.call.gives_partial_sum
        if verdict.status == "pass" or (verdict.status in FINDINGS and not may_have_summed):
            return verdict
    capture.call.gives_partial_sum = False
    try:
        return _verdict_on_rerun(capture, memory).noting(_REDISTRIBUTED)
    except RuntimeError as error:
        return Verdict("skip", message=f"it cannot run on this rank's shards alone ({first_line(error)})")


def check(capture: Capture, settings: Settings) -> dict[str, Any]:
    """Returns the fields of a result. Where the captured values alone can show nothing, it runs the call again."""
    memory = settings.half_memory

    def again(why: str) -> Verdict:
        return _verdict_on_rerun(capture, memory).noting(why)

    with isolated(capture.call.device):
        judged = _verdict_on_shards if capture.call.is_sharded else _verdict
        verdict = again(DISTURBED) if capture.is_disturbed else judged(capture, memory)
        if verdict.status == "skip" and capture.is_whole and (plain := _without_dropout(capture.call)):
            capture.call = plain
            verdict = again("its dropout mask cannot be seen, so it was run again and judged without dropout")
        if verdict.status == "pass" and _got_only_zeros(capture):
            verdict = again("only zeros reached it in the backward pass, so it was run again with a drawn gradient")
        elif verdict.status == "pass" and fits_whole(capture, memory) and _reads_new_memory(capture):
            verdict = again("it was right on this step, and wrong when it was run again with NaN in new memory")
        if verdict.status != "skip":
            verdict = verdict.after_fallback(_fallbacks(capture, memory))
        return verdict.fields() | (advice(capture, verdict.cause, settings) if verdict.status in FINDINGS else {})
