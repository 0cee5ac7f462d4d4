"""Runs the cases that need ranks on a whole fleet, with one worker on each of its devices."""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Iterator, Sequence

from gradlint.results import Case, Cause, Result
from gradlint.scan.cases import make_case, probe_of
from gradlint.scan.fleet.exchange import Abandoned, Exchange
from gradlint.scan.fleet.world import World
from gradlint.scan.runner import Runner
from gradlint.scan.runner.messages import GroupRank
from gradlint.scan.runner.outcomes import no_group, same_outcome
from gradlint.scan.runner.ranks import form_group, run_on_ranks
from gradlint.scan.runner.worker_pool import StartupError

# Every rank draws the inputs of the whole fleet, so a case that would grow past this keeps its local ranks.
_MOST_ELEMENTS = 1 << 22


def spread(cases: Sequence[Case], size: int) -> tuple[list[Case], list[Case]]:
    """Returns the cases that each device runs by itself, and those that all `size` of them run together."""
    alone, together = [], {}
    for case in cases:
        probe = probe_of(case).at_ranks(size) if case.ranks > 1 else None
        if probe and probe.ranks == size and (case.ranks == size or probe.workload().elements <= _MOST_ELEMENTS):
            wide = make_case(probe, case.axes, case.seed, case.fault)
            together[wide.id, wide.seed] = wide
        else:
            alone.append(case)
    return alone, list(together.values())


def _skipped(case: Case, reason: str) -> Result:
    return Result(**dict(case), status="skip", message=f"Not judged, because {reason}.")


def _has_worker(runner: Runner) -> bool:
    try:
        runner.pool.ensure_workers(1)
    except StartupError:
        return False
    return True


def _owns_its_device(runner: Runner, world: World) -> bool:
    """Ranks share a device when a node has too few, or when `--device cuda:0` names one for all."""
    return world.local_size == 1 or runner.environment.device.endswith(f":{world.local_rank}")


def _in_step(runner: Runner, exchange: Exchange, waiting: deque[Case]) -> Iterator[Result]:
    """Runs the cases on all ranks in step. Every rank casts the same votes in order, whatever happens to its worker."""
    world, pool = exchange.world, runner.pool
    plan = hashlib.sha256(repr([(case.id, case.seed) for case in waiting]).encode()).hexdigest()
    if exchange.vote(exchange.store.compare_set("plan", "", plan).decode() != plan):
        yield from (_skipped(case, "the ranks were not given the same cases") for case in waiting)
        return
    pool.stop_all()
    own_devices = not exchange.vote(not (_has_worker(runner) and _owns_its_device(runner, world)))
    generation, is_formed = 0, False
    while waiting:
        case = waiting[0]
        if exchange.vote(bool(runner.limits.given_up(case)) or not _has_worker(runner)):
            yield _skipped(waiting.popleft(), "some rank cannot start a worker, or keeps losing it to this probe")
            continue
        if not is_formed:
            name = f"{world.prefix}/{generation}"
            group = GroupRank(name=name, rank=world.rank, size=world.size, torchrun=True, own_devices=own_devices)
            failure = form_group(pool, runner.limits, case, [group])
            if exchange.vote(failure is not None):
                failure = failure or no_group(case, Cause.RAISED, "another rank could not join it")
                yield from (same_outcome(failure, each) for each in waiting)
                return
        result, intact, crashed = run_on_ranks(pool, runner.limits, case, [world.rank])
        is_formed = not exchange.vote(not intact)
        if not is_formed:
            generation += 1
            pool.stop_all()
            if exchange.vote(crashed) and not crashed and not intact:
                result = _skipped(case, "the worker of another rank crashed in this case")
        waiting.popleft()
        # Rank 0 judges what all the ranks computed. A pass on another means only that it ran to the end.
        if world.rank == 0 or result.status != "pass":
            yield result


def run_on_world(runner: Runner, exchange: Exchange, cases: Sequence[Case]) -> Iterator[Result]:
    waiting = deque(cases)
    try:
        if waiting:
            yield from _in_step(runner, exchange, waiting)
    except Abandoned:
        yield from (_skipped(case, "some rank has stopped") for case in waiting)
