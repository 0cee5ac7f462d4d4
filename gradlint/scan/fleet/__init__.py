"""Puts many devices in one report: the ranks of a torchrun job, or the accelerators of this machine."""

from __future__ import annotations

from gradlint.results import Flags
from gradlint.scan.fleet.devices import AllDevices
from gradlint.scan.fleet.torchrun import TorchrunRank, gather
from gradlint.scan.fleet.world import World
from gradlint.scan.runner import Runner

__all__ = ["World", "gather", "runner_for"]


def runner_for(device: str | None, timeout: float, flags: Flags) -> Runner | AllDevices | TorchrunRank:
    """Returns a context manager with a `report` method, which under torchrun returns None on every rank but 0."""
    every = device is not None and device.strip().lower() == "all"
    if world := World.current():
        return TorchrunRank(world, None if every else device, timeout, flags)
    return AllDevices(timeout, flags) if every else Runner(device, timeout, flags)
