"""Puts many devices in one report: the ranks of a torchrun job, or the accelerators of this machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from gradlint.results import Flags
from gradlint.scan.fleet.devices import AllDevices
from gradlint.scan.fleet.torchrun import TorchrunRank, gather
from gradlint.scan.fleet.world import World
from gradlint.scan.runner import Runner

__all__ = ["World", "gather", "runner_for"]


@contextmanager
def runner_for(device: str | None, timeout: float | None, flags: Flags) -> Iterator[Runner | AllDevices | TorchrunRank]:
    """Yields an object with a `report` method, which under torchrun returns None on every rank but 0."""
    every = device is not None and device.strip().lower() == "all"
    new_runner = partial(Runner, None if every else device, timeout, flags)
    if world := World.current():
        with new_runner(workers=1, local_rank=world.local_rank) as runner:
            yield TorchrunRank(world, runner)
    else:
        with new_runner() as runner:
            yield AllDevices(runner, new_runner) if every else runner
