"""Whether a finding is clearly worse than what another report has in its place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from math import inf

from gradlint.report import summary
from gradlint.report.summary import subject
from gradlint.results import PASSING_EXCESS, ReportRecord, Result

# "Clearly" worse is this many times the excess.
CLEARLY = 4.0
# From this error up, nothing of the right answer is left.
_WHOLLY_WRONG = 0.5
# From this error up, a tensor holds whatever was in memory.
_GARBAGE = 1e6


def finding_key(result: Result) -> tuple[str, str, str | None]:
    return subject(result), result.dtype, result.cause


def _error(result: Result) -> float:
    tensors = [tensor for tensor in (*result.gradients, *result.outputs) if tensor.status == "fail"]
    return max((inf if tensor.nan + tensor.inf else tensor.error or 0 for tensor in tensors), default=0)


def _erratic(result: Result) -> bool:
    """Its size, its cause, and the cases that show it change from one run to the next."""
    return result.cause in ("garbage values", "varies between runs") or _GARBAGE < _error(result) < inf


def _level(result: Result) -> float:
    """How bad a judged result is, on the scale of excess."""
    tensors = (*result.gradients, *result.outputs)
    excess = max((tensor.excess or 0 for tensor in tensors), default=0)
    if not result.is_finding:
        return min(excess, PASSING_EXCESS)
    if result.status == "error" or any(tensor.nan or tensor.inf for tensor in tensors):
        return inf
    # A finding that was convicted on other evidence than its excess is clearly worse than any pass.
    return excess if excess > PASSING_EXCESS else inf


def _kernel(result: Result) -> tuple[str, str, str]:
    return subject(result), result.dtype, result.target


def _draw(result: Result, threads: int | None) -> tuple[Hashable, ...]:
    return result.id, result.seed, result.threads or threads


class Yardstick:
    """A report, indexed to measure the findings of `other` against."""

    def __init__(self, report: ReportRecord, other: ReportRecord) -> None:
        ours, theirs = report.environment, other.environment
        self._same_device, self._same_stack = ours.device_name == theirs.device_name, ours == theirs
        self._their_threads = theirs.threads
        judged = [result for result in report.results if result.status != "skip"]
        self.cases = summary.grouped(judged, lambda result: result.id)
        self.findings = summary.grouped(report.findings, finding_key)
        self._erratic = {_kernel(finding) for finding in report.findings if _erratic(finding)}
        # Seeds change the values, and threads the order of sums. A draw is a case, a seed and a thread count.
        draws = [_draw(result, ours.threads) for result in judged]
        their_draws = [_draw(result, theirs.threads) for result in other.results if result.status != "skip"]
        # What both reports ran: the same draws, or at least the same cases and seeds.
        self._shared = [{draw[:n] for draw in draws} & {draw[:n] for draw in their_draws} for n in (3, 2)]
        self._comparable = [{draw[0] for draw in shared} for shared in self._shared]
        # The worst level for each cause: by probe and dtype, by kernel, and by draw.
        self._levels: dict[Hashable, float] = defaultdict(float)
        for result, draw in zip(judged, draws, strict=True):
            cause, level = result.cause if result.is_finding else "pass", _level(result)
            for place in (subject(result), result.dtype), _kernel(result), draw:
                self._levels[place, cause] = max(self._levels[place, cause], level)

    def _level_at(self, finding: Result) -> float:
        draw, causes = _draw(finding, self._their_threads), (finding.cause, "pass")
        exact = self._same_device and draw in self._shared[0]
        # On the same values in the same order, a case is held to its own result.
        for cause in causes:
            if exact and (draw, cause) in self._levels:
                return self._levels[draw, cause]
        place = _kernel(finding) if finding.id in self.cases else (subject(finding), finding.dtype)
        levels = [self._levels.get((place, cause), 0) for cause in causes]
        if exact and self._same_stack:
            return max(levels)
        # Elsewhere a case that is no worse may get another cause: from other values, or once a second fault is fixed.
        return max([*levels, *map(_level, self._peers(finding))])

    def _peers(self, finding: Result) -> list[Result]:
        """The results of the finding's case, of which a crash is comparable only to a crash."""
        return [r for r in self.cases.get(finding.id, ()) if (r.status == "error") == (finding.status == "error")]

    def _is_the_same_garbage(self, finding: Result) -> bool:
        if _error(finding) < _WHOLLY_WRONG and not _erratic(finding):
            return any(map(_erratic, self._peers(finding)))
        known = _kernel(finding) in self._erratic
        wrong_before = any(_error(peer) >= _WHOLLY_WRONG for peer in self._peers(finding))
        return (known or wrong_before) if _erratic(finding) else known and (wrong_before or _error(finding) == inf)

    def looked_for(self, finding: Result) -> bool:
        """A finding has not gone away if its case did not run again, or crashed before it could show."""
        return finding.id in self.cases if finding.status == "error" else bool(self._peers(finding))

    def has_eased(self, finding: Result) -> bool:
        """Whether this report is clearly better. One wholly wrong answer is no better than another."""
        return self.exceeded_by(finding) and all(_error(peer) < _WHOLLY_WRONG for peer in self._peers(finding))

    def ran_alike(self, finding: Result) -> bool:
        """Whether this report ran the finding's case on the same seed and thread count."""
        return _draw(finding, self._their_threads) in self._shared[0]

    def is_overruled(self, finding: Result) -> bool:
        """Where both reports ran a case in one way, other ways to run it say nothing about a change."""
        draw = _draw(finding, self._their_threads)
        for length, shared, comparable in zip((3, 2), self._shared, self._comparable, strict=True):
            if finding.id in comparable:
                return draw[:length] not in shared
        return False

    def is_milder_than(self, finding: Result) -> bool:
        return _level(finding) > CLEARLY * self._level_at(finding) and not self._is_the_same_garbage(finding)

    def exceeded_by(self, finding: Result) -> bool:
        return not self.is_overruled(finding) and self.is_milder_than(finding)
