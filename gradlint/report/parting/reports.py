"""Compares the traces of two reports, and sums the comparison up in a sentence."""

from __future__ import annotations

import statistics

from gradlint.errors import InputError
from gradlint.report import wording
from gradlint.report.parting import noise, sentences
from gradlint.report.parting.outcome import PartingKind, RunComparison
from gradlint.report.parting.search import compare_runs
from gradlint.report.trace.records import Trace, unpacked
from gradlint.results import ReportRecord


def _trace(report: ReportRecord, name: str) -> Trace | None:
    try:
        return unpacked(report.trace) if report.trace else None
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def compare_traces(old: ReportRecord, new: ReportRecord, names: tuple[str, str]) -> RunComparison | None:
    """Returns None unless one of the reports has a trace. `names` are for the error about a damaged one."""
    ours, theirs = _trace(old, names[0]), _trace(new, names[1])
    if ours and theirs:
        is_deterministic = old.environment.device == "cpu" or bool(old.environment.flags.get("deterministic"))
        return compare_runs(ours, theirs, should_repeat=is_deterministic and old.environment == new.environment)
    if ours or theirs:
        return RunComparison(notes=[f"{'NEW' if ours else 'OLD'} has no trace: run it again with `gradlint run -o`"])
    return None


def _steps(numbers: list[int]) -> str:
    *others, last = (f"{number:,}" for number in dict.fromkeys(numbers))
    return f"steps {', '.join(others)} and {last}" if others else f"step {last}"


def headline(runs: RunComparison) -> str:
    if runs.partings:
        first = runs.partings[0]
        if first.kind is PartingKind.BETWEEN_STEPS:
            return f"The runs part before step {first.step:,}."
        noun = " pass" if first.kind in (PartingKind.FORWARD, PartingKind.BACKWARD) else ""
        return f"The runs part on step {first.step:,}, in the {first.kind.value}{noun}."
    if not runs.points:
        return "The runs' values were not compared."
    if runs.is_incomplete:
        return "The runs could be compared only in part, and agree in that part."
    return "The runs agree, as far as their precision shows."


def coverage(runs: RunComparison) -> str:
    """Says what was compared, and how small a difference would have shown."""
    if not runs.points:
        return ""
    said = f"Compared {wording.count(len(runs.points), 'tensor')} on {_steps(runs.whole_steps)}"
    if (last := max(runs.weight_gaps, default=0)) > max(runs.whole_steps):
        said += f", and the weights up to step {last:,}"
    if runs.partings:
        rest = (
            "only sizes and settings"
            if runs.partings[0].is_like_chance
            else "only the data and the optimizer's settings"
        )
        return f"{said}. After the runs part, {rest} can be compared."
    first = [point.allowed for point in runs.points if point.step == runs.whole_steps[0]]
    typical = sentences.amount(statistics.median(first))
    said += f". On step {runs.whole_steps[0]:,}, half of the tensors would have shown a gap of {typical}"
    if blind := sum(allowed >= noise.USELESS for allowed in first):
        said += f", and {blind:,} of the {len(first):,} have too much rounding to show any"
    return f"{said}."
