"""What the recorded calls and optimizer steps of one audit share."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from gradlint.audit.capture.copies import MemoryLimit
from gradlint.audit.coverage.call_site import internal_failure
from gradlint.audit.coverage.queue import CheckQueue
from gradlint.audit.coverage.sampling_queue import SamplingQueue
from gradlint.audit.coverage.unseen_nodes import UnseenNodes
from gradlint.audit.nan.batch import BatchReader
from gradlint.audit.nan.findings import NanFindings
from gradlint.audit.nan.propagation import NanTracker
from gradlint.audit.rules.dispatch import StepRules
from gradlint.audit.settings import Settings
from gradlint.audit.trace.tracer import Tracer
from gradlint.call.source_location import Locator
from gradlint.device.runtime import is_capturing
from gradlint.torch_private import next_sequence_number, unobserved

T = TypeVar("T")
_CAPTURED = "nothing can be read while it is captured, and its replays run no Python, so they are not counted as steps"


class AuditContext:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.locator = settings, Locator()
        self.queue = SamplingQueue() if settings.is_test else CheckQueue()
        self.copies = MemoryLimit(settings.half_memory)
        self.unseen_nodes = UnseenNodes(self.queue, settings.ignore)
        self.nan_findings = NanFindings(self.queue, settings, self.locator)
        self.nan_tracker = NanTracker(self.nan_findings, self.copies)
        self.batches = BatchReader(self.guarded)
        # This is the accelerator that the program last used, if it has used one.
        self.device = torch.device("cpu")
        # Training is taken to begin with the first call that requires a gradient.
        self.training_began: float | None = None
        # This is the time that gradlint's own code has taken in this step.
        self.own_seconds = 0.0
        # This counts the autograd nodes that it has made since the run began.
        self.own_nodes = 0
        self._guard_depth = 0
        # The backward passes that run now are not the program's own: they are those of `check` or `gradcheck`.
        self.is_paused = False
        self.rules = StepRules(settings, self.guarded)
        self.tracer = Tracer(settings, self.guarded)

    def note_training(self) -> None:
        self.training_began = self.training_began or time.perf_counter()

    def note_device(self, device: torch.device) -> None:
        if device.type not in ("cpu", "meta"):
            self.device = device

    def meets_graph_capture(self) -> bool:
        """Returns whether the device is capturing a graph, and lists that graph as unchecked if so."""
        if not is_capturing(self.device):
            return False
        self.queue.list_unchecked("a captured graph", _CAPTURED)
        return True

    @property
    def in_own_code(self) -> bool:
        return self._guard_depth > 0 or self.is_paused

    def guarded(self, work: Callable[..., T]) -> Callable[..., T | None]:
        """Wraps gradlint's own code, so that the program's modes do not see it and its failure is only a `skip`.

        During a graph capture the code does not run. A wait for the device would end the capture with an error, and any
        kernel would become part of the program's graph.
        """

        def guard(*args: Any) -> T | None:
            started, first_node = time.perf_counter(), next_sequence_number()
            self._guard_depth += 1
            try:
                if self.meets_graph_capture():
                    return None
                with unobserved():
                    return work(*args)
            except Exception as error:
                self.queue.list_unchecked("a call", internal_failure(error), has_backward=True)
                return None
            finally:
                self._guard_depth -= 1
                self.own_seconds += time.perf_counter() - started
                if not self._guard_depth:
                    self.own_nodes += next_sequence_number() - first_node

        return guard
