"""Runs a case in this process, and judges it."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from gradlint import faults, native
from gradlint.call.call import Call
from gradlint.call.workload import Workload
from gradlint.device.backends import backend_of
from gradlint.device.flags import has_autocast, without_tf32
from gradlint.device.refusals import refusal
from gradlint.device.runtime import supported_dtype
from gradlint.errors import Unsupported, first_line
from gradlint.fixes.cure import find_cure
from gradlint.oracle.higher_order import JUDGES
from gradlint.oracle.judge import Verdict, judge, verdict_on_repeats
from gradlint.oracle.reference.runs import Reference, reference_for
from gradlint.results import FINDINGS, Case, Cause, Result
from gradlint.scan.axes.rewrite import rewritten
from gradlint.scan.axes.sizes import LARGEST_CASE
from gradlint.scan.cases import probe_of, reference_key
from gradlint.scan.workload_call import Values


@dataclass
class _Shared:
    """What consecutive cases with the same values have in common."""

    key: tuple[str, torch.device, int]
    values: Values
    reference: Reference | None = None
    control: Verdict | None = None


_latest: list[_Shared] = []


def _shared(case: Case, device: torch.device) -> _Shared:
    key = (reference_key(case), device, torch.get_num_threads())
    if not _latest or _latest[0].key != key:
        _latest[:] = [_Shared(key, Values(getattr(torch, case.dtype), case.seed, device))]
    return _latest[0]


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _plainly(workload: Workload, plain: Workload) -> Workload:
    """Keeps a workload's values, and undoes the axes that only change how it runs or which gradients it asks for."""
    inputs = {name: replace(declared, grad=plain.inputs[name].grad) for name, declared in workload.inputs.items()}
    return replace(plain, inputs=inputs, grad_output=workload.grad_output, summed=workload.summed)


def _judged(case: Case, device: torch.device) -> dict[str, Any]:
    if not supported_dtype(device, case.dtype):
        raise Unsupported(f"{device.type} has no {case.dtype}")
    probe = probe_of(case)
    workload = rewritten(probe, case.axes)
    if workload.autocast and not has_autocast(device.type, getattr(torch, case.dtype)):
        raise Unsupported(f"{device.type} has no autocast to {case.dtype}")
    plain = _plainly(workload, probe.workload())
    if case.fault:
        workload = faults.simulated(case, workload)
    shared, threads, notes = _shared(case, device), torch.get_num_threads(), list[str | None]()

    @contextmanager
    def prepared() -> Iterator[None]:
        with _threads(threads), workload.prepare(device) if workload.prepare else nullcontext() as note:
            notes.append(note)
            yield

    # The other ranks go on after the first run, so a case with several cannot be run again.
    call = replace(shared.values.call(workload), context=prepared, may_rerun=case.ranks == 1)
    may_be_cured = call.may_rerun and not case.fault
    try:
        runs = [call.run() for _ in range(workload.repeats)]
    except Exception as error:
        fields = _after_exception(error)
        if fields["status"] == "error" and may_be_cured:
            fields |= find_cure(call, None, Cause.RAISED, probe.cure)
        return fields
    if case.ranks > 1 and torch.distributed.get_rank() != 0:
        return {"status": "pass"}  # it ran to the end; rank 0 judges what the ranks computed

    # Other workers use the other cores, and waking a thread for each small op costs more than it saves.
    with _threads(1 if workload.elements <= LARGEST_CASE else threads):
        if axis := next((axis for axis in JUDGES if axis in case.axes), None):
            return JUDGES[axis](call, runs[0]).noting(notes[0]).fields()
        # Draws depend on layout, so a reference that replays some serves one case only.
        if shared.reference is None or shared.reference.recording:
            try:
                shared.reference = reference_for(replace(shared.values.call(plain), ranks=case.ranks), runs[0], call)
            except Unsupported as error:
                return Verdict("skip", message=str(error)).after_writes(runs[0].overruns + runs[0].overwrites).fields()
        judge_run = partial(judge, call, reference=shared.reference)
        verdict = verdict_on_repeats(runs, judge_run, call.is_step).noting(notes[0])
        if backend_of(device).is_lazy and any(axis.endswith(".layout") for axis in case.axes):
            verdict = verdict.noting(f"tensors on {device.type} have no strides, so the layout changed nothing")

        fields = verdict.fields()
        if plain.fixed is not None and shared.control is None:
            fixed = replace(shared.values.call(replace(plain, fn=plain.fixed)), context=lambda: _threads(threads))
            shared.control = _control(replace(fixed, watches_writes=False), shared.reference)
        if shared.control is not None:
            fields = _beside(verdict, shared.control, device)
        if verdict.status in FINDINGS and may_be_cured:
            fields |= find_cure(call, runs[0], verdict.cause, probe.cure, shared.reference)
    return fields


def _after_exception(error: Exception) -> dict[str, Any]:
    if reason := str(error) if isinstance(error, Unsupported) else refusal(error):
        return {"status": "skip", "message": reason}
    return {"status": "error", "cause": Cause.RAISED, "message": first_line(error)}


def _control(fixed: Call, reference: Reference) -> Verdict:
    """Judges the fixed kernel on the same values, dtype and device. If it cannot run, the verdict on torch stands."""
    try:
        return judge(fixed, fixed.run(), reference, explain=False)
    except Exception as error:
        return Verdict("skip", message=first_line(error))


def _beside(verdict: Verdict, control: Verdict, device: torch.device) -> dict[str, Any]:
    """Returns the verdict's fields, with the fixed kernel's status and ratios beside them."""
    if not control.gradients + control.outputs:
        verdict = verdict.noting(f"the fixed kernel did not run beside it: {control.message}")
    # Without a build the fixed kernel is made of torch's own ops, so it cannot say whether those are at fault.
    fields = verdict.fields() | {"control": control.status if native.on_device(device) else None}
    for part in ("gradients", "outputs"):
        ratios = {comparison.name: comparison.ratio for comparison in getattr(control, part)}
        fields[part] = tuple(c.model_copy(update={"fixed_ratio": ratios.get(c.name)}) for c in getattr(verdict, part))
    return fields


def examine(case: Case, device: torch.device) -> Result:
    """Never raises for what a workload does: that is a `skip` or an `error` result."""
    started = time.perf_counter()
    try:
        # The oracle reads the TF32 flags, so they must stay as they were in the run.
        with without_tf32() if "tf32" in case.axes else nullcontext():
            fields = _judged(case, device)
    except Exception as error:
        fields = _after_exception(error)
    return Result(**{**dict(case), **fields}, seconds=round(time.perf_counter() - started, 6))
