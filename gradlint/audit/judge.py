"""Builds the Call for what the audit captured, and hands it to the oracle: on slices first, and whole after a doubt."""

from __future__ import annotations

import copy
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor

from gradlint.audit.capture.copies import TOO_BIG, Capture
from gradlint.audit.capture.description import describe
from gradlint.audit.capture.invocation import Invocation
from gradlint.audit.capture.slicing import SLICE_ELEMENTS, Slice, slices
from gradlint.audit.capture.tensors import NonFinite, nonfinite_kind
from gradlint.audit.settings import Settings
from gradlint.call.call import Call, Run
from gradlint.call.isolation import Refused, ReplayGuard, isolated
from gradlint.call.tensors import drawn_grad_output
from gradlint.device.backends import backend_of
from gradlint.errors import Unsupported
from gradlint.fixes.cure import is_cured
from gradlint.fixes.overrides import OVERRIDES
from gradlint.op_rules.arithmetic import RECURRENT
from gradlint.op_rules.random_ops import HIDDEN_DROPOUT
from gradlint.op_rules.slicing import COMPOSITES, CONVOLUTIONS, as_transposed_convolution
from gradlint.oracle.judge import Verdict, judge
from gradlint.oracle.reference.runs import prefers_device
from gradlint.report import store
from gradlint.results import FINDINGS, STATUSES, Cause


def _without_dropout(invocation: Invocation) -> Invocation | None:
    """Returns None unless this may be a fused kernel with dropout."""
    if invocation.kind != "torch" or invocation.name not in HIDDEN_DROPOUT:
        return None
    plain = copy.copy(invocation)
    plain.args = tuple(0.0 if type(value) is float else value for value in invocation.args)
    plain.kwargs = {name: 0.0 if name.startswith("dropout") else value for name, value in invocation.kwargs.items()}
    return None if (plain.args, plain.kwargs) == (invocation.args, invocation.kwargs) else plain


def _is_plain_rnn(invocation: Invocation) -> bool:
    """Returns whether it is an RNN with no dropout: thousands of small ops that cast and draw nothing."""
    return invocation.kind == "torch" and invocation.name in RECURRENT and not _without_dropout(invocation)


def call_of(capture: Capture, part: Slice) -> tuple[Call, Run]:
    """Returns the Call for all of a capture or for a slice of it, and what training made of that call."""
    invocation, axis = capture.call, part.axis

    def on_slice(**tensors: Tensor) -> Any:
        if axis and axis.flat:
            return next(iter(tensors.values()))
        if invocation.name in CONVOLUTIONS:
            args, kwargs = invocation.arguments(tensors)
            if (result := as_transposed_convolution(*args, **kwargs)) is not None:
                return result
        return invocation(**tensors) if part.weight == 1 else invocation(**tensors) * part.weight

    call = Call(
        on_slice if axis else invocation,
        {name: tensor.detach().requires_grad_(name in part.gradients) for name, tensor in part.inputs.items()},
        lambda name, output: part.grad_outputs.get(name),
        invocation.device,
        placement=dict.fromkeys(part.inputs.keys() - invocation.on_host, invocation.device),
        autocast=invocation.autocast,
        generators=capture.generators,
        # A user's Function may keep state, and a slice is another call than the one that training made.
        may_rerun=invocation.kind == "torch" and not axis,
        stands_for_compiled=invocation.kind == "compiled",
        follows_input_dtype=_is_plain_rnn(invocation),
        # A `detach` between calls is no op's fault, and so neither is one that the compiler has put inside a graph.
        allows_cuts=True,
        reference_on_device=True,
    )
    # A loss is of all rows, so a slice of one has no output to judge.
    return call, Run({} if axis and axis.output is None else part.outputs, part.gradients, part.grad_outputs)


def _judged(capture: Capture, part: Slice) -> Verdict:
    call, observed = call_of(capture, part)
    if not (observed.outputs or observed.gradients):
        raise Unsupported(TOO_BIG)
    verdict = judge(call, observed)
    if verdict.cause == Cause.STRAIGHT_THROUGH:
        meant = f"if that is meant, pass --ignore {capture.call.name}"
        gradients = [g.model_copy(update={"status": "warn"}) if g.status == "fail" else g for g in verdict.gradients]
        return replace(verdict, status="warn", message=f"{verdict.message}; {meant}", gradients=tuple(gradients))
    if verdict.status != "pass" or not (part.axis and part.indices is not None):
        return verdict
    share = len(part.indices) / part.axis.length(capture.call)
    parts = {"gradients": verdict.gradients, "outputs": verdict.outputs}
    scaled: Any = {
        name: tuple(each.model_copy(update={"examined": each.examined and each.examined * share}) for each in tensors)
        for name, tensors in parts.items()
    }
    return replace(verdict, **scaled)


def _merged(verdicts: list[Verdict]) -> Verdict:
    worst = min(verdicts, key=lambda verdict: STATUSES.index(verdict.status))
    gradients = {each.name: each for verdict in (*verdicts, worst) for each in verdict.gradients}
    return replace(worst, gradients=tuple(gradients.values()))


def _on_slices(capture: Capture, whole: Slice, elements: int) -> Verdict | None:
    """Returns None unless the call is larger than such slices, and they cover each of its gradients."""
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
        return _merged([_judged(capture, part) for part in parts])
    except Unsupported:  # random draws can be replayed only whole
        return None


def _screened(capture: Capture, whole: Slice) -> Verdict:
    # Slices save the host time. A device can afford the whole call.
    screen = None if prefers_device(*call_of(capture, whole)) else _on_slices(capture, whole, SLICE_ELEMENTS)
    if screen and screen.status == "pass":
        return screen
    verdict = _judged(capture, whole)
    return screen if screen and screen.route == "differences" and verdict.status == "skip" else verdict


def verdict_on(capture: Capture, memory: int, *, screen: bool = True) -> Verdict:
    """Judges a capture. Call it inside `isolated`."""
    invocation, first = capture.call, capture.slices[0]
    is_unbounded = invocation.kind != "torch" or (invocation.name in COMPOSITES and not _is_plain_rnn(invocation))
    try:
        with ReplayGuard(memory) if is_unbounded else nullcontext():
            if first.axis is None:
                return _screened(capture, first) if screen else _judged(capture, first)
            parts = [part for part in capture.slices if part.gradients] or [first]
            left = [name for name in capture.differentiated if not any(part.judges(name) for part in parts)]
            note = "too big for the memory limit, so judged on slices"
            note += f", which leave out the gradient of {', '.join(left)}" if left else ""
            return _merged([_judged(capture, part) for part in parts]).noting(note)
    except (Unsupported, Refused) as error:
        return Verdict("skip", message=str(error))


def _rerun(capture: Capture) -> None:
    """Replaces the captured results by those of a new run, in which new memory holds NaN."""
    for part in capture.slices:
        run = call_of(capture, part)[0].run()
        part.outputs = {name: run.outputs[name].cpu() for name in part.outputs}
        part.gradients = {name: run.gradients[name].to("cpu", real.dtype) for name, real in part.gradients.items()}


def _got_only_zeros(capture: Capture) -> bool:
    """Returns whether every grad_output was zeros, which shows nothing of a kernel's arithmetic."""
    grad_outputs = [tensor for part in capture.slices for tensor in part.grad_outputs.values() if tensor.numel()]
    return bool(capture.differentiated and grad_outputs) and not any(tensor.any() for tensor in grad_outputs)


def _is_whole_torch_call(capture: Capture) -> bool:
    return capture.call.kind == "torch" and not capture.slices[0].axis


