"""Runs an accelerator's failing cases on the host's CPU, to tell a fault of the device from one of torch as a whole."""

from __future__ import annotations

from contextlib import suppress

from gradlint.errors import InputError
from gradlint.report.baseline.growth import CLEARLY
from gradlint.report.display import Report
from gradlint.report.stock.extents import error_of
from gradlint.results import Kind, Result
from gradlint.scan.config.model import Config
from gradlint.scan.runner import Runner


def _can_rerun(result: Result) -> bool:
    return result.is_finding and result.kind is Kind.CASE and result.ranks == 1 and not result.fault


def _is_shared(finding: Result, on_cpu: Result | None) -> bool | None:
    """A finding with another cause, or a far smaller error, is another fault. Returns None if the CPU cannot tell."""
    if on_cpu is None or on_cpu.status == "skip":
        return None
    return on_cpu.is_finding and on_cpu.cause == finding.cause and error_of(finding) <= CLEARLY * error_of(on_cpu)


def with_cpu_reruns(report: Report, config: Config) -> Report:
    """Sets `on_cpu` on each finding. The CPU has workers of its own, so that a crash there changes no verdict."""
    cases = {(result.id, result.seed): result.case for result in report.results if _can_rerun(result)}
    if report.partial or report.environment.device == "cpu" or not cases:
        return report
    reruns = {}
    # Without these labels the findings count as new, so neither Ctrl-C nor a worker that cannot start costs the report.
    with suppress(KeyboardInterrupt, InputError), Runner("cpu", config.timeout, config.flags) as runner:
        reruns = {(result.id, result.seed): result for result in runner.report(list(cases.values())).results}

    def with_label(result: Result) -> Result:
        return result.model_copy(update={"on_cpu": _is_shared(result, reruns.get((result.id, result.seed)))})

    return report.model_copy(update={"results": tuple(with_label(r) if _can_rerun(r) else r for r in report.results)})
