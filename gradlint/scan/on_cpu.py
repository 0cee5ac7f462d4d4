"""Runs an accelerator's failing cases on the host's CPU, to tell a fault of the device from one of torch as a whole."""

from __future__ import annotations

from contextlib import suppress

from gradlint.errors import InputError
from gradlint.report.display import Report
from gradlint.results import Kind, Result
from gradlint.scan.config.model import Config
from gradlint.scan.runner import Runner


def _can_rerun(result: Result) -> bool:
    return result.is_finding and result.kind is Kind.CASE and result.ranks == 1 and not result.fault


def with_cpu_statuses(report: Report, config: Config) -> Report:
    """Sets `on_cpu` on each finding. The CPU has workers of its own, so that a crash there changes no verdict."""
    cases = {(result.id, result.seed): result.case for result in report.results if _can_rerun(result)}
    if report.partial or report.environment.device == "cpu" or not cases:
        return report
    statuses = {}
    # Without these labels the findings count as new, so neither Ctrl-C nor a worker that cannot start costs the report.
    with suppress(KeyboardInterrupt, InputError), Runner("cpu", config.timeout, config.flags) as runner:
        statuses = {(result.id, result.seed): result.status for result in runner.report(list(cases.values())).results}
    results = (
        result.model_copy(update={"on_cpu": statuses.get((result.id, result.seed))}) if _can_rerun(result) else result
        for result in report.results
    )
    return report.model_copy(update={"results": tuple(results)})
