"""Sets the time limit of a case, and makes the results for cases that gave none."""

from __future__ import annotations

from collections import Counter

from gradlint.results import Case, Cause, Kind, Result
from gradlint.scan.runner.worker_pool import WorkerDeath

# The first compiled case also builds the compiler's own headers.
_COMPILE_FACTOR = 10
_MOST_HANGS = 3


def unjudged(case: Case, reason: str) -> Result:
    return Result(**dict(case), status="error", cause=Cause.CRASHED, message=f"This case did not run: {reason}.")


def no_worker(reason: str) -> Result:
    """Returns the result for a device of a fleet on which no worker can start."""
    return Result(
        id="worker/start", probe=Kind.WORKER.value, dtype="", status="error", cause=Cause.CRASHED, message=reason
    )


def stray_crash(case: Case, previous: Case, death: WorkerDeath) -> Result:
    """A crash that its case did not repeat is a finding, but there is no evidence against that case."""
    message = (
        f"A worker {death.how} in {case.id}, which then ran to its end in a fresh worker. Either the crash comes and "
        f"goes, or an earlier case corrupted the worker's memory; the one just before was {previous.id}."
    )
    return Result(
        id=f"worker/{case.id}",
        probe=Kind.WORKER.value,
        dtype=case.dtype,
        seed=case.seed,
        status="error",
        cause=Cause.CRASHED,
        message=message,
    )


class Limits:
    """Gives up on a probe that keeps hanging, since each hang costs the whole time limit."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._hangs: Counter[tuple[str, str, str]] = Counter()

    def seconds(self, case: Case) -> float:
        return self._timeout * (_COMPILE_FACTOR if "compile" in case.axes else 1)

    def lost(self, case: Case, death: WorkerDeath, seconds: float, who: str = "The worker") -> Result:
        self._hangs[case.probe, case.target, case.dtype] += death.hung
        message = f"{who} {death.how} in {case.id}." + (" If it is only slow, raise --timeout." if death.hung else "")
        return Result(
            **dict(case),
            status="error",
            cause=Cause.HUNG if death.hung else Cause.CRASHED,
            message=message,
            seconds=seconds,
        )

    def given_up(self, case: Case) -> Result | None:
        if self._hangs[case.probe, case.target, case.dtype] < _MOST_HANGS:
            return None
        message = f"Not run, because {_MOST_HANGS} cases of {case.probe} in {case.dtype} have hung already."
        return Result(**dict(case), status="skip", message=message)
