"""Runs an apparent regression again as the baseline ran it, because some faults depend on the seed or thread count."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from gradlint.report.baseline.compare import compare
from gradlint.report.display import Report
from gradlint.scan.config.model import Config
from gradlint.scan.runner import DEFAULT_TIMEOUT, Runner
from gradlint.scan.runner.messages import THREAD_VARIABLES


@contextmanager
def _workers_use(threads: int | None) -> Iterator[None]:
    before = {name: os.environ.pop(name) for name in THREAD_VARIABLES if name in os.environ}
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)) if threads else before)
    try:
        yield
    finally:
        for name in THREAD_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(before)


def with_rechecks(report: Report, baseline: Report, config: Config) -> Report:
    """Returns `report` with a second result for each regression or new skip that the baseline ran in another way."""
    if report.partial or not (cases := compare(baseline, report).to_recheck()):
        return report
    try:
        with (
            _workers_use(baseline.environment.threads),
            Runner(config.device, config.timeout or DEFAULT_TIMEOUT, config.flags) as runner,
        ):
            again = runner.report(cases)
    except KeyboardInterrupt:
        return report.model_copy(update={"partial": True})
    threads = None if again.environment.threads == report.environment.threads else again.environment.threads
    results = (result.model_copy(update={"threads": threads}) for result in again.results)
    return report.model_copy(update={"results": (*report.results, *results), "partial": again.partial})
