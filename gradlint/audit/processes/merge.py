"""Makes one report from the journal of a run."""

from __future__ import annotations

import os
import socket
from collections.abc import Collection, Sequence
from itertools import count

from gradlint.audit.processes.journal import Entry
from gradlint.report.display import Report
from gradlint.report.trace.merge import merged_traces
from gradlint.results import Cause, Coverage, Environment, Member, Result
from gradlint.scan.fleet.merge import merged_coverage

# A process that left no report is listed under this op, which `--ignore` accepts.
LOST_OP = "subprocess"
_LONGEST_COMMAND = 80


def _name(entry: Entry) -> str:
    program, _, rest = entry.command.partition(" ")
    if not os.path.basename(program).startswith("python"):
        rest = entry.command
    # The command of a multiprocessing worker is only the code that starts it.
    command = "a multiprocessing worker" if "from multiprocessing." in rest else rest or program
    shown = command if len(command) <= _LONGEST_COMMAND else f"{command[: _LONGEST_COMMAND - 3]}..."
    return f"{shown}, pid {entry.pid}" if entry.pid else shown


def _has_trained(report: Report) -> bool:
    return bool(report.coverage and (report.coverage.backward_passes or report.coverage.steps))


def _telling_reports(entries: Sequence[Entry]) -> list[list[Report]]:
    """Returns each entry's reports. Once any has trained, one that only launched or evaluated needs a finding."""
    reports = [report for entry in entries for report in entry.reports]
    kept = [report for report in reports if _has_trained(report) or report.findings]
    if not any(map(_has_trained, reports)):
        kept = [report for report in reports if report.results] or reports[:1]
    return [[report for report in entry.reports if any(report is other for other in kept)] for entry in entries]


def _ranks(entries: Sequence[Entry]) -> list[int]:
    """A process keeps its rank in torch.distributed, unless an earlier one has it. The rest take the free numbers."""
    wanted = [entry.rank for entry in entries]
    free = (rank for rank in count() if rank not in wanted)
    return [next(free) if rank is None or rank in wanted[:place] else rank for place, rank in enumerate(wanted)]


def _lost(entry: Entry, number: int, ignored: bool) -> Result:
    if entry.state == "unfollowed":
        what = f"could not be followed, since {entry.reason}"
    elif entry.is_awaited:
        what = "was still running when the script ended"
    else:
        what = "was killed or crashed before it saved its report"
    advice = "it was ignored on request" if ignored else f"if it need not be audited, pass --ignore {LOST_OP}"
    return Result(
        id=f"run/{LOST_OP}/{number}",
        probe="run",
        op=LOST_OP,
        dtype="",
        status="skip",
        unjudged=not ignored,
        cause=None if ignored else Cause.CRASHED.value,
        message=f"a process ({_name(entry)}) {what}; {advice}",
    )


def _coverage_of(lost: Result) -> Coverage:
    nothing = Coverage(steps=0, checked_steps=0, calls=0, checked=0, backward_calls=0, backward_checked=0)
    name = "a child process" if lost.unjudged else "a child process (ignored)"
    return nothing.model_copy(update={"backward_passes": 0, "unjudged": int(lost.unjudged), "not_judged": (name,)})


def merged(entries: Sequence[Entry], ignore: Collection[str]) -> Report | None:
    """Returns None if no process has a report or was lost. Several processes with results become a fleet."""
    unfinished = [entry for entry in entries if entry.state != "done"]
    lost = [_lost(entry, number, LOST_OP in ignore) for number, entry in enumerate(unfinished, 1)]
    parts = [
        (entry, reports)
        for entry, reports in zip(entries, _telling_reports(entries), strict=True)
        if reports or entry.state in ("training", "checking")
    ]
    reports = [report for _, own in parts for report in own]
    if not (reports or lost):
        return None
    results = [result for report in reports for result in report.results]
    fleet = []
    if len(parts) > 1:
        results, host = [], socket.gethostname()
        ranked = zip(_ranks([entry for entry, _ in parts]), parts, strict=True)
        for rank, (entry, own) in sorted(ranked, key=lambda part: part[0]):
            environment, finished = own[0].environment if own else None, entry.state == "done"
            fleet.append(Member(rank=rank, host=host, process=_name(entry), environment=environment, finished=finished))
            results += [r.model_copy(update={"rank": rank, "host": host}) for report in own for r in report.results]
    trained = [report for report in reports if _has_trained(report)] or reports
    coverages = [report.coverage for report in trained if report.coverage]
    return Report(
        environment=trained[0].environment if trained else Environment(torch="unknown", device="an unknown device"),
        results=(*results, *lost),
        fleet=tuple(fleet),
        coverage=merged_coverage([*coverages, *map(_coverage_of, lost)]),
        trace=merged_traces([report.trace for report in trained]),
    )
