"""The call sites of a run: which are due for a check, in what order they get it, and how many did."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable

from gradlint.audit.coverage.call_site import CallSite, Job
from gradlint.audit.coverage.weights import WeightPaths
from gradlint.results import Coverage, Result

# Shapes that change with every batch make endless call sites. Past this many, the oldest live on only as counts.
MOST_SITES = 2048
MOST_FINDINGS_PER_OP = 64
# A list of names in a report, such as that of the calls that were not judged, is cut off after this many.
MOST_NAMED = 32
_MOST_SIBLINGS = 16


def _label(site: CallSite) -> str:
    where = site.location.module or site.location.source
    return site.op + (f" in {where}" if where else "") + (" (ignored)" if site.is_ignored else "")


def with_distinct_ids(results: Iterable[Result]) -> list[Result]:
    """Numbers each result whose id an earlier one has."""
    counts, distinct = Counter[str](), []
    for result in results:
        counts[result.id] += 1
        numbered = f"{result.id}/{counts[result.id]}"
        distinct.append(result if counts[result.id] == 1 else result.model_copy(update={"id": numbered}))
    return distinct


class CheckQueue:
    def __init__(self) -> None:
        self.sites: dict[Hashable, CallSite] = {}
        self.jobs: list[Job] = []
        # This is the training step that is running, counted from 1.
        self.step = 1
        # On a step that `--at` names, every use of a site is checked, and not only the one whose turn it is.
        self.every_use = False
        # This tells a user how to get a check of something that happens now and is not recorded.
        self.advice = ""
        # The sites that were dropped are counted by whether they had a backward, and whether they were covered.
        self._dropped: Counter[tuple[bool, bool]] = Counter()
        # Of those with a backward, one is kept for each place and each way to end.
        self._dropped_sites: dict[Hashable, CallSite] = {}
        # These are the latest sites at each place.
        self._by_place: dict[Hashable, list[CallSite]] = defaultdict(list)
        self.weight_paths = WeightPaths()
        self.backward_passes, self._has_run_job = 0, False
        # This step is checked only for what earlier ones left, and so not for new shapes at a place that had its turn.
        self.only_retries = False

    def accepts(self, site: CallSite, use: int) -> bool:
        """Returns whether a job for this use may be added. A site normally has only one job waiting."""
        return use not in site.queued_uses if self.every_use else not site.queued_uses

    def add(self, job: Job) -> None:
        self.jobs.append(job)
        if job.use is not None:
            job.site.queued_uses.add(job.use)

    def wants(self, key: Hashable) -> bool:
        """Returns whether the next call with this key should be copied for a check."""
        site = self.sites.get(key)
        if site is None:
            return True
        use = site.uses_so_far
        # Once one use has been copied in vain, all are copied, and the first that gets a gradient is judged.
        its_turn = use == site.turn % site.uses_per_pass or (site.turn > 0 and not site.covered)
        its_turn |= self.every_use and use not in site.judged_uses
        return site.is_due and self.accepts(site, use) and its_turn

    def count_use(self, key: Hashable, new_site: Callable[[], CallSite]) -> tuple[CallSite, int]:
        """Counts a call, and returns its site and which use of the site it is."""
        if key not in self.sites:
            self.sites[key] = new_site()
        site = self.sites[key]
        site.uses_so_far += 1
        return site, site.uses_so_far - 1

    def list_unchecked(self, op: str, reason: str, *, has_backward: bool = False) -> CallSite:
        """Lists something that ran but cannot be checked as a `skip`, once for each reason."""
        site = self.sites.setdefault((op, reason), CallSite(op, has_backward=has_backward))
        site.give_up(reason)
        return site

    def admit(self, site: CallSite, differentiable: bool) -> bool:
        """Takes a new site, and returns whether to check it now. It goes on with the shares of any that it follows."""
        site.first_pass = self.backward_passes
        earlier = [other for other in self._by_place[site.place] if other.first_pass < site.first_pass]
        self._by_place[site.place] = [*self._by_place[site.place][-_MOST_SIBLINGS:], site]
        # The same line under no_grad, as for a target, shows nothing of its backward.
        earlier = [other for other in earlier if other.has_backward or not differentiable]
        if unfinished := [other for other in earlier if other.shares.count > 1 and not other.shares.have_all_passed]:
            site.shares = unfinished[-1].shares
        elif self.only_retries and any(other.covered or other.queued_uses for other in earlier):
            site.leave_to_others()
            return False
        return True

    def end_pass(self) -> None:
        for site in self.sites.values():
            site.uses_per_pass, site.uses_so_far = site.uses_so_far or site.uses_per_pass, 0

    def new_round(self, all_sites: bool) -> None:
        """Makes sites due again. A round for new code needs only those that may now get their first gradient."""
        sites = [site for site in self.sites.values() if site.shapes]
        # Where memory was short, the sites that got none last time have it first.
        passed_over = [site for site in sites if site.lacked_room and site.covered and site.is_due]
        for site in sites:
            in_turn = self.every_use or not passed_over or site in passed_over
            if (all_sites and in_turn) or not (site.covered and site.backward_checked):
                site.make_due()

    @property
    def has_retries(self) -> bool:
        return any(site.is_due and not (site.queued_uses or site.covered) for site in self.sites.values())

    def made_progress(self) -> bool:
        """Returns whether a check has run since the last call, while a site that is not covered waits for room."""
        has_run, self._has_run_job = self._has_run_job, False
        waiting = (site for site in self.sites.values() if site.lacked_room or site.shares.count > 1)
        return has_run and any(site.is_due and not site.covered for site in waiting)

    def run_jobs(self, seconds: float) -> None:
        """Runs the jobs that should fit in this time. If none does, it runs one that has waited since an earlier step.

        Urgent jobs go first, then sites that were never covered, older jobs, and calls with a backward. Among equals,
        one job of each op runs before a second of any.
        """
        deadline, ranks, per_op = time.perf_counter() + seconds, {}, Counter[str]()
        for job in self.jobs:
            per_op[job.site.op] += 1
            ranks[id(job)] = not job.urgent, job.site.covered, job.step, not job.site.has_backward, per_op[job.site.op]
        self.jobs.sort(key=lambda job: ranks[id(job)], reverse=True)
        waiting, ran_one = [], False
        try:
            while self.jobs:
                job = self.jobs.pop()
                overdue = job.step < self.step and not ran_one
                if overdue or job.urgent or time.perf_counter() + job.site.seconds < deadline:
                    job.run()
                    ran_one = self._has_run_job = True
                else:
                    waiting.append(job)
        finally:
            self.jobs += waiting
        self._drop_oldest()

    def _drop_oldest(self) -> None:
        findings = Counter[str]()
        for key, site in list(self.sites.items()):
            if len(self.sites) <= MOST_SITES:
                return
            findings[site.op] += site.is_finding
            kept_finding = site.is_finding and findings[site.op] <= MOST_FINDINGS_PER_OP
            if site.dtype and not site.queued_uses and not kept_finding:
                self._dropped[site.has_backward, self.sites.pop(key).covered] += 1
                if site.has_backward:
                    self._dropped_sites[site.place, site.covered, site.is_hopeless] = site

    def results(self) -> tuple[Result, ...]:
        """Returns each site's result. Sites that differ only in what an id omits, such as strides, are numbered."""
        gaps = {site for site in self._unjudged_sites() if not site.is_ignored}
        results = with_distinct_ids(site.result(unjudged=site in gaps) for site in self.sites.values())
        if unjudged := sum(site.unjudged_uses for site in self.sites.values()):
            reason = f"{unjudged:,} more, as in identical layers, are like a call that was checked, but were not judged"
            reason += " on their own values; --at STEP judges all that a step makes"
            results.append(CallSite("repeated calls", skip_reason=reason).result())
        return tuple(results)

    def _unjudged_sites(self) -> list[CallSite]:
        """Returns the sites that carried a gradient, and were not judged.

        One that only had no turn does not count if the same code was judged in another pass, on another shape.
        """
        sites = [site for site in (*self.sites.values(), *self._dropped_sites.values()) if site.has_backward]
        judged_in = defaultdict(set)
        for site in sites:
            if site.covered:
                judged_in[site.place].add(site.first_pass)
        uncovered = [site for site in sites if not site.covered]
        return [site for site in uncovered if site.is_hopeless or not judged_in[site.place] - {site.first_pass}]

    def coverage(self, checked_steps: int) -> Coverage:
        unjudged = self._unjudged_sites()
        weights, judged_weights = self.weight_paths.counts([site.place for site in unjudged])
        counts = self._dropped + Counter((site.has_backward, site.covered) for site in self.sites.values())
        return Coverage(
            steps=self.step - 1,
            checked_steps=checked_steps,
            calls=counts.total(),
            checked=counts[True, True] + counts[False, True],
            backward_calls=counts[True, True] + counts[True, False],
            backward_checked=counts[True, True],
            backward_passes=self.backward_passes,
            weights=weights,
            judged_weights=judged_weights,
            unjudged=sum(not site.is_ignored for site in unjudged),
            not_judged=tuple(dict.fromkeys(map(_label, unjudged)))[:MOST_NAMED],
        )
