"""The random generators that a call may draw from: torch's on the host and the device, NumPy's and Python's."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from gradlint.device.runtime import ask


@dataclass(frozen=True)
class GeneratorStates:
    device: torch.device
    python: Any
    numpy: Any
    on_host: Tensor
    on_device: Tensor | None

    @staticmethod
    def now(device: torch.device) -> GeneratorStates:
        own = ask(device, "get_rng_state", device)
        return GeneratorStates(device, random.getstate(), numpy.random.get_state(), torch.get_rng_state(), own)

    def restore(self) -> None:
        random.setstate(self.python)
        numpy.random.set_state(self.numpy)
        torch.set_rng_state(self.on_host)
        if self.on_device is not None:
            ask(self.device, "set_rng_state", self.on_device, self.device)


@contextmanager
def generators_preserved(device: torch.device) -> Iterator[GeneratorStates]:
    """Yields the present states, and puts them back when the block ends."""
    states = GeneratorStates.now(device)
    try:
        yield states
    finally:
        states.restore()
