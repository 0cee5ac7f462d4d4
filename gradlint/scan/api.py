"""The Python entry point of a scan: takes a config and returns a report. It prints and saves nothing."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from gradlint.dtypes import DTYPES
from gradlint.errors import InputError
from gradlint.report.display import Report
from gradlint.report.stock.labels import labelled
from gradlint.results import Case, Result
from gradlint.scan.config.model import MAX_CASES, Config
from gradlint.scan.findings import with_known_issues, with_onsets
from gradlint.scan.fleet import World, runner_for
from gradlint.scan.on_cpu import with_cpu_reruns
from gradlint.scan.opinfo.messages import ListCases, Ops
from gradlint.scan.recheck import with_rechecks
from gradlint.scan.runner import Runner
from gradlint.scan.runner.worker_pool import StartupError, WorkerPool
from gradlint.scan.tf32 import with_tf32_off

# Takes the number of cases. The context that it returns gives the function to call with each result.
Progress = Callable[[int], AbstractContextManager[Callable[[Result], object]]]


def _planned_ops(config: Config, ops: Ops, pool: WorkerPool) -> tuple[list[Case], list[Result]]:
    """Returns the cases of OpInfo's ops, and a result for each op that has none."""
    seeds = range(config.seed, config.seed + config.seeds)
    try:
        listed = pool.ask(ListCases(ops=ops, dtypes=config.dtype or DTYPES, axes=config.axes, seed=config.seed))
    except StartupError:
        if World.current() is None:
            raise
        return [], []  # The fleet's report says why this rank could not start, and the other ranks go on.
    if len(listed.cases) * len(seeds) > MAX_CASES:
        raise InputError(f"the run has more than {MAX_CASES:,} cases; split it by seed or by op")
    return [case.model_copy(update={"seed": seed}) for seed in seeds for case in listed.cases], list(listed.unplanned)


def scan(
    config: Config, baseline: Report | None = None, command: str | None = None, progress: Progress | None = None
) -> Report | None:
    """Runs the config's cases in worker processes. Under torchrun, rank 0 gets the report and the others get None.

    With a `baseline`, a case that looks worse is run again on the baseline's seed and thread count.
    """
    # The workers import torch while the cases are planned.
    with runner_for(config.device, config.timeout, config.flags) as runner:
        if config.ops:
            cases, unplanned = _planned_ops(config, config.ops, runner.pool)
        else:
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
