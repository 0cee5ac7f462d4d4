"""Runs an apparent regression again as the baseline ran it, because some faults depend on the seed or thread count."""

from __future__ import annotations

import os

from gradlint.report.baseline.compare import compare
from gradlint.report.display import Report
from gradlint.scan.config.model import Config
from gradlint.scan.runner import Runner
from gradlint.scan.runner.messages import THREAD_VARIABLES


def with_rechecks(report: Report, baseline: Report, config: Config) -> Report:
    """Returns `report` with a second result for each regression or new skip that the baseline ran in another way."""
    if report.partial or not (cases := compare(baseline, report).to_recheck()):
        return report
    from unittest.mock import patch  # it is slow to import, and most scans never get here

    variables = dict.fromkeys(THREAD_VARIABLES, str(count)) if (count := baseline.environment.threads) else {}
    try:
        with patch.dict(os.environ, variables), Runner(config.device, config.timeout, config.flags) as runner:
            again = runner.report(cases)
    except KeyboardInterrupt:
        return report.model_copy(update={"partial": True})
    threads = None if again.environment.threads == report.environment.threads else again.environment.threads
    results = (result.model_copy(update={"threads": threads}) for result in again.results)
    return report.model_copy(update={"results": (*report.results, *results), "partial": again.partial})
