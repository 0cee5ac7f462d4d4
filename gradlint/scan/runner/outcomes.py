"""Sets the time limit of a case, and makes the results for cases that gave none."""

from __future__ import annotations

from collections import Counter

from gradlint.results import Case, Cause, Kind, Result
from gradlint.scan.runner.worker_pool import WorkerDeath

# The first compiled case also builds the compiler's own headers.
_COMPILE_FACTOR = 10
_MOST_HANGS = 3
# After this many cases in a row have cost a worker, the rest of their probe, target and dtype are not run.
_MOST_LOSSES = 10
# After this many of any probes, the device is taken to run nothing.
_MOST_LOSSES_OVERALL = 30


def unjudged(case: Case, reason: str) -> Result:
    return Result(**dict(case), status="error", cause=Cause.CRASHED, message=f"This case did not run: {reason}.")


def no_group(case: Case, cause: Cause, reason: str) -> Result:
    """Returns the result for a case whose ranks could not connect, though torch has a backend for them."""
    return Result(**dict(case), status="skip", cause=cause, message=f"The process group could not start: {reason}")


def same_outcome(result: Result, case: Case) -> Result:
    """Returns the result for another case that the same obstacle keeps from running."""
    return Result(**dict(case), status=result.status, cause=result.cause, message=result.message)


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


def _kernel(case: Case) -> tuple[str, str, str]:
    return case.probe, case.target, case.dtype


class Limits:
    """Gives up on cases that keep hanging or crashing, since each costs the whole time limit or a new worker."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._hangs: Counter[tuple[str, str, str]] = Counter()
        # The cases that have cost a worker since the last one that did not, by kernel and in all.
        self._losses: Counter[tuple[str, str, str]] = Counter()
        self._streak: list[Result] = []

    def seconds(self, case: Case) -> float:
        return self._timeout * (_COMPILE_FACTOR if "compile" in case.axes else 1)

    def survived(self, result: Result) -> None:
        """Notes a case after which its worker could go on. A skip may have run nothing, so it shows nothing."""
        if result.status != "skip":
            self._losses.pop(_kernel(result), None)
            self._streak.clear()

    def cost_a_worker(self, result: Result) -> Result:
        self._losses[_kernel(result)] += 1
        self._streak.append(result)
        return result

    def lost(self, case: Case, death: WorkerDeath, seconds: float, who: str = "The worker") -> Result:
        self._hangs[_kernel(case)] += death.hung
        message = f"{who} {death.how} in {case.id}." + (" If it is only slow, raise --timeout." if death.hung else "")
        cause = Cause.HUNG if death.hung else Cause.CRASHED
        return self.cost_a_worker(Result(**dict(case), status="error", cause=cause, message=message, seconds=seconds))

    def given_up(self, case: Case) -> Result | None:
        which = f"cases of {case.probe} in {case.dtype}"
        if len(self._streak) >= _MOST_LOSSES_OVERALL:
            reason = f"{_MOST_LOSSES_OVERALL} cases in a row broke their worker. The first: {self._streak[0].message}"
        elif self._hangs[_kernel(case)] >= _MOST_HANGS:
            reason = f"{_MOST_HANGS} {which} have hung already."
        elif self._losses[_kernel(case)] >= _MOST_LOSSES:
            reason = f"{_MOST_LOSSES} {which} in a row broke their worker."
        else:
            return None
        return Result(**dict(case), status="skip", message=f"Not run, because {reason}")
