"""Keeps a check from touching the program that it is about."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import psutil
import torch
from torch import Tensor

from gradlint.device.flags import autocast_dtype
from gradlint.device.generators import generators_preserved
from gradlint.torch_private import TorchDispatchMode, unobserved

COLLECTIVE = "it communicates with other ranks, and a collective is never made twice"


class Refused(BaseException):
    """This is not an Exception, so that neither the user's function nor the oracle carries on without the op."""


class OutOfRoom(Refused):
    pass


class ReplayGuard(TorchDispatchMode):
    """Stops code that gradlint does not know from reaching other ranks, or from outgrowing the memory limit."""

    supports_higher_order_operators = True

    def __init__(self, memory: float) -> None:
        super().__init__()
        self.process = psutil.Process()
        self.most, self.unmeasured = self.process.memory_info().rss + memory, 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace or "symm_mem" in op.namespace:
            raise Refused(COLLECTIVE)
        result = op(*args, **(kwargs or {}))
        self.unmeasured += result.numel() if isinstance(result, Tensor) else 0
        if self.unmeasured > 1 << 18:
            self.unmeasured = 0
            if self.process.memory_info().rss > self.most:
                raise OutOfRoom("its float64 run outgrows the memory limit")
        return result


# While a test is audited, this holds the function that pauses its audit for a block.
audit_pauses: list[Callable[[], AbstractContextManager[Any]]] = []


@contextmanager
def unaudited() -> Iterator[None]:
    """Hides the backward passes of a check from the audit of the test that asked for it."""
    with audit_pauses[-1]() if audit_pauses else nullcontext():
        yield


@contextmanager
def isolated(device: torch.device | None) -> Iterator[None]:
    """Runs a block outside the program's modes, autocast and anomaly detection, and restores its generators."""
    device = device or torch.device("cpu")
    with ExitStack() as stack:
        stack.enter_context(unobserved())
        stack.enter_context(generators_preserved(device))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        for kind in {"cpu", device.type}:
            if autocast_dtype(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield
