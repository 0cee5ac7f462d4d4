"""The Python entry point of a scan: takes a config and returns a report. It prints and saves nothing."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from gradlint.report.display import Report
from gradlint.report.stock.labels import labelled
from gradlint.results import Result
from gradlint.scan.config.model import Config
from gradlint.scan.findings import with_known_issues, with_onsets
from gradlint.scan.fleet import runner_for
from gradlint.scan.on_cpu import with_cpu_reruns
from gradlint.scan.recheck import with_rechecks
from gradlint.scan.runner import Runner
from gradlint.scan.tf32 import with_tf32_off

# Takes the number of cases. The context that it returns gives the function to call with each result.
Progress = Callable[[int], AbstractContextManager[Callable[[Result], object]]]


def scan(
    config: Config, baseline: Report | None = None, command: str | None = None, progress: Progress | None = None
) -> Report | None:
    """Runs the config's cases in worker processes. Under torchrun, rank 0 gets the report and the others get None.

    With a `baseline`, a case that looks worse is run again on the baseline's seed and thread count.
    """
    # The workers import torch while the cases are planned.
    with runner_for(config.device, config.timeout, config.flags) as runner:
        planned, unplanned = config.planned()
        cases = list(with_tf32_off(planned, runner.flags))
        with progress(len(cases)) if progress else nullcontext() as on_result:
            report = runner.report(cases, on_result=on_result, command=command)
        if report is None:
            return None
        report = labelled(with_cpu_reruns(report, config))
        # The ranks of a fleet run the same cases in the same order, so none of them can add cases of its own.
        if isinstance(runner, Runner):
            report = with_onsets(report, runner.run)
            report = with_rechecks(report, baseline, config) if baseline else report
    return labelled(with_known_issues(report.model_copy(update={"results": (*report.results, *unplanned)})))
