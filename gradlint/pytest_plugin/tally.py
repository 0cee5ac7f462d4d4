"""Adds the outcomes of a session's tests up to one report, and to the lines of the terminal summary."""

from __future__ import annotations

from collections import Counter

from gradlint.pytest_plugin.outcome import Outcome
from gradlint.report import messages, summary, wording
from gradlint.report.display import Report
from gradlint.report.formats import layout, parts
from gradlint.report.formats.layout import Line, paragraph
from gradlint.report.wording import count
from gradlint.results import Coverage, Environment, Result
from gradlint.scan.fleet.merge import merged_coverage

_MOST_SHOWN = 6
# Each test is of one of these kinds.
_JUDGED, _IN_PART = "judged", "judged in part"
_UNJUDGED = "made a backward pass of which nothing was judged"
_OWN_CHECK = "only called gradlint's check or watch"
_LEFT_OUT = "left out by a marker"
_NO_BACKWARD = "made no backward pass in pytest's own process"


def _kind(outcome: Outcome) -> str:
    if outcome.is_judged:
        return _IN_PART if outcome.has_gap else _JUDGED
    if outcome.coverage:
        return _UNJUDGED
    return _LEFT_OUT if outcome.is_left_out else _OWN_CHECK if outcome.checks_itself else _NO_BACKWARD


class Tally:
    def __init__(self) -> None:
        self._tests = Counter[str]()
        self._unwatched_passes = self._repeats = 0
        self._environment: Environment | None = None
        self._coverage: Coverage | None = None
        # Many tests make the same call. The report keeps the first result for each way in which it ended.
        self._results: dict[tuple[object, ...], Result] = {}
        # These are the findings that did not fail their test.
        self._tolerated: list[Result] = []

    def add(self, test: str, outcome: Outcome, has_failed: bool) -> None:
        self._tests[_kind(outcome)] += 1
        self._unwatched_passes += outcome.unwatched_passes
        self._repeats += outcome.repeats
        if outcome.environment and (self._environment is None or self._environment.device == "cpu"):
            self._environment = outcome.environment
        self._coverage = merged_coverage([part for part in (self._coverage, outcome.coverage) if part])
        for result in outcome.results:
            result = result.model_copy(update={"params": result.params | {"test": test}})
            self._results.setdefault((result.id, result.status, result.cause, result.unjudged), result)
            if result.is_finding and not has_failed:
                self._tolerated.append(result)

    @property
    def has_judged(self) -> bool:
        return bool(self._tests[_JUDGED] or self._tests[_IN_PART])

    def report(self) -> Report | None:
        """Returns None if no test made a backward pass."""
        if not (self._environment and self._coverage):
            return None
        # Tests share no steps and no model.
        coverage = self._coverage.model_copy(update={"checked_steps": 0, "weights": 0, "judged_weights": 0})
        return Report(environment=self._environment, results=tuple(self._results.values()), coverage=coverage)

    def _counts(self) -> list[Line]:
        judged = self._tests[_JUDGED] + self._tests[_IN_PART]
        text = f"Judged the backward passes of {judged:,} of {count(self._tests.total(), 'test')}"
        if coverage := self._coverage:
            text += f": {coverage.backward_checked:,} of their {count(coverage.backward_calls, 'distinct call')}"
        lines = paragraph(f"{text}.", style="bold")
        for kind in (_IN_PART, _UNJUDGED, _LEFT_OUT, _OWN_CHECK, _NO_BACKWARD):
            lines += paragraph(f"{count(self._tests[kind], 'test')} {kind}.", " ") if self._tests[kind] else []
        if passes := self._unwatched_passes:
            lines += paragraph(f"Not judged: {passes:,} of the backward passes, which came after a test's limit.", " ")
        if self._repeats:
            lines += paragraph(f"Not judged on their own values: {count(self._repeats, 'repeat')} of those calls.", " ")
        return lines

    def lines(self) -> list[Line]:
        lines = self._counts()
        skips = [result for result in self._results.values() if result.status == "skip"]
        lines += parts.reasons("skip", summary.skips(skips), _MOST_SHOWN)
        groups = summary.groups(self._tolerated)
        lines += paragraph("These findings did not fail their tests:", style="bold") if groups else []
        for group in groups[:_MOST_SHOWN]:
            tests = wording.listed(summary.distinct(str(result.params["test"]) for result in group.results), 2)
            place = f", at {group.simplest.source}" if group.simplest.source else ""
            lines += paragraph(f"{messages.headline(group)}{place}, in {tests}.", group.status)
            lines += layout.command(messages.command(group.simplest))
        if len(groups) > _MOST_SHOWN:
            lines += paragraph(f"{len(groups) - _MOST_SHOWN:,} more: see `gradlint report`.", " ")
        return lines
