"""Runs cases that need several ranks, on sibling workers."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from tempfile import TemporaryDirectory
from typing import NamedTuple
from uuid import uuid4

from gradlint.results import STATUSES, Case, Cause, Result
from gradlint.scan.runner.clock import Clock
from gradlint.scan.runner.messages import GroupRank, Request
from gradlint.scan.runner.outcomes import Limits, unjudged
from gradlint.scan.runner.worker_pool import StartupError, WorkerDeath, WorkerPool

# How long the other ranks get to finish once one has raised or skipped, and so may have left them in a collective.
GRACE_SECONDS = 2.0


class Outcome(NamedTuple):
    result: Result
    # Their process group can be used again.
    intact: bool
    # One of these workers died, rather than raising because a peer had.
    crashed: bool


def run_on_ranks(pool: WorkerPool, limits: Limits, case: Case, groups: Sequence[GroupRank]) -> Outcome:
    """Runs `case` on one worker for each of `groups`. If their process group breaks, all workers are stopped."""
    try:
        workers = pool.ensure_workers(len(groups))
    except StartupError as error:
        pool.stop_all()
        return Outcome(unjudged(case, str(error)), intact=False, crashed=False)
    clock = Clock(limits.seconds(case), [worker.pid for worker in workers])
    for worker, group in zip(workers, groups, strict=True):
        worker.clock = clock
        worker.send(Request(case=case, group=group))
    results: dict[int, Result] = {}
    lost, grace = None, None
    while len(results) < len(workers) and not lost and not (grace and grace.expired()):
        event = pool.listen()
        if not event:
            continue
        worker, outcome = event
        rank = groups[workers.index(worker)].rank
        if isinstance(outcome, WorkerDeath):
            # A hang shows in every rank that waits for the one that hung.
            lost = limits.lost(case, outcome, clock.elapsed, "A rank" if outcome.hung else f"The worker of rank {rank}")
            continue
        worker.clock, worker.previous, results[rank] = None, case, outcome.result
        if outcome.result.status in ("error", "skip"):
            grace = grace or Clock(GRACE_SECONDS, [worker.pid for worker in workers])
    # The first rank to raise is the cause, and the others raise because it left. Otherwise ties go to rank 0.
    errors = [result for result in results.values() if result.status == "error"]
    result = lost or (
        errors[0] if errors else min(sorted(results.items()), key=lambda r: STATUSES.index(r[1].status))[1]
    )
    intact = not lost and not errors and len(results) == len(workers)
    if not intact:
        pool.stop_all()
    return Outcome(result, intact, lost is not None and lost.cause == Cause.CRASHED)


def _run_by_size(pool: WorkerPool, limits: Limits, cases: Sequence[Case], folder: str) -> Iterator[Result]:
    """Cases with as many ranks share a group while it lasts, since NCCL takes seconds to form one."""
    for size, alike in groupby(sorted(cases, key=attrgetter("ranks")), attrgetter("ranks")):
        # Fresh workers have joined no group, and no other case has touched their memory.
        pool.stop_all()
        nccl, name = pool.ready.nccl and pool.ready.devices >= size, uuid4().hex
        for case in alike:
            groups = [
                GroupRank(name=os.path.join(folder, name), rank=rank, size=size, nccl=nccl) for rank in range(size)
            ]
            if skipped := limits.given_up(case):
                yield skipped
                continue
            result, intact, _ = run_on_ranks(pool, limits, case, groups)
            name = name if intact else uuid4().hex
            yield result
    pool.stop_all()


def run_on_local_ranks(pool: WorkerPool, limits: Limits, cases: Sequence[Case]) -> Iterator[Result]:
    try:
        meeting_place = TemporaryDirectory(prefix="gradlint-", ignore_cleanup_errors=True)
    except OSError:
        reason = "Ranks meet through a file, and no temporary folder can be written."
        yield from (Result(**dict(case), status="skip", message=reason) for case in cases)
        return
    with meeting_place as folder:
        yield from _run_by_size(pool, limits, cases, folder)
