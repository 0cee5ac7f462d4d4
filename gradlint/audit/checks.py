"""From a capture to the fields of a result, going on where its values alone can show nothing."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gradlint.audit.advice import advice
from gradlint.audit.capture.copies import Capture
from gradlint.audit.capture.tensors import NonFinite, nonfinite_kind
from gradlint.audit.judging import verdict_on
from gradlint.audit.rerun import draw_grad_outputs, drop_dropout
from gradlint.audit.settings import Settings
from gradlint.call.isolation import apart
from gradlint.results import FINDINGS

_DRAWN = "only zeros reached it in the backward pass, so it was run again with a drawn gradient"
_NO_DROPOUT = "its dropout mask cannot be seen, so it was run again and judged without dropout"


def _is_idle(capture: Capture) -> bool:
    """Zeros in and zeros out say nothing of a kernel's arithmetic."""
    grad_outputs = [
        grad_output for part in capture.slices for grad_output in part.grad_outputs.values() if grad_output.numel()
    ]
    return bool(capture.differentiated and grad_outputs) and not any(grad_output.any() for grad_output in grad_outputs)


def _normalises_constants(capture: Capture) -> bool:
    """As on a dummy batch of zeros. Each channel's result is then its mean's roundoff over sqrt(eps), in any kernel."""
    call, values = capture.call, capture.slices[0].inputs.get("input")
    if call.kind != "torch" or call.name not in ("batch_norm", "instance_norm") or values is None:
        return False
    channels = values.transpose(0, 1).flatten(1)
    own_statistics = call.given.get("training") or call.given.get("use_input_stats")
    return bool(own_statistics and (channels == channels[:, :1]).all())


def skip_reason(capture: Capture, scaled: bool) -> str:
    """Why these values are not worth judging. Under a GradScaler, gradients are meant to overflow now and then."""
    grad_outputs = [grad_output for part in capture.slices for grad_output in part.grad_outputs.values()]
    gradients = [gradient for part in capture.slices for gradient in part.gradients.values()]
    if any(nonfinite_kind(tensor) == NonFinite.NAN for part in capture.slices for tensor in part.inputs.values()):
        return "its inputs held NaN"
    if any(map(nonfinite_kind, grad_outputs)) or (scaled and any(map(nonfinite_kind, gradients))):
        return "the gradient that reached it was not finite"
    repeatable = capture.call.kind == "torch" and not capture.slices[0].axis
    if not repeatable and _is_idle(capture) and not any(gradient.any() for gradient in gradients):
        return "the gradient that reached it was all zeros"
    return ""


def check(capture: Capture, settings: Settings) -> dict[str, Any]:
    with apart(capture.call.device):
        verdict = verdict_on(capture, settings.half_memory)
        if verdict.status == "skip" and drop_dropout(capture):
            verdict = replace(verdict_on(capture, settings.half_memory), note=_NO_DROPOUT)
        if verdict.status == "pass" and _is_idle(capture):
            draw_grad_outputs(capture)
            verdict = replace(verdict_on(capture, settings.half_memory), note=_DRAWN)
        if verdict.status in FINDINGS and _normalises_constants(capture):
            return {"status": "skip", "message": "each channel of its input was constant, so its result is roundoff"}
        return verdict.fields() | (advice(capture, settings.save_tensors) if verdict.status in FINDINGS else {})
