"""Finds the results of one report that a finding of another is to be compared with."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from gradlint.report.baseline.growth import Measurement, has_grown, is_known_garbage
from gradlint.report.summary import grouped, subject
from gradlint.results import FINDINGS, Cause, Comparison, ReportRecord, Result, Status, worst


class Regression(NamedTuple):
    """A finding that is clearly worse than what the other report has."""

    result: Result
    # The tensors that are worse. A crash has none.
    tensors: list[Comparison]

    @property
    def status(self) -> Status:
        """The status of what changed. A known failure in another tensor does not count."""
        return worst(tensor.status for tensor in self.tensors) if self.tensors else self.result.status


class Execution(NamedTuple):
    """One way to run a case. The seed sets its values, and the thread count the order of its sums."""

    case: str
    seed: int
    threads: int | None


def finding_key(result: Result) -> tuple[str, str, str | None]:
    return subject(result), result.dtype, result.id if result.is_of_step_rule else result.cause


def _kernel(result: Result) -> tuple[str, str, str]:
    return subject(result), result.dtype, result.target


def _execution(result: Result, report: ReportRecord) -> Execution:
    return Execution(result.id, result.seed, result.threads or report.environment.threads)


def _budget_version(report: ReportRecord) -> tuple[str | None, bool]:
    """Reports that differ in this were judged by different budgets. The first budget did not record `examined`."""
    tensors = (tensor for result in report.results for tensor in result.tensors)
    return report.environment.gradlint, any(tensor.examined is not None for tensor in tensors)


def _measurements(results: Iterable[Result], part: str, name: str) -> list[Measurement]:
    """Returns the tensor of this name from each result, where `part` is "gradients" or "outputs"."""
    return [Measurement(t, result.cause) for result in results for t in getattr(result, part) if t.name == name]


class Index:
    """The results of `report`, arranged for comparison with those of `other`."""

    def __init__(self, report: ReportRecord, other: ReportRecord) -> None:
        self._other = other
        self._same_device = report.environment.device_name == other.environment.device_name
        self._same_budget = _budget_version(report) == _budget_version(other)
        self.judged = grouped((result for result in report.results if result.status != "skip"), lambda r: r.id)
        self.findings = grouped(report.findings, finding_key)
        self._kernel_findings = grouped(report.findings, _kernel)
        # A skip counts here if it has figures, since another budget may be able to judge the same error.
        measured = [result for result in report.results if result.status != "skip" or result.tensors]
        self._by_case = grouped(measured, lambda result: result.id)
        self._by_execution = grouped(measured, lambda result: _execution(result, report))
        self._skipped = {_execution(result, report) for result in report.results if result.status == "skip"}
        self._other_judged = grouped((result for result in other.results if result.status != "skip"), lambda r: r.id)

    def _counterparts(self, finding: Result) -> list[Result]:
        """Returns the results that `finding` is held to, which are the closest to it that this report has."""
        if self._same_device and self.ran_alike(finding):
            return self._by_execution[_execution(finding, self._other)]
        # On other values, a known fault may show in other cases.
        alike = self.findings.get(finding_key(finding), [])
        if finding.id not in self._by_case:
            return alike
        return self._by_case[finding.id] + [result for result in alike if result.target == finding.target]

    def _tensor_is_worse(self, finding: Result, part: str, tensor: Comparison) -> bool:
        now = Measurement(tensor, finding.cause)
        counterparts = _measurements(self._counterparts(finding), part, tensor.name)
        if not all(has_grown(now, before, self._same_budget) for before in counterparts):
            return False
        in_case = _measurements(self._by_case.get(finding.id, ()), part, tensor.name)
        in_kernel = _measurements(self._kernel_findings.get(_kernel(finding), ()), part, tensor.name)
        return not is_known_garbage(now, in_case, in_kernel)

    def regression(self, finding: Result) -> Regression | None:
        """Compares each tensor of `finding` that warns or fails with the same tensor in this report."""
        suspects = [(part, t) for part in ("gradients", "outputs") for t in getattr(finding, part)]
        suspects = [(part, tensor) for part, tensor in suspects if tensor.status in FINDINGS]
        if suspects and finding.status != "error":
            worse = [tensor for part, tensor in suspects if self._tensor_is_worse(finding, part, tensor)]
            return Regression(finding, worse) if worse else None
        # With no figures to compare, only the status can match. A known failure also covers a warning.
        covering = ("warn", "fail") if finding.status == "warn" else (finding.status,)
        known = any(result.status in covering for result in self._counterparts(finding))
        return None if known else Regression(finding, [])

    def comparable(self, finding: Result) -> list[Result]:
        """Returns the results that could have shown `finding`. A crash can hide any finding but another crash."""
        if finding.is_of_step_rule:  # Each of a rule's findings has an id of its own, and so has its pass.
            return [r for results in self.judged.values() for r in results if r.is_of_step_rule and r.op == finding.op]
        return [r for r in self.judged.get(finding.id, ()) if r.status != "error" or finding.status == "error"]

    def passes_of_rule(self, finding: Result) -> list[Result]:
        return [result for result in self.comparable(finding) if result.is_of_step_rule and result.status == "pass"]

    def ran_alike(self, result: Result) -> bool:
        """Returns whether this report measured the case of `result` on the same seed and thread count."""
        return _execution(result, self._other) in self._by_execution

    def is_overruled(self, finding: Result) -> bool:
        """Returns whether `other` also ran the case in a way closer to this report's. That result then decides."""
        seeds = {result.seed for result in self.judged.get(finding.id, ())}

        def closeness(result: Result) -> tuple[bool, bool]:
            return result.seed in seeds, result.seed in seeds and self.ran_alike(result)

        return any(closeness(result) > closeness(finding) for result in self._other_judged[finding.id])

    def judged_before(self, skip: Result) -> bool:
        """Returns whether this report judged what `other` skipped. An ill-conditioned result was no verdict."""
        if all(result.cause == Cause.ILL_CONDITIONED for result in self.judged.get(skip.id, ())):
            return False
        if skip.id not in self._other_judged:
            return True
        # The case was still judged on another seed or rank.
        return self.ran_alike(skip) and _execution(skip, self._other) not in self._skipped
