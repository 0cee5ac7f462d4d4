"""`--device all`: every accelerator of this machine, side by side. A device's rank is its index."""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from gradlint.report.display import Report
from gradlint.results import Case, Member, Result
from gradlint.scan.fleet.collective_cases import spread
from gradlint.scan.fleet.merge import Merger, encode, folds
from gradlint.scan.runner import Runner
from gradlint.scan.runner.interrupts import sigterm_interrupts
from gradlint.scan.runner.outcomes import no_worker
from gradlint.scan.runner.runner import in_case_order, stamping
from gradlint.scan.runner.worker_pool import StartupError

OnResult = Callable[[Result], object]


class AllDevices:
    def __init__(self, first: Runner, new_runner: Callable[..., Runner]) -> None:
        self._first, self._new_runner = first, new_runner
        self.pool = first.pool

    @property
    def flags(self) -> Mapping[str, object]:
        return self._first.flags

    def report(self, cases: Sequence[Case], on_result: OnResult | None = None, command: str | None = None) -> Report:
        stamp, count = stamping(command), self._first.pool.ready.devices
        if count <= 1:
            return self._first.report(cases, on_result, command)
        with ExitStack() as stack:
            others = [stack.enter_context(self._new_runner(local_rank=index)) for index in range(1, count)]
            return stamp(side_by_side([self._first, *others], cases, on_result))


def side_by_side(runners: Sequence[Runner], cases: Sequence[Case], on_result: OnResult | None = None) -> Report:
    """Runs the cases on all runners at once. `on_result` sees the first's results, and collective cases get no rank."""
    alone, together = spread(cases, len(runners))
    merger, lock = Merger(len(runners), folds(len(runners), len(cases))), threading.Lock()
    for runner in runners:
        runner.runners_on_host = len(runners)

    def examine(rank: int) -> None:
        member = merger.members[rank] = Member(rank=rank, host=socket.gethostname())
        try:
            member = merger.members[rank] = member.model_copy(update={"environment": runners[rank].environment})
            results = runners[rank].run(alone)
        except StartupError as error:
            results = iter([no_worker(str(error))])
        for result in results:
            with lock:
                merger.add(rank, encode(result))
            if on_result and rank == 0:
                on_result(result)
        merger.members[rank] = member.model_copy(update={"finished": True})

    spanning: list[Result] = []
    partial = True
    with sigterm_interrupts(), ThreadPoolExecutor(len(runners)) as threads, suppress(KeyboardInterrupt):
        try:
            list(threads.map(examine, range(len(runners))))
            spanning.extend(runners[0].run(together))
            partial = False
        finally:
            for runner in runners:
                runner.pool.interrupted = partial
    report = merger.report()
    results = in_case_order([*report.results, *spanning], [*alone, *together])
    return report.model_copy(update={"results": results, "partial": partial})
