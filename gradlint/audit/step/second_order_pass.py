"""Accounts for the autograd nodes that one call's backward makes under `create_graph`, and queues their check."""

from __future__ import annotations

import sys
from collections.abc import Collection
from functools import partial

from torch import Tensor

from gradlint.audit import opaque, second_order
from gradlint.audit.capture.copies import Capture, NoRoom
from gradlint.audit.capture.invocation import Invocation
from gradlint.audit.coverage.call_site import CallSite, Job
from gradlint.audit.coverage.unseen_nodes import grad_fns, mark_recorded
from gradlint.audit.step.context import AuditContext
from gradlint.call.replay import Named
from gradlint.device.generators import GeneratorStates
from gradlint.errors import Unsupported


class SecondOrderPass:
    def __init__(self, context: AuditContext, call: Invocation, first: CallSite) -> None:
        self.context, self.call, self._first = context, call, first
        # It has a site of its own once a gradient has come that has a graph.
        self._site: CallSite | None = None
        context.unseen_nodes.has_second_order = True

    def mark(self, terms: list[Tensor | None]) -> None:
        """Takes terms of the call's gradients. All nodes behind them that no call has claimed are from this pass."""
        if nodes := grad_fns(terms):
            first, name = self._first, f"{self.call.name} (second derivative)"
            new_site = CallSite(name, first.dtype, first.shapes, first.location, has_backward=True)
            self._site = self.context.queue.sites.setdefault((self.call.key, "second order"), new_site)
            mark_recorded(nodes, numbers=range(sys.maxsize), place=self._site.place)

    def queue_check(
        self, inputs: Named | None, grad_outputs: Named, names: Collection[str], generators: GeneratorStates | None
    ) -> None:
        """`inputs` is None if they could not be kept. The pass was for the gradients of those in `names`."""
        site, context, call = self._site, self.context, self.call
        if site is None or not site.is_due or site.queued_uses:
            return
        if call.obstacle or opaque.is_opaque(call) or call.is_sharded:
            site.give_up(call.obstacle or "second derivatives are judged only for torch's own functions")
        elif inputs is not None:
            try:
                capture = Capture(call, inputs, grad_outputs, context.copies, generators)
            except (NoRoom, Unsupported):
                return
            for name, grad_output in grad_outputs.items():
                capture.add_grad_output(name, grad_output)
            run_check = partial(capture.as_it_ran, second_order.check, names, context.settings)
            context.queue.add(Job(site, site.location, context.queue.step, run_check, use=0))
