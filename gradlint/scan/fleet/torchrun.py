"""Runs one rank of `torchrun -m gradlint`. Unlike a lone command it imports torch, to reach torchrun's store."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain

from gradlint.report.display import Report
from gradlint.report.trace.merge import MOST_RANKS
from gradlint.results import Case, Result
from gradlint.scan.fleet.collective_cases import run_on_world, spread
from gradlint.scan.fleet.exchange import Exchange
from gradlint.scan.fleet.world import World
from gradlint.scan.runner import Runner
from gradlint.scan.runner.interrupts import sigterm_interrupts
from gradlint.scan.runner.outcomes import no_worker
from gradlint.scan.runner.runner import in_case_order, stamping
from gradlint.scan.runner.worker_pool import StartupError


def gather(report: Report, world: World) -> Report | None:
    """Every rank of a torchrun job calls this once. Rank 0 gets one report of them all, and the others None.

    Rank 0 waits for the others, unless its own report is partial.
    """
    exchange = Exchange(world.connect(), world, len(report.results))
    exchange.announce(report.environment)
    for result in report.results:
        exchange.publish(result)
    sends_trace = world.rank == 0 or world.size <= MOST_RANKS
    merged = exchange.close(not report.partial, report.coverage, report.trace if sends_trace else None)
    gathered = ("environment", "results", "fleet", "partial", "coverage", "trace")
    return merged and report.model_copy(update={name: getattr(merged, name) for name in gathered})


class TorchrunRank:
    def __init__(self, world: World, runner: Runner) -> None:
        self._world, self._runner = world, runner
        self.pool = runner.pool

    @property
    def flags(self) -> Mapping[str, object]:
        """The settings in force on this rank's device. If it cannot start there are none, and the report says why."""
        try:
            return self._runner.flags
        except StartupError:
            return {}

    def _run_alone(self, exchange: Exchange, cases: Sequence[Case]) -> Iterator[Result]:
        try:
            exchange.announce(self._runner.environment)
        except StartupError as error:
            # Leaving with an error would make torchrun stop the ranks whose devices work.
            yield no_worker(str(error))
        else:
            yield from self._runner.run(cases)

    def report(
        self, cases: Sequence[Case], on_result: Callable[[Result], object] | None = None, command: str | None = None
    ) -> Report | None:
        """Returns the report of the whole fleet on rank 0. `on_result` sees this rank's own results."""
        stamp, finished = stamping(command), False
        alone, together = spread(cases, self._world.size)
        with sigterm_interrupts():
            exchange = Exchange(self._world.connect(), self._world, len(cases))
            try:
                for result in chain(self._run_alone(exchange, alone), run_on_world(self._runner, exchange, together)):
                    exchange.publish(result)
                    if on_result:
                        on_result(result)
                finished = True
            except KeyboardInterrupt:
                pass
            report = exchange.close(finished)
        if not report:
            return None
        return stamp(report.model_copy(update={"results": in_case_order(report.results, [*alone, *together])}))
