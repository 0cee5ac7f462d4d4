"""Judges the calls whose code gradlint does not know: custom Functions and compiled graphs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gradlint.audit.capture.copies import TOO_BIG, Capture, MemoryLimit
from gradlint.audit.capture.invocation import Invocation
from gradlint.audit.capture.piece import call_of
from gradlint.audit.large.route import fits_whole
from gradlint.audit.settings import Settings
from gradlint.call.isolation import Refused, ReplayGuard, isolated
from gradlint.call.replay import Named
from gradlint.device.generators import GeneratorStates
from gradlint.errors import Unsupported
from gradlint.oracle.judge import Verdict, judge
from gradlint.results import Cause


def is_opaque(call: Invocation) -> bool:
    return call.kind != "torch"


def capture_for(
    call: Invocation, inputs: Named, like_outputs: Named, memory: MemoryLimit, generators: GeneratorStates | None
) -> Capture:
    """Raises Unsupported if the call can never be captured, and NoRoom if it cannot be now."""
    return Capture(call, inputs, like_outputs, memory, generators)


def verdict_on(capture: Capture, settings: Settings) -> Verdict:
    """Judges a capture. Call it inside `isolated`."""
    if not fits_whole(capture, settings.half_memory):
        return Verdict("skip", message=TOO_BIG)
    try:
        with ReplayGuard(settings.half_memory):
            verdict = judge(*call_of(capture))
    except (Unsupported, Refused) as error:
        return Verdict("skip", message=str(error))
    if verdict.cause != Cause.STRAIGHT_THROUGH:
        return verdict
    meant = f"if that is meant, pass --ignore {capture.call.name}"
    gradients = [g.model_copy(update={"status": "warn"}) if g.status == "fail" else g for g in verdict.gradients]
    return replace(verdict, status="warn", message=f"{verdict.message}; {meant}", gradients=tuple(gradients))


def check(capture: Capture, settings: Settings) -> dict[str, Any]:
    """Returns the fields of a result."""
    with isolated(capture.call.device):
        return verdict_on(capture, settings).fields()
