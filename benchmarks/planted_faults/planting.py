"""Runs one case as a scan does, spoils one of its tensors, and asks the oracle whether that is a finding."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from gradlint.call.call import Call, Run
from gradlint.call.replay import named_tensors
from gradlint.call.workload import Workload
from gradlint.errors import Unsupported
from gradlint.oracle.judge import judge
from gradlint.oracle.reference.runs import Reference, following_real_run, reference_for
from gradlint.results import FINDINGS, Case
from gradlint.scan.axes.rewrite import rewritten
from gradlint.scan.cases import probe_of
from gradlint.scan.run_case import _plainly
from gradlint.scan.workload_call import Values

CPU = torch.device("cpu")


def _correctly_rounded(formula: Callable[..., Any], case_dtype: torch.dtype, /, **arguments: Any) -> dict[str, Tensor]:
    """Stands in for a kernel that cannot run here: it works in float32 and rounds once."""
    for name, value in arguments.items():
        if isinstance(value, Tensor) and value.is_floating_point():
            arguments[name] = value.float()
    with torch.autocast("cpu", enabled=False):
        return {name: output.to(case_dtype) for name, output in named_tensors(formula(**arguments)).items()}


class Planting:
    """A case and its sound run. With `stands_in`, the probe's formula takes the place of the kernel."""

    def __init__(self, case: Case, stands_in: bool = False) -> None:
        self.case, self.stands_in = case, stands_in
        self._values = Values(getattr(torch, case.dtype), case.seed, CPU)
        self.workload = rewritten(probe_of(case), case.axes)
        self.call = self.call_of(self.workload)
        self.run = self.call.run()

    def call_of(self, workload: Workload) -> Call:
        workload = replace(workload, earlier=None)
        if self.stands_in:
            formula = workload.reference or workload.fixed or workload.fn
            kernel = partial(_correctly_rounded, formula, getattr(torch, self.case.dtype))
            workload = replace(workload, fn=kernel, prepare=None)
        call = self._values.call(workload)
        return replace(call, context=partial(workload.prepare, CPU)) if workload.prepare else call

    @cached_property
    def reference(self) -> Reference:
        """The reference as the oracle has it once a tensor has missed its floor, so that it is made only once."""
        plain = self._values.call(_plainly(self.workload, probe_of(self.case).workload()))
        reference = reference_for(replace(plain, ranks=self.case.ranks), self.run, self.call)
        return reference if self.stands_in else following_real_run(reference, self.call, self.run)

    @cached_property
    def _judged_call(self) -> Call:
        return replace(self.call, may_rerun=False)

    def _is_finding(self, run: Run) -> bool:
        try:
            return judge(self._judged_call, run, self.reference, explain=False).status in FINDINGS
        except Unsupported:
            return False

    @cached_property
    def _is_sound(self) -> bool:
        return not self._is_finding(self.run)

    def catches(self, part: str, name: str, spoiled: Tensor) -> bool:
        """Whether the case is no finding as it is, and is one with `spoiled` in place of one of its tensors."""
        if torch.equal(spoiled, getattr(self.run, part)[name]) or not self._is_sound:
            return False
        # The oracle grades each tensor by itself, so the gradients that are sound need not be graded again.
        if part == "gradients":
            return self._is_finding(replace(self.run, outputs={}, gradients={name: spoiled}))
        return self._is_finding(replace(self.run, outputs=self.run.outputs | {name: spoiled}, gradients={}))
