"""Some faults show only on some seeds or thread counts. On the baseline's own, only a change can show."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from gradlint.report.changes import compare
from gradlint.results import Report
from gradlint.scan.config.model import Config


@contextmanager
def _workers_use(threads: int | None) -> Iterator[None]:
    from gradlint.scan.runner.messages import THREAD_VARIABLES

    before = {name: os.environ.pop(name) for name in THREAD_VARIABLES if name in os.environ}
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)) if threads else before)
    try:
        yield
    finally:
        for name in THREAD_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(before)


def confirmed(report: Report, baseline: Report, config: Config) -> Report:
    """`report`, with a second result for each regression that the baseline ran in another way."""
    from gradlint.scan.runner import DEFAULT_TIMEOUT, Runner

    if report.partial or not (cases := compare(baseline, report).to_confirm()):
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
