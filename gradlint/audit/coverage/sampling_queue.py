"""The queue for one test, which has no later steps on which the uses of a call could take turns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from gradlint.audit.coverage.call_site import CallSite, Job
from gradlint.audit.coverage.queue import CheckQueue

# Of each distinct call, the first uses are copied, and the first of those that get a gradient are judged.
COPIED_USES, JUDGED_USES = 16, 4


class SamplingQueue(CheckQueue):
    """It numbers the uses of a site through the whole test, and takes only checks of a backward pass."""

    def __init__(self) -> None:
        super().__init__()
        # A forward pass may be followed by any number of backward passes, each for some of its inputs.
        self._checks: Counter[tuple[CallSite, frozenset[str]]] = Counter()

    def wants(self, key: Hashable) -> bool:
        site = self.sites.get(key)
        if site is None:
            return True
        # A site whose first uses had no backward pass, as in a search, is copied until one has.
        has_turn = site.uses_so_far < COPIED_USES or (self.backward_passes > 0 and not site.queued_uses)
        return site.is_due and has_turn and len(site.queued_uses) < JUDGED_USES

    def accepts(self, site: CallSite, use: int) -> bool:
        return site.has_backward

    def add(self, job: Job) -> None:
        self._checks[job.site, job.gradients] += 1
        if self._checks[job.site, job.gradients] <= JUDGED_USES:
            super().add(job)

    def end_pass(self) -> None:
        for site in self.sites.values():
            site.uses_per_pass = site.uses_so_far or 1
