"""Sees each call of a checked step, and never lets a failure of its own reach the program."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor

from gradlint.audit.capture.copies import Allowance
from gradlint.audit.capture.invocation import Invocation, is_capturing
from gradlint.audit.capture.recorded_call import Trace
from gradlint.audit.coverage.call_site import trouble
from gradlint.audit.coverage.queue import Ledger
from gradlint.audit.coverage.unseen_nodes import Census, claim, makers
from gradlint.audit.latitude import ambiguity
from gradlint.audit.nan.origin import Trail
from gradlint.audit.settings import Settings
from gradlint.call.source_location import Places
from gradlint.torch_private import is_transforming, next_sequence_number, sequence_number, tree_flatten, unobserved

T = TypeVar("T")
Begun = tuple[Trace, dict[str, Tensor]]

# Inputs stay where they are until the backward pass has been, and that may be on an accelerator.
HELD_BYTES = 256 << 20
# A step is no longer watched after so many calls before one backward pass (see census.MOST_NODES), or so many passes.
MOST_CALLS, MOST_PASSES = 15_000, 8


def _claim(results: list[Any], given: set[Any], first: int) -> None:
    """The inputs are among the results, since a call may change them in place."""
    numbers = range(first, next_sequence_number())
    claim((node for node in makers(tree_flatten(results)[0]) if sequence_number(node) in numbers), given, numbers)


class Observer:
    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self.ledger, self.settings = ledger, settings
        self.places, self.trail = Places(), Trail(ledger, settings)
        self.census = Census(ledger)
        self.copies, self.held = Allowance(settings.half_memory), Allowance(0)
        self.device = torch.device("cpu")
        # A trace lives as long as the autograd nodes that it listens to, unless it has a capture.
        self.traces: WeakSet[Trace] = WeakSet()
        self.captured: list[Trace] = []
        self._carried: WeakSet[Trace] = WeakSet()
        # When training began: the first call that needs a gradient.
        self.started: float | None = None
        self.own_seconds = 0.0
        self.calls = self.passes = 0
        # Whether gradlint's own code is running.
        self.busy = 0

    def start(self) -> None:
        self.started = self.started or time.perf_counter()

    def begin_step(self, closely: bool) -> None:
        """`closely` where a NaN is expected, and worth more memory."""
        self.held.limit = self.settings.half_memory if closely else min(HELD_BYTES, self.settings.half_memory)
        self.calls = self.passes = 0
        self.census.begin_step()
        self.ledger.advice = f"run again with --at {self.ledger.step}"

    @property
    def tired(self) -> bool:
        return self.calls > MOST_CALLS or self.passes >= MOST_PASSES

    def shielded(self, work: Callable[..., T]) -> Callable[..., T | None]:
        def shield(*args: Any) -> T | None:
            started = time.perf_counter()
            self.busy += 1
            try:
                with unobserved():
                    return work(*args)
            except Exception as error:
                self.ledger.unchecked("a call", trouble(error))
                return None
            finally:
                self.busy -= 1
                self.own_seconds += time.perf_counter() - started

        return shield

    def _before(self, describe: Callable[[], Invocation]) -> Begun | None:
        call = describe()
        tensors = call.take_tensors()
        if not any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors.values()):
            return None
        if is_capturing(call.device):
            self.ledger.unchecked(call.name, "it ran while a CUDA graph was being captured")
            return None
        if call.device.type not in ("cpu", "meta"):
            self.device = call.device
        call.obstacle = call.obstacle or ambiguity(call)
        if call.name in self.settings.ignore:
            call.obstacle = "it was ignored on request"
        return Trace(self, call, tensors), tensors

    def begin(self, describe: Callable[[], Invocation]) -> Begun | None:
        if self.tired or is_transforming():
            return None
        self.calls += 1
        return self.shielded(self._before)(describe)

    def finish(self, begun: Begun | None, result: Any, node: Any = None) -> None:
        """`node` is that of a custom Function, whose outputs do not have it yet."""
        if begun:
            self.shielded(begun[0].returned)(begun[1], result, node)

    def call(self, describe: Callable[[], Invocation], run: Callable[[], T]) -> T:
        """`run()`, which is the call that `describe()` gives."""
        first, begun = next_sequence_number(), self.begin(describe)
        if not begun:
            return run()
        given = self.shielded(makers)(begun[1].values()) or set()
        result = run()
        self.finish(begun, result)
        self.shielded(_claim)([result, *begun[1].values()], given, first)
        return result

    def after_backward(self, whole: bool) -> None:
        self.passes += 1
        if self.tired:
            self.ledger.advice = f"only {MOST_PASSES} backward passes of a step are watched, {MOST_CALLS:,} calls each"
        else:
            self.calls = 0
        for trace in [trace for trace in self.traces if trace.parts]:
            trace.close(whole)
        self.captured = [trace for trace in self.captured if trace.capture]
        self.ledger.end_pass()
        self.trail.end_pass()

    def end_step(self, last: bool = False) -> None:
        """A GAN's generator runs before the critic's step and gets its gradient after it, so a copy waits one step."""
        waiting = [] if last else [t for t in self.captured if t.awaits_backward and t not in self._carried]
        self._carried = WeakSet(waiting)
        for trace in (*self.captured, *self.traces):
            if trace not in self._carried:
                trace.close(False)
        self.captured = waiting
        self.ledger.end_pass()
        self.trail.end_pass()
