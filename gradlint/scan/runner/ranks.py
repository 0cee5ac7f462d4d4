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
from gradlint.scan.runner.outcomes import Limits, no_group, same_outcome, unjudged
from gradlint.scan.runner.worker_pool import StartupError, WorkerDeath, WorkerPool

# How long the other ranks get to finish once one has raised or skipped, and so may have left them in a collective.
GRACE_SECONDS = 2.0
# Forming a process group gets at least this long, whatever the limit of a case is.
JOIN_SECONDS = 120.0


class Outcome(NamedTuple):
    result: Result
    # Their process group can be used again.
    intact: bool
    # One of these workers died, rather than raising because a peer had.
    crashed: bool


class _Answers(NamedTuple):
    # By rank, in the order in which they arrived.
    results: dict[int, Result]
    # The worker that was lost, if any, and the words that name it at the start of a sentence.
    death: WorkerDeath | None
    who: str
    seconds: float


def _ask(pool: WorkerPool, requests: dict[int, Request], seconds: float) -> _Answers:
    """Sends each rank's request to its worker, and waits until all have answered or one has held up the others."""
    workers, ranks = list(pool.workers), list(requests)
    pids = [worker.pid for worker in workers]
    clock, grace = Clock(seconds, pids), None
    for worker, request in zip(workers, requests.values(), strict=True):
        worker.clock = clock
        worker.send(request)
    results: dict[int, Result] = {}
    while len(results) < len(workers) and not (grace and grace.expired()):
        event = pool.listen()
        if not event:
            continue
        worker, outcome = event
        rank = ranks[workers.index(worker)]
        if isinstance(outcome, WorkerDeath):
            # A hang shows in every rank that waits for the one that hung.
            return _Answers(results, outcome, "A rank" if outcome.hung else f"The worker of rank {rank}", clock.elapsed)
        worker.clock, worker.previous, results[rank] = None, requests[rank].case, outcome.result
        if outcome.result.status in ("error", "skip"):
            grace = grace or Clock(GRACE_SECONDS, pids)
    return _Answers(results, None, "", clock.elapsed)


def form_group(pool: WorkerPool, limits: Limits, case: Case, groups: Sequence[GroupRank]) -> Result | None:
    """Puts one fresh worker in each of these places. If that fails, returns the result that `case` gets instead."""
    # Fresh workers have joined no group, and no other case has touched their memory.
    if any(worker.previous for worker in pool.workers):
        pool.stop_all()
    try:
        pool.ensure_workers(len(groups))
    except StartupError as error:
        pool.stop_all()
        return unjudged(case, str(error))
    requests = {group.rank: Request(case=case, join=group) for group in groups}
    answers = _ask(pool, requests, max(JOIN_SECONDS, limits.seconds(case)))
    failure = next((result for result in answers.results.values() if result.status != "pass"), None)
    if answers.death and not failure:
        cause = Cause.HUNG if answers.death.hung else Cause.CRASHED
        failure = no_group(case, cause, f"{answers.who.lower()} {answers.death.how}")
    if failure:
        pool.stop_all()
    return failure


def run_on_ranks(pool: WorkerPool, limits: Limits, case: Case, ranks: Sequence[int]) -> Outcome:
    """Runs `case` on the workers of `form_group`. If their process group breaks, all of them are stopped."""
    results, death, who, seconds = _ask(pool, dict.fromkeys(ranks, Request(case=case)), limits.seconds(case))
    errors = [result for result in results.values() if result.status == "error"]
    if death:
        result = limits.lost(case, death, seconds, who)
    elif errors:
        # The first rank to raise is the cause, and the others raise because it left.
        result = errors[0]
    else:
        result = min((results[rank] for rank in sorted(results)), key=lambda each: STATUSES.index(each.status))
    intact = not death and not errors and len(results) == len(ranks)
    if intact:
        limits.survived(result)
    else:
        pool.stop_all()
    return Outcome(result, intact, death is not None and not death.hung)


def _run_by_size(pool: WorkerPool, limits: Limits, cases: Sequence[Case], folder: str) -> Iterator[Result]:
    """Cases with as many ranks share a group while it lasts, since NCCL takes seconds to form one."""
    # Why no group can be formed, for ranks with devices of their own and for ranks that share one.
    failures: dict[bool, Result | None] = {}
    for size, alike in groupby(sorted(cases, key=attrgetter("ranks")), attrgetter("ranks")):
        own_devices, intact = pool.ready.devices >= size, False
        for case in alike:
            if skipped := limits.given_up(case):
                yield skipped
                continue
            if not intact and not failures.get(own_devices):
                name = os.path.join(folder, uuid4().hex)
                groups = [GroupRank(name=name, rank=rank, size=size, own_devices=own_devices) for rank in range(size)]
                failures[own_devices] = form_group(pool, limits, case, groups)
            if failure := failures[own_devices]:
                yield same_outcome(failure, case)
                continue
            result, intact, _ = run_on_ranks(pool, limits, case, range(size))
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
