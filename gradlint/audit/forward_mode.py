"""Judges a call that carried a tangent: that tangent, and the gradients that went through the call.

A tangent is made inside the op, out of the hooks' sight. So the call is run again on the same values and device, along
a drawn direction, and that run is judged.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import replace
from enum import Enum
from functools import partial
from typing import Any

from gradlint.audit import judge, opaque
from gradlint.audit.capture.copies import TOO_BIG, Capture
from gradlint.audit.capture.piece import call_of
from gradlint.audit.large.route import fits_whole
from gradlint.audit.opaque.judge import formula_of, guarded
from gradlint.audit.settings import Settings
from gradlint.call.call import Call, Run
from gradlint.call.isolation import Refused, isolated
from gradlint.call.tensors import drawn_grad_output
from gradlint.errors import InputError, Unsupported
from gradlint.oracle.higher_order import judge_forward_mode, judge_reverse_over_forward
from gradlint.oracle.judge import Verdict

_RERUN = "it was run again on the same inputs, with drawn tangents and gradients"


class Part(Enum):
    """What is judged of a call. Each part has a site of its own, whose name ends with this value."""

    TANGENT = " (tangent)"
    GRADIENT = ""
    GRADIENT_OF_TANGENT = " (gradient of its tangent)"


def _call(capture: Capture, trained: Collection[str]) -> Call:
    inputs = {name: tensor.detach().requires_grad_(name in trained) for name, tensor in capture.inputs.items()}
    return replace(call_of(capture)[0], inputs=inputs, grad_output=drawn_grad_output, may_rerun=True)


def _verdict(capture: Capture, settings: Settings, trained: Collection[str], judge_it: Callable[..., Any]) -> Any:
    """Returns `judge_it(call, run)` for a new first-order run, or a skip."""
    if not fits_whole(capture, settings.half_memory // 2):
        return Verdict("skip", message=TOO_BIG)
    try:
        with isolated(capture.call.device):
            call = replace(_call(capture, trained), formula=formula_of(capture, settings))
            with guarded(capture.call) if opaque.is_opaque(capture.call) else nullcontext():
                return judge_it(call, call.run())
    except (Unsupported, Refused, InputError) as error:
        return Verdict("skip", message=str(error))


def _gradient_fields(capture: Capture, settings: Settings, trained: Collection[str]) -> dict[str, Any]:
    """Judges a new backward pass as the audit judges any other."""
    rerun = capture.for_another_pass()

    def keep(call: Call, run: Run) -> None:
        rerun.add_outputs(run.outputs)
        for name, grad_output in run.grad_outputs.items():
            rerun.add_grad_output(name, grad_output)
        for name, gradient in run.gradients.items():
            rerun.add_gradient(name, gradient)

    if skip := _verdict(capture, settings, trained, keep):
        return dict(skip.fields())
    return (opaque.check if opaque.is_opaque(capture.call) else judge.check)(rerun, settings)


def check(
    capture: Capture, part: Part, moving: Collection[str], trained: Collection[str], settings: Settings
) -> dict[str, Any]:
    """Returns the fields of a result. The inputs in `moving` had tangents, and those in `trained` required grad."""
    if part is Part.GRADIENT:
        fields = _gradient_fields(capture, settings, trained)
    elif part is Part.TANGENT:
        fields = _verdict(capture, settings, moving, judge_forward_mode).fields()
    else:
        judge_it = partial(judge_reverse_over_forward, moving=moving)
        fields = _verdict(capture, settings, {*moving, *trained}, judge_it).fields()
    return fields | {"note": "; ".join(filter(None, (fields["note"], _RERUN)))}