def _reads_new_memory(capture: Capture) -> bool:
    """Returns whether a gradient changes when new memory holds NaN. In training it is often zeros by chance."""
    if not (capture.differentiated and _is_whole_torch_call(capture)):
        return False
    call, observed = call_of(capture, capture.slices[0])
    again = call.run().gradients
    return any(nonfinite_kind(again[name]) > nonfinite_kind(real) for name, real in observed.gradients.items())


def _fallbacks(capture: Capture) -> tuple[str, ...]:
    """Returns the ops of a call that run on the CPU in place of its device, which only another run can show."""
    if backend_of(capture.call.device).fallback_sign is None:
        return ()
    return tuple(dict.fromkeys(op for part in capture.slices for op in call_of(capture, part)[0].run().fell_back))


def skip_reason(capture: Capture, scaled: bool) -> str:
    """Says why these values are not worth judging, if so. Under a GradScaler, gradients overflow now and then."""
    grad_outputs = [grad_output for part in capture.slices for grad_output in part.grad_outputs.values()]
    gradients = [gradient for part in capture.slices for gradient in part.gradients.values()]
    if any(nonfinite_kind(tensor) == NonFinite.NAN for part in capture.slices for tensor in part.inputs.values()):
        return "its inputs held NaN"
    if any(map(nonfinite_kind, grad_outputs)) or (scaled and any(map(nonfinite_kind, gradients))):
        return "the gradient that reached it was not finite"
    if not _is_whole_torch_call(capture) and _got_only_zeros(capture) and not any(g.any() for g in gradients):
        return "the gradient that reached it was all zeros"
    return ""


def advice(capture: Capture, save_tensors: bool) -> dict[str, Any]:
    """Returns what a finding needs beside its verdict: the patch that cures it, and the call, for a reproducer."""
    invocation, found = capture.call, dict[str, Any]()
    if not _is_whole_torch_call(capture):
        return found
    call, observed = call_of(capture, capture.slices[0])
    if invocation.name in OVERRIDES and is_cured(call, invocation.name):
        found |= {"control": "pass", "cure": invocation.name}
    is_op = hasattr(invocation.fn, "overloads") or hasattr(invocation.fn, "tags")
    if function := f"torch.ops.{invocation.fn}" if is_op else torch.overrides.resolve_name(invocation.fn):
        path = store.FOLDER / f"tensors-{uuid4().hex[:12]}.pt" if save_tensors else None
        with suppress(OSError, RuntimeError):  # a disk that refuses must not cost the finding
            if path:
                store.FOLDER.mkdir(exist_ok=True)
            arguments = invocation.arguments(call.inputs)
            found["call"] = describe(function, *arguments, call.inputs, observed.grad_outputs, path, call.autocast)
    return found


def check(capture: Capture, settings: Settings) -> dict[str, Any]:
    """Returns the fields of a result. Where the captured values alone can show nothing, it runs the call again."""

    def again(why: str) -> Verdict:
        _rerun(capture)
        return verdict_on(capture, settings.half_memory).noting(why)

    with isolated(capture.call.device):
        verdict = verdict_on(capture, settings.half_memory)
        if verdict.status == "skip" and (plain := _without_dropout(capture.call)):
            capture.call = plain
            verdict = again("its dropout mask cannot be seen, so it was run again and judged without dropout")
        if verdict.status == "pass" and _got_only_zeros(capture):
            for part in capture.slices:
                part.grad_outputs = {name: drawn_grad_output(name, zeros) for name, zeros in part.grad_outputs.items()}
            verdict = again("only zeros reached it in the backward pass, so it was run again with a drawn gradient")
        elif verdict.status == "pass" and _reads_new_memory(capture):
            verdict = again("it was right on this step, and wrong when it was run again with NaN in new memory")
        if verdict.status != "skip":
            verdict = verdict.after_fallback(_fallbacks(capture))
        return verdict.fields() | (advice(capture, settings.save_tensors) if verdict.status in FINDINGS else {})
