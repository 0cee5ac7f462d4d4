"""From a case to its result, in this process."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from gradlint import faults, native
from gradlint.call.workload import Workload
from gradlint.device.environment import supported_dtype
from gradlint.errors import Unsupported, first_line
from gradlint.oracle import Reference, Run, Verdict, judge
from gradlint.results import FINDINGS, STATUSES, Case, Result
from gradlint.scan.axes.rewrite import rewritten
from gradlint.scan.axes.sizes import LARGEST_CASE
from gradlint.scan.cases import probe_of, reference_key
from gradlint.scan.workload_call import Trial, threads

# How torch says that it has no kernel for a dtype, a device or a mix of them.
_NOT_IMPLEMENTED = re.compile(
    r"not implemented (for|on) |is not (currently |yet )?(implemented|supported) (for|on|by|in) |No available kernel"
    r"|Could not run '|unsafe to autocast|does not have a deterministic implementation"
    r"|[Uu]nsupported (d|data |scalar )?type"
    r"|(does not|doesn't|only) supports? .*(Half|[Bb][Ff]loat16|[Ff]loat16|[Ff]loat32|bf16|devices?)"
)
_DEVICE_FAULT = re.compile(r"(CUDA|HIP|XPU) error")


@dataclass
class _Shared:
    """What consecutive cases with the same values have in common."""

    key: tuple[str, torch.device, int]
    trial: Trial
    reference: Reference | None = None
    control: Verdict | None = None


_latest: list[_Shared] = []


def _shared(case: Case, device: torch.device) -> _Shared:
    key = (reference_key(case), device, torch.get_num_threads())
    if not _latest or _latest[0].key != key:
        _latest[:] = [_Shared(key, Trial(getattr(torch, case.dtype), case.seed, device))]
    return _latest[0]


def _same(first: Run, second: Run) -> bool:
    pairs = [(first.outputs, second.outputs), (first.gradients, second.gradients)]
    return all(torch.equal(tensor, other[name]) for tensors, other in pairs for name, tensor in tensors.items())


def _judged(case: Case, device: torch.device) -> dict[str, Any]:
    if not supported_dtype(device, case.dtype):
        raise Unsupported(f"{device.type} has no {case.dtype}")
    probe = probe_of(case)
    plain, workload = probe.workload(), rewritten(probe, case.axes)
    if case.fault:
        workload = faults.simulated(case, workload)
    shared = _shared(case, device)
    trial = shared.trial
    runs = [trial.run(workload) for _ in range(workload.repeats)]
    note = trial.note
    if case.ranks > 1 and torch.distributed.get_rank() != 0:
        return {"status": "pass"}  # it ran to the end; rank 0 judges what the ranks computed

    # Draws depend on layout, so a reference that replays some serves one case only.
    if shared.reference is None or shared.reference.tape is not None:
        shared.reference = trial.reference(plain, workload, runs[0])
    reference = shared.reference
    # The other ranks have gone on, so nothing can be run again.
    experiments = trial.experiments(workload) if case.ranks == 1 else {}

    def verdict_on(run: Run, *, explain: bool = False) -> Verdict:
        # Other workers use the other cores, and waking a thread for each small op costs more than it saves.
        with threads(1 if workload.elements <= LARGEST_CASE else trial.threads):
            return judge(run, reference, experiments if explain else None, step=plain.step, forward=plain.outputs)

    distinct = [run for run in runs if run is runs[0] or not _same(run, runs[0])]
    verdicts = [verdict_on(run, explain=True) for run in distinct]
    verdict = min(verdicts, key=lambda each: STATUSES.index(each.status))
    if verdict.status in FINDINGS and not plain.step and any(each.status == "pass" for each in verdicts):
        verdict = replace(verdict, cause="varies between runs")
    fields, notes = verdict.fields(), [note, verdict.note]

    if plain.fixed is not None:
        if shared.control is None:
            shared.control = _control(plain, workload, trial, verdict_on)
        fields |= _beside(verdict, shared.control)
        if not shared.control.gradients + shared.control.outputs:
            notes.append(f"the fixed kernel did not run beside it: {shared.control.message}")
        # A control that ran on host copies says nothing about the device.
        fields["control"] = shared.control.status if native.on_device(device) else None
    if verdict.status in FINDINGS and probe.cure and not case.fault and case.ranks == 1:
        fields["cure"] = _cure(probe.cure, workload, trial, verdict_on)
    return fields | {"note": "; ".join(filter(None, notes))}


def _control(plain: Workload, workload: Workload, trial: Trial, verdict_on: Callable[[Run], Verdict]) -> Verdict:
    """The fixed kernel on the same values, dtype and device. If it cannot run, the verdict on torch stands."""
    inputs = {name: replace(declared, grad=plain.inputs[name].grad) for name, declared in workload.inputs.items()}
    same = {"inputs": inputs, "grad_output": workload.grad_output, "summed": workload.summed}
    control = replace(plain, fn=plain.fixed, prepare=None, **same)  # type: ignore[arg-type]
    try:
        return verdict_on(trial.run(control))
    except Exception as error:
        return Verdict("skip", message=first_line(error))


def _beside(verdict: Verdict, control: Verdict) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for part in ("gradients", "outputs"):
        ratios = {comparison.name: comparison.ratio for comparison in getattr(control, part)}
        fields[part] = tuple(c.model_copy(update={"fixed_ratio": ratios.get(c.name)}) for c in getattr(verdict, part))
    return fields


def _cure(name: str, workload: Workload, trial: Trial, verdict_on: Callable[[Run], Verdict]) -> str | None:
    """`name`, if the same case passes under that patch."""
    from gradlint.fixes.patch import patch

    try:
        with patch(name):
            run = trial.run(workload)
        return name if verdict_on(run).status == "pass" else None
    except Exception:
        return None


def examine(case: Case, device: torch.device) -> Result:
    """Never raises for what a workload does: that is a `skip` or an `error` result."""
    started = time.perf_counter()
    try:
        fields = _judged(case, device)
    except Unsupported as error:
        fields = {"status": "skip", "message": str(error)}
    except Exception as error:
        said = type(error) in (RuntimeError, TypeError) and _NOT_IMPLEMENTED.search(str(error))
        lacking = (said or type(error) is NotImplementedError) and not _DEVICE_FAULT.search(str(error))
        fields = {"status": "error", "cause": "raised", "message": first_line(error)}
        if lacking:
            # Without the path of the C++ file that raised it.
            fields = {"status": "skip", "message": re.sub(r"^\w+: (.*:\d+, )?", "", first_line(error))}
    return Result(**{**dict(case), **fields}, seconds=round(time.perf_counter() - started, 6))
