"""Audits real architectures: coverage, findings, unchanged results, and faults planted in each backward kernel.

python -m benchmarks.audit [--models M ...] [--precisions P ...] [--loops L ...] [--no-faults]
"""

from __future__ import annotations

import argparse
import copy
import sys
from contextlib import nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import gradlint
from benchmarks.audit_faults import backward_kernels, planted
from benchmarks.audit_models import LOOPS, MODELS, PRECISIONS, build
from gradlint.report.display import Report
from gradlint.results import Result

STEPS = 2
# The model, the precision and the loop.
Setup = tuple[str, str, str]


def train(setup: Setup, steps: int, watched: bool) -> tuple[nn.Module, Any]:
    model, batch = build(*setup[:2])
    with gradlint.watch(save=False) if watched else nullcontext() as watcher:
        LOOPS[setup[2]](model, batch, setup[1], steps)
    return model, watcher and watcher.report


def unchanged_share(setup: Setup) -> float:
    """The largest share of a parameter's elements that the first steps leave as they were."""
    pairs = zip(build(*setup[:2])[0].parameters(), train(setup, STEPS, False)[0].parameters(), strict=True)
    return max(float((old == new).float().mean()) for old, new in pairs if old.dtype == torch.bfloat16)


def module_error(setup: Setup, finding: Result) -> float:
    """The error of the module's worst parameter gradient, against a float64 copy of it on the same tensors."""
    model, batch = build(*setup[:2])
    module, errors = model.get_submodule(finding.module or ""), []

    def compare(twin: nn.Module, values: Tensor, grad_output: Tensor) -> None:
        def note(exact: Tensor, got: Tensor) -> None:
            errors.append(float((got - exact).norm() / exact.norm()))

        with torch.enable_grad():
            exact = torch.autograd.grad(twin(values), list(twin.parameters()), grad_output.double())
        for param, gradient in zip(module.parameters(), exact, strict=True):
            param.register_hook(partial(note, gradient))

    def on_forward(_: nn.Module, inputs: Any, output: Tensor) -> None:
        handle.remove()
        values = inputs[0].detach()
        twin = copy.deepcopy(module).double()
        output.register_hook(partial(compare, twin, values.double() if values.is_floating_point() else values))

    handle = module.register_forward_hook(on_forward)
    LOOPS[setup[2]](model, batch, setup[1], 1)
    return max(errors)


def confirmed(setup: Setup, finding: Result) -> bool:
    if "weight decay" in finding.message:
        # AdamW's default decay, at this learning rate, multiplies each weight by this.
        return bool(torch.tensor(1.99, dtype=torch.bfloat16) * (1 - 1e-4 * 0.01) == 1.99)
    if finding.cause == "lost updates":
        share = unchanged_share(setup)
        print(f"    lost updates: without gradlint, {share:.0%} of one parameter is unchanged after {STEPS} steps")
        return share > 0.5
    claimed, found = max(tensor.error or 0 for tensor in finding.gradients), module_error(setup, finding)
    print(f"    {finding.op} in {finding.module}: {claimed:.1%} off; a float64 copy of the module says {found:.1%}")
    return abs(found / claimed - 1) < 0.25


def sound(setup: Setup) -> tuple[Report, bool]:
    watched, report = train(setup, STEPS, True)
    weights = zip(watched.state_dict().values(), train(setup, STEPS, False)[0].state_dict().values(), strict=True)
    same = all(torch.equal(ours, theirs) for ours, theirs in weights)
    checked, calls = report.coverage.backward_checked, report.coverage.backward_calls
    print(f"{' '.join(setup)}: {checked} of {calls} backward calls, {len(report.findings)} findings, same bits: {same}")
    explained = all(setup[1] != "float32" and confirmed(setup, finding) for finding in report.findings)
    return report, same and checked >= 0.95 * calls and explained


def faulty(setup: Setup, before: Report) -> list[bool]:
    model, batch = build(*setup[:2])
    kernels = backward_kernels(model, partial(LOOPS[setup[2]], model, batch, setup[1], 1))
    known, outcomes = {(finding.op, finding.cause) for finding in before.findings}, []
    for (op, sites), in_float64 in product(kernels.items(), (False, True)):
        with planted(op, in_float64):
            findings = train(setup, 1, True)[1].findings
        # Where the kernel was already wrong, the fault has to show as a gradient that was right before.
        wrong = {(f.id, c.name) for f in before.findings for c in f.gradients if c.status != "pass"}
        new = [
            finding
            for finding in findings
            if (finding.op, finding.cause) not in known
            or any(c.status != "pass" and (finding.id, c.name) not in wrong for c in finding.gradients)
        ]
        stray = [f for f in new if (f.module, Path(f.source or "").name) not in sites]
        outcomes.append(bool(new) and not stray)
        if not outcomes[-1]:
            found = [(f.op, f.module, f.source, f.message) for f in stray] or "nothing"
            print(f"    MISSED {op}{' shared by float64' * in_float64}: {found}")
    print(
        f"    {sum(outcomes)} of {len(outcomes)} planted faults were the only new finding, at a right module and line"
    )
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, choices in (("models", list(MODELS)), ("precisions", PRECISIONS), ("loops", list(LOOPS))):
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices)
    parser.add_argument("--no-faults", action="store_true")
    given = parser.parse_args()
    met, faults = [], []
    for setup in product(given.models, given.precisions, given.loops):
        report, fine = sound(setup)
        met.append(fine)
        faults += [] if given.no_faults else faulty(setup, report)
    print(f"{sum(met)} of {len(met)} sound runs met every goal; {sum(faults)} of {len(faults)} faults were pinned")
    return not all(met + faults)


if __name__ == "__main__":
    sys.exit(main())
