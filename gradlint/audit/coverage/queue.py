"""The distinct calls of a run: which are due for a check, in what order they get it, and how many did."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Hashable

from gradlint.audit.coverage.call_site import ATTEMPTS, Entry, Job
from gradlint.call.source_location import Place
from gradlint.results import Coverage, Result

# Shapes that change with every batch make endless distinct calls. Past this many, the oldest live on only as counts.
MOST_ENTRIES = 2048
MOST_FINDINGS_PER_OP = 64


class Ledger:
    def __init__(self) -> None:
        self.entries: dict[Hashable, Entry] = {}
        self.jobs: list[Job] = []
        # The step that is running, counted from 1.
        self.step = 1
        # Whether all layers that share a call are checked on it.
        self.every_use = False
        # What to tell a user about something that happens now, and is not watched.
        self.advice = ""
        self._dropped: Counter[tuple[bool, bool]] = Counter()

    def has_room(self, entry: Entry, use: int) -> bool:
        return use not in entry.taken if self.every_use else not entry.taken

    def queue(self, job: Job) -> None:
        self.jobs.append(job)
        if job.use is not None:
            job.entry.taken.add(job.use)

    def wants(self, key: Hashable) -> bool:
        entry = self.entries.get(key)
        if entry is None:
            return True
        # Once a layer has been tried in vain, all are copied, and the first that gets a gradient is judged.
        its_turn = entry.met == entry.turn % entry.layers or (entry.turn > 0 and not entry.covered)
        its_turn |= self.every_use and entry.met not in entry.judged
        return entry.due > 0 and self.has_room(entry, entry.met) and its_turn

    def meet(self, key: Hashable, make: Callable[[], Entry]) -> Entry:
        if key not in self.entries:
            self.entries[key] = make()
        self.entries[key].met += 1
        return self.entries[key]

    def unchecked(self, op: str, reason: str, *, backward: bool = False) -> None:
        """Something that ran, and of which no more is known."""
        self.entries.setdefault((op, reason), Entry(op, "", "", Place(), backward, reason=reason, due=0))

    def end_pass(self) -> None:
        for entry in self.entries.values():
            entry.layers, entry.met = entry.met or entry.layers, 0

    def new_round(self, whole: bool) -> None:
        """For new code it need not be `whole`: only calls that may now get their first gradient are due."""
        for entry in self.entries.values():
            if entry.shapes and (whole or not entry.backward_checked):
                entry.due = ATTEMPTS

    @property
    def has_retries(self) -> bool:
        return any(entry.due and not (entry.taken or entry.covered) for entry in self.entries.values())

    def work(self, seconds: float) -> None:
        """Does the jobs that should fit, or else one that has waited before.

        Backward calls go first, and one of each op before a second of any.
        """
        deadline, ranks, counts = time.perf_counter() + seconds, {}, Counter[str]()
        for job in self.jobs:
            counts[job.entry.op] += 1
            ranks[id(job)] = not job.urgent, job.entry.covered, job.step, not job.entry.backward, counts[job.entry.op]
        self.jobs.sort(key=lambda job: ranks[id(job)], reverse=True)
        waiting, first = [], True
        try:
            while self.jobs:
                job = self.jobs.pop()
                if (first and job.step < self.step) or job.urgent or time.perf_counter() + job.entry.seconds < deadline:
                    job.do()
                    first = False
                else:
                    waiting.append(job)
        finally:
            self.jobs += waiting
        self._trim()

    def _trim(self) -> None:
        findings = Counter[str]()
        for key, entry in list(self.entries.items()) if len(self.entries) > MOST_ENTRIES else ():
            findings[entry.op] += entry.is_finding
            kept = entry.taken or not entry.dtype or (entry.is_finding and findings[entry.op] <= MOST_FINDINGS_PER_OP)
            if len(self.entries) > MOST_ENTRIES and not kept:
                self._dropped[entry.backward, self.entries.pop(key).covered] += 1

    def results(self) -> tuple[Result, ...]:
        """Calls that differ only in what an id does not show, such as strides, are numbered."""
        counts, results = Counter[str](), []
        for result in map(Entry.result, self.entries.values()):
            counts[result.id] += 1
            numbered = f"{result.id}/{counts[result.id]}"
            results.append(result if counts[result.id] == 1 else result.model_copy(update={"id": numbered}))
        if unjudged := sum(entry.unjudged for entry in self.entries.values()):
            reason = f"{unjudged:,} more, as in identical layers, are like a call that was checked, but were not judged"
            reason += " on their own values; --at STEP judges all that a step makes"
            results.append(Entry("repeated calls", "", "", Place(), reason=reason).result())
        return tuple(results)

    def coverage(self, checked_steps: int) -> Coverage:
        counts = self._dropped + Counter((entry.backward, entry.covered) for entry in self.entries.values())
        return Coverage(
            steps=self.step - 1,
            checked_steps=checked_steps,
            calls=counts.total(),
            checked=counts[True, True] + counts[False, True],
            backward_calls=counts[True, True] + counts[True, False],
            backward_checked=counts[True, True],
        )
