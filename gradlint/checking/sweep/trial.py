"""Runs one case of a sweep on the user's function, in this process."""

from __future__ import annotations

import re
import time
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradlint.call import draws
from gradlint.call.binding import BoundFunction
from gradlint.call.call import Call
from gradlint.call.layouts import draw_values, lay_out
from gradlint.call.replay import Named
from gradlint.call.tensors import drawn_grad_output, generator_for
from gradlint.call.workload import Input, Workload
from gradlint.checking.sweep import special
from gradlint.checking.sweep.example import Example, Lengths
from gradlint.checking.verdict import GradOutputs, Subject, call_on, judged
from gradlint.device.refusals import is_device_fault
from gradlint.errors import Unsupported, first_line
from gradlint.oracle.higher_order import JUDGES
from gradlint.oracle.higher_order.second_order import IF_NOT_MEANT
from gradlint.oracle.judge import Verdict
from gradlint.oracle.tracing import trace
from gradlint.probes import Probe
from gradlint.results import Case, Cause, Result
from gradlint.scan.axes.rewrite import rewritten

_REFUSED = "it refuses these inputs"
# A value hardly fits its dtype once it passes the largest one to this power.
_NEARLY_ALL_OF_THE_RANGE = 0.9


class _DeclaredGradOutputs(GradOutputs):
    """The grad_output that a workload declares, for the outputs that take part in the example's backward pass."""

    def __init__(self, declared: Input, names: frozenset[str]) -> None:
        super().__init__(None)
        self._declared, self._names = declared, names

    def drawn(self, name: str, output: Tensor) -> Tensor | None:
        if name not in self._names:
            return None
        if self._declared.layout == "constant" and self._declared.draw is draws.normal:
            # Like the 1 of `y.sum()`, this adds up exactly. Most constants make a long float32 sum drift in any kernel.
            values = torch.full_like(output, 0.5)
        elif self._declared.draw is draws.normal:
            values = drawn_grad_output(name, output)
        else:
            values = draw_values(f"grad_{name}", tuple(output.shape), self._declared.draw, output.dtype, 0)
        if not values.isfinite().all():
            raise Unsupported(f"its {name} is {output.dtype}, which cannot hold a grad_output this large")
        return lay_out(values, self._declared.layout, output.device)


def _without_figures(reason: str) -> str:
    """Makes one reason of the skips of many cases, which differ in an error or in the sizes that were refused."""
    if reason.startswith(_REFUSED):
        return re.sub(r"(?<![\w.])\d+", "N", reason)
    return re.sub(r"\S+% off", "off", reason)


def _leaves_its_range(call: Call, verdict: Verdict) -> bool:
    """Returns whether an overflow follows from values that the sweep chose, at which the result itself hardly fits."""
    if not any(found.nan or found.inf for found in verdict.gradients):
        return False
    if any(output.status == "skip" and output.excess is None for output in verdict.outputs):
        return True
    outputs = (output for output in call.forward({}).values() if output.numel() and output.isfinite().all())
    return any(output.abs().max() > torch.finfo(output.dtype).max ** _NEARLY_ALL_OF_THE_RANGE for output in outputs)


@dataclass(frozen=True)
class Trials:
    """Judges the user's function on inputs that are made from its example."""

    subject: Subject
    bound: BoundFunction
    example: Example
    # The outputs that had a grad_output in the example.
    outputs: frozenset[str]
    # The user has named that axis. Otherwise a backward that cannot be differentiated only lacks support for it.
    wants_second_order: bool

    def _tensor(self, name: str, declared: Input | None, lengths: Lengths, dtype: str | None) -> Tensor:
        original, layout = self.example.tensors[name], declared.layout if declared else "dense"
        if declared is None or declared.draw in (draws.normal, self.example.values):
            values = self.example.values(name, lengths, generator_for(f"sweep {name}"))
        else:
            values = draw_values(name, declared.shape, declared.draw, original.dtype, 0).to(original.device)
        if dtype and (declared is None or declared.dtype is None) and values.is_floating_point():
            values = values.to(getattr(torch, dtype))
        laid_out = (
            self.example.in_own_order(name, values) if layout == "dense" else lay_out(values, layout, values.device)
        )
        return laid_out.requires_grad_(declared.grad if declared else original.requires_grad)

    def _tensors(self, workload: Workload, dtype: str | None) -> Named:
        lengths = workload.options["lengths"]
        return {name: self._tensor(name, workload.inputs.get(name), lengths, dtype) for name in self.example.tensors}

    def refuses(self, lengths: Lengths) -> bool:
        """Returns whether the function raises at these sizes."""
        tensors = {name: self._tensor(name, None, lengths, None) for name in self.example.tensors}
        with call_on(self.subject, self.bound, tensors, GradOutputs(None)) as call:
            try:
                # A traced run is safe from a kernel that overruns its results, but not every function can be traced.
                return not (trace(replace(call, guards_allocations=True)).run or call.run())
            except Exception:
                return True

    def _verdict(self, probe: Probe, case: Case) -> Verdict:
        workload = rewritten(probe, {axis: level for axis, level in case.axes.items() if axis != special.AXIS})
        dtype = None if case.dtype == probe.dtypes[0] else case.dtype
        tensors, grad_outputs = self._tensors(workload, dtype), _DeclaredGradOutputs(workload.grad_output, self.outputs)
        if special.AXIS in case.axes:
            special.move_to(case.axes[special.AXIS], tensors)
        with call_on(self.subject, self.bound, tensors, grad_outputs) as call:
            if axis := next((axis for axis in JUDGES if axis in case.axes), None):
                # A special point may be a kink, where the reference and the function may take different sides.
                formula = None if special.AXIS in case.axes else call.formula
                unwatched = replace(call, watches_writes=False, formula=formula)
                return JUDGES[axis](unwatched, unwatched.run())
            if workload.earlier:
                earlier = replace(call, inputs=self._tensors(workload.earlier, dtype), grad_output=GradOutputs(None))
                if (guarded := trace(replace(earlier, guards_allocations=True)).run) and guarded.overruns:
                    return Verdict("skip").after_writes(guarded.overruns)
                call = replace(call, earlier=earlier)
            verdict = judged(call, workload.repeats)
            if _leaves_its_range(call, verdict):
                return Verdict(
                    "skip", message="at these values its exact result hardly fits the dtype, or is not finite"
                )
        return verdict

    def result(self, probe: type[Probe], case: Case) -> Result:
        """Never raises for what the function does: that is a `skip`, or an `error` if the device itself has faulted."""
        started = time.perf_counter()
        try:
            verdict = self._verdict(probe(**case.params, target=case.target, dtype=case.dtype), case)
        except Unsupported as reason:
            verdict = Verdict("skip", message=str(reason))
        except Exception as error:
            if is_device_fault(error):
                verdict = Verdict("error", Cause.CRASHED, first_line(error))
            else:
                verdict = Verdict("skip", message=f"{_REFUSED} ({first_line(error)})")
        if verdict.status == "warn" and verdict.message.endswith(IF_NOT_MEANT) and not self.wants_second_order:
            verdict = Verdict("skip", message=f"its second derivative is silently lost. {IF_NOT_MEANT}")
        if verdict.status == "skip":
            verdict = replace(verdict, message=_without_figures(verdict.message))
        return Result(**dict(case), **verdict.fields(), seconds=time.perf_counter() - started)
