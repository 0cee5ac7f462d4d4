"""Runs the cases of a sweep, and then searches for the smallest case of each finding."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from math import inf

import torch

from gradlint.call.binding import BoundFunction
from gradlint.checking.sweep.cases import SHORTER_SUM, SIZE_AXES, cases_of, probe_for, small_sizes
from gradlint.checking.sweep.example import Example
from gradlint.checking.sweep.remainders import remainder
from gradlint.checking.sweep.trial import Trials
from gradlint.checking.verdict import Subject
from gradlint.errors import InputError
from gradlint.probes import Probe
from gradlint.report import summary
from gradlint.report.progress import progress
from gradlint.results import Case, Cause, Onset, Result
from gradlint.scan.cases import configured, make_case
from gradlint.scan.shrink import shrink

# Unless the axes were named, a sweep skips the cases that are left after this long, and any that is likely to take
# more than a quarter of it.
_MOST_SECONDS = 120.0
# The search for the smallest cases may take this share of the time of the sweep, and no less than this many seconds.
_SEARCH_SHARE, _LEAST_SEARCH_SECONDS = 0.25, 3.0


def _skip(case: Case, reason: str, cause: Cause | None = None) -> Result:
    return Result(**dict(case), status="skip", message=reason, cause=cause)


def _estimated_seconds(case: Case, done: Sequence[Result]) -> float:
    """Estimates the time of a case with a long dimension, from the longest that has run."""
    for name, length in case.params.items():
        timed = [(other, r.seconds) for r in done if r.tensors and isinstance(other := r.params.get(name), int)]
        if isinstance(length, int) and length >= SHORTER_SUM and timed:
            longest = max(other for other, _ in timed)
            return min(seconds for other, seconds in timed if other == longest) * length / longest
    return 0.0


def _results(cases: Sequence[Case], run: Callable[[Case], Result], seconds: float) -> list[Result]:
    deadline, results = time.perf_counter() + seconds, list[Result]()
    with progress(len(cases)) as on_result:
        for case in cases:
            if results and results[-1].cause == Cause.CRASHED:
                results.append(_skip(case, "the device faulted in an earlier case", Cause.CRASHED))
            elif time.perf_counter() > deadline or _estimated_seconds(case, results) > seconds / 4:
                # A skip with a cause keeps the report from being ok, as it must if most of the sweep is left out.
                cause = Cause.HUNG if len(results) < len(cases) / 2 else None
                results.append(
                    _skip(case, f"it does not fit in {seconds:.0f} s; a list of axes has no time limit", cause)
                )
            else:
                results.append(run(case))
            on_result(results[-1])
    return results


def _with_onsets(results: list[Result], probe: type[Probe], trials: Trials, seconds: float) -> list[Result]:
    groups = [group for group in summary.groups(results) if group.status != "error"]
    searches = shrink(
        [group.simplest for group in groups],
        lambda cases: [trials.result(probe, case) for case in cases],
        seconds,
        every_size=True,
        probe=probe,
    )

    def at_length(case: Case, name: str, length: int) -> Result:
        resized = configured(probe, {**case.params, name: length, "dtype": case.dtype})
        return trials.result(probe, make_case(resized, case.axes))

    onsets = {}
    for group, search in zip(groups, searches, strict=True):
        trigger = ""
        # A size may have a least length, below which the function refuses it.
        with suppress(InputError):
            trigger = remainder(group.results, partial(at_length, search.clear))
        onsets[id(group.simplest)] = Onset(case=search.clear.case, trigger=trigger, complete=search.onset().complete)
    return [r.model_copy(update={"onset": onsets[id(r)]}) if id(r) in onsets else r for r in results]


def _fixed_sizes(given: Result, example: Example, probe: type[Probe]) -> list[Result]:
    """Returns a skip for each size that the sweep cannot move, or cannot make small."""
    reasons = {}
    for length, name in example.sizes.items():
        if name not in probe.model_fields:
            reasons[name] = f"{name} stays {length:,}, since the function refuses other sizes or has too many"
        elif (least := next(rule.ge for rule in probe.model_fields[name].metadata if hasattr(rule, "ge"))) > 1:
            reasons[name] = f"{name} stays at least {least:,}, since the function refuses half of that"
    return [_skip(given.case.model_copy(update={"id": f"{given.id}/{name}"}), text) for name, text in reasons.items()]


def swept(
    subject: Subject, bound: BoundFunction, given: Result, outputs: frozenset[str], axes: Sequence[str], is_named: bool
) -> list[Result]:
    """Returns the results of a sweep, after `given`, which is that of the example itself.

    `outputs` names those that had a grad_output there, and `is_named` says that the user has listed the axes.
    """
    started, example = time.perf_counter(), Example(bound.inputs)
    trials = Trials(subject, bound, example, outputs, wants_second_order=is_named)
    weights = [name for name, tensor in bound.originals.items() if isinstance(tensor, torch.nn.Parameter)]
    probe = probe_for(example, given.target, given.dtype, *small_sizes(example, trials.refuses), weights)
    cases = [case for case in cases_of(probe, example, axes) if case.id != given.id]
    results = _results(cases, partial(trials.result, probe), inf if is_named else _MOST_SECONDS)
    if not any(result.status == "error" for result in results):
        seconds = max(_LEAST_SEARCH_SECONDS, _SEARCH_SHARE * (time.perf_counter() - started))
        results = _with_onsets(results, probe, trials, seconds)
    return [given, *results, *(_fixed_sizes(given, example, probe) if set(axes) & set(SIZE_AXES) else ())]
