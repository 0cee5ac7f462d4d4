"""Searches for the smallest case that still shows a finding, and for the conditions that trigger it."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from math import inf, isqrt
from typing import Any

from gradlint.errors import InputError
from gradlint.probes import Probe
from gradlint.probes.registry import installed
from gradlint.report.conditions import in_words
from gradlint.results import OPINFO, PASSING_EXCESS, Case, Cause, Kind, Onset, Result
from gradlint.scan.cases import configured, make_case, probe_of

RunCases = Callable[[Sequence[Case]], Iterable[Result]]
# Yields a case to run, and is sent its result.
Trials = Generator[Case, Result, Any]


def _excess(result: Result) -> float:
    tensor = result.worst_comparison
    return inf if tensor is None or tensor.excess is None else tensor.excess


class Search:
    """Shrinks one finding. It may be abandoned after any trial.

    `smallest` always has the finding's status. `clear` has its cause too, and is far enough from a pass that a
    reproducer will show it on another machine.
    """

    def __init__(self, finding: Result, every_size: bool, probe: type[Probe] | None = None) -> None:
        self.finding = self.smallest = self.clear = finding
        self._probe = probe or type(probe_of(finding))
        self._defaults = {name: self._probe.model_fields[name].default for name in self._probe.param_names()}
        self._every_size, self._done = every_size, False
        # The params and axes without which the finding went away, with the result that showed it; and what
        # was learned of each size.
        self._needed: dict[str, Result | None] = {}
        self._sizes: dict[str, str] = {}

    def _trial(self, base: Result, params: Mapping[str, Any], without: str = "") -> Trials:
        """Runs `base` at other params, or without an axis. Returns None where that says nothing about the finding."""
        try:
            probe = configured(self._probe, {**base.params, **params, "target": base.target, "dtype": base.dtype})
        except InputError:
            return None
        result = yield make_case(probe, {k: v for k, v in base.axes.items() if k != without}, base.seed, base.fault)
        return None if result.status == "skip" or (result.status == "error") != (base.status == "error") else result

    def _is_alike(self, result: Result | None) -> bool:
        return result is not None and (result.status, result.cause) == (self.finding.status, self.finding.cause)

    def _is_clear(self, result: Result) -> bool:
        return self._is_alike(result) and _excess(result) >= min(2 * PASSING_EXCESS, _excess(self.finding))

    def _adopt(self, result: Result) -> None:
        self.smallest = result
        self.clear = result if self._is_clear(result) else self.clear

    def _simplify(self, names: Iterable[str]) -> Trials:
        """Drops each of these axes, and puts each param back to its default, where the finding stays."""
        for name in names:
            params = {} if name in self.finding.axes else {name: self._defaults[name]}
            result = yield from self._trial(self.smallest, params, without=name)
            if not self._is_alike(result):
                self._needed[name] = result
            elif name not in self._probe.size_names() or self._defaults[name] < _size(self.smallest, name):
                self._adopt(result)

    def _is_as_bad(self, result: Result | None) -> bool:
        """Ignores the cause, because near its onset a fault is too faint for its cause to be identified."""
        return result is not None and result.status in (self.finding.status, "fail")

    def _find_onset(self, name: str) -> Trials:
        start, below = _size(self.smallest, name), self._needed.get(name)
        if below is not None and (self._is_as_bad(below) or _size(below, name) > start):
            below = None
        low = 0 if below is None else _size(below, name)
        while True:
            size = _size(self.smallest, name)
            if below is not None:
                outcome = "still passes" if below.status == "pass" else "only warns"
                self._sizes[name] = f"{'at' if _between(low, size) else 'from'} {name}={size} ({low} {outcome})"
            elif size < start:
                self._sizes[name] = f"even at {name}={size}"
            if not (middle := _between(low, size)):
                break
            result = yield from self._trial(self.smallest, {name: middle})
            if self._is_as_bad(result):
                self._adopt(result)
            else:
                low, below = middle, result
        if below is not None and size == start:
            above = yield from self._trial(self.smallest, {name: start + 1})
            if above is not None and above.status == below.status == "pass":
                self._sizes[name] = f"at {name}={start} ({low} and {start + 1} pass)"

    def _reduce(self, name: str) -> Trials:
        low = 0
        while middle := _between(low, _size(self.clear, name)):
            result = yield from self._trial(self.clear, {name: middle})
            if result is not None and self._is_clear(result):
                self.clear = result
            else:
                low = middle

    def trials(self) -> Trials:
        sizes = self._probe.size_names()
        changed = [name for name, value in self.finding.params.items() if value != self._defaults[name]]
        small = [name for name in changed if name in sizes and _size(self.finding, name) < self._defaults[name]]
        yield from self._simplify([*self.finding.axes, *(name for name in changed if name not in small)])
        # The sizes that the finding was seen to need large, or else the one that names the probe's cases.
        large = [name for name in sizes if name in self._needed]
        for name in large or [name for name in list(self._defaults)[:1] if name in sizes]:
            yield from self._find_onset(name)
        # Small sizes return to their defaults last, when the large ones have shrunk and that is cheap.
        yield from self._simplify(name for name in small if name not in self._sizes)
        self._done = True
        for name in sizes if self._every_size else ():
            yield from self._reduce(name)

    def _phrase(self, name: str) -> str:
        if name.endswith(".layout"):
            return in_words(name, self.smallest.axes[name])
        label = next(label for label in self.finding.conditions if label.startswith(f"{name}="))
        return f"{label} rather than {self._defaults[name]}" if name in self._probe.size_names() else label

    def onset(self) -> Onset:
        needed = [self._phrase(name) for name in self._needed if name not in self._sizes]
        phrases = [f"only with {' and '.join(needed)}"] if needed else []
        return Onset(case=self.smallest.case, trigger=", ".join([*phrases, *self._sizes.values()]), complete=self._done)


def _size(case: Case, name: str) -> int:
    size = case.params[name]
    assert isinstance(size, int)
    return size


def _between(low: int, high: int) -> int:
    """Returns the next size to try, or 0. It tries 1 first, since most sizes do not matter, then geometric means."""
    return 0 if high - low <= 1 else max(low + 1, isqrt(low * high))


def shrinkable(result: Result) -> bool:
    """Returns whether this is a finding of an installed probe that takes its params. A hang is too slow to repeat."""
    if not result.is_finding or result.kind is not Kind.CASE or result.cause == Cause.HUNG or result.target == OPINFO:
        return False
    try:
        return result.probe in installed().probes and probe_of(result).model_dump() == result.params
    except InputError:
        return False


def shrink(
    findings: Iterable[Result],
    run: RunCases,
    seconds: float,
    *,
    every_size: bool = False,
    probe: type[Probe] | None = None,
) -> list[Search]:
    """Searches in step, a trial of each at a time, until all are done or `seconds` have passed.

    No trial is much larger than its finding, so one that has begun is waited for. `probe` is for
    findings of one that is not installed.
    """
    deadline = time.monotonic() + seconds
    searches = [Search(finding, every_size, probe) for finding in findings]
    waiting: dict[Trials, Any] = {search.trials(): None for search in searches}
    while waiting:
        asked = {}
        for trials, answer in waiting.items():
            try:
                asked[trials] = trials.send(answer)
            except StopIteration:
                continue
        if not asked or time.monotonic() >= deadline:
            break
        cases = {(case.id, case.seed): case for case in asked.values()}
        results = {(result.id, result.seed): result for result in run(list(cases.values()))}
        waiting = {trials: results[case.id, case.seed] for trials, case in asked.items()}
    return searches
