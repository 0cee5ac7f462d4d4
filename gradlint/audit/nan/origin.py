"""The call that first made a NaN or an Inf, and whether its kernel or the model is to blame."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from gradlint.audit import opaque
from gradlint.audit.capture.copies import Capture
from gradlint.audit.capture.piece import call_of
from gradlint.audit.capture.tensors import NonFinite, nonfinite_kind
from gradlint.audit.coverage.call_site import CallSite
from gradlint.audit.judge import advice, verdict_on_whole
from gradlint.audit.nan.advice import op_advice
from gradlint.audit.settings import Settings
from gradlint.call.isolation import isolated
from gradlint.call.source_location import Location
from gradlint.oracle.judge import OUT_OF_RANGE
from gradlint.oracle.reference.runs import reference_for
from gradlint.results import Cause


@dataclass(eq=False)
class Origin:
    site: CallSite
    location: Location
    step: int
    # This names the tensor in a message: "its result", or "the gradient of" an input.
    tensor: str
    made: NonFinite
    # This is the worst that went into the call: the Inf of a mask, or a NaN that came from outside.
    given: NonFinite
    capture: Capture | None = None
    # For a NaN that came from outside, these complete "which came", and say what to do.
    carrier: str = "with the data or weights"
    advice: str = ""

    def _blame(self, settings: Settings) -> dict[str, Any]:
        """Tells the kernel's fault from the model's by the exact result. Only the kernel's fault has a status."""
        unknown = "whether the exact result is finite is not known"
        if self.capture is None:
            return {"cause": Cause.NON_FINITE_VALUE, "message": f"{unknown}, since its inputs could not be kept"}
        if opaque.is_opaque(self.capture.call):
            verdict = opaque.verdict_on(self.capture, settings)
        else:
            verdict = verdict_on_whole(self.capture, settings.half_memory)
        if any(tensor.nan or tensor.inf for tensor in (*verdict.gradients, *verdict.outputs)):
            message = f"{verdict.message}, so the kernel is at fault"
            return verdict.fields() | {"message": message} | advice(self.capture, verdict.cause, settings)
        if verdict.message == OUT_OF_RANGE:
            return {"cause": Cause.OUT_OF_RANGE, "message": f"{OUT_OF_RANGE}, so the kernel is not at fault"}
        if not verdict.route:
            return {"cause": Cause.NON_FINITE_VALUE, "message": f"{unknown}, since {verdict.message}"}
        if not verdict.reference_device:
            return {"cause": Cause.NON_FINITE_VALUE, "message": f"{unknown}, since it has no float64 run"}
        with opaque.guarded(self.capture.call):
            call, observed = call_of(self.capture)
            exact = reference_for(replace(call, formula=opaque.formula_of(self.capture, settings)), observed).exact
        tensors = (exact.gradients if self.capture.gradients else exact.outputs).values()
        if any(map(nonfinite_kind, tensors)):
            message = "the exact result is not finite either, so it comes from the model's maths, not from the kernel"
            return {"cause": Cause.NON_FINITE_MATHS, "message": message}
        peak = max(float(tensor.abs().max()) for tensor in tensors if tensor.numel())
        message = (
            f"the exact result reaches {peak:.3g}, past the range of {self.site.dtype}, so the kernel is not at fault"
        )
        return {"cause": Cause.OUT_OF_RANGE, "message": message}

    def explain(self, settings: Settings) -> dict[str, Any]:
        """Returns the fields of a finding. They have a status only if the kernel is at fault."""
        if self.given == NonFinite.NAN:
            message = f"on step {self.step} it is the first op to be given a NaN, which came {self.carrier}"
            return {"cause": Cause.NON_FINITE_INPUT, "message": message}
        with isolated(self.capture.call.device if self.capture else None):
            fields = self._blame(settings)
        made = f"{'NaN' if self.made == NonFinite.NAN else 'Inf'} in {self.tensor}"
        made += " from inputs that hold Inf" if self.given else " from finite inputs"
        return fields | {"message": f"on step {self.step} it made the first {made}; {fields['message']}"}

    def advice_for(self, cause: str | None) -> str:
        return self.advice or op_advice(self.site.op, self.site.dtype, cause)
