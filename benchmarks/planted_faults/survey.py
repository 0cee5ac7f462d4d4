"""Runs cases with no fault in them, to learn what this torch gives for each and how much processor time it takes.

A survey is one file for each torch version and instruction set, with a result on each line. It only ever grows, so a
second run examines only the cases that are new.
"""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from gradlint.results import Case, Cause, Result
from gradlint.scan.runner import Runner
from gradlint.scan.runner.launcher import WORKER_VARIABLES
from gradlint.scan.runner.order import breadth_first

Survey = dict[str, Result]


def own_name() -> str:
    """Returns the name of the survey that this process would make, such as 2.14.1-native."""
    return f"{version('torch').partition('+')[0]}-{os.environ.get('ATEN_CPU_CAPABILITY', 'native')}"


def load(path: Path) -> Survey:
    lines = path.read_text().splitlines() if path.exists() else []
    return {result.id: result for result in map(Result.model_validate_json, lines)}


def load_all(cache: Path) -> dict[str, Survey]:
    return {path.stem.removeprefix("survey-"): load(path) for path in sorted(cache.glob("survey-*.jsonl"))}


def _append(path: Path, result: Result) -> None:
    with path.open("a") as file:
        file.write(result.model_dump_json(exclude_defaults=True) + "\n")


def _examine_piped_cases(path: Path) -> None:
    """Does what a worker does, but times each case by the processor, since the machine may be busy."""
    import gc

    import torch

    from gradlint.scan.run_case import examine
    from gradlint.scan.runner.worker import preload

    preload()
    cases = [Case.model_validate_json(line) for line in sys.stdin]
    gc.freeze()
    print("ready", flush=True)
    for case in cases:
        started = time.process_time()
        result = examine(case, torch.device("cpu"))
        _append(path, result.model_copy(update={"seconds": time.process_time() - started}))


def extend(cache: Path, cases: Sequence[Case]) -> Survey:
    """Examines those of `cases` that this torch's survey lacks, and returns the survey."""
    path = cache / f"survey-{own_name()}.jsonl"
    known = load(path)
    first, rest = breadth_first(case for case in cases if case.ranks == 1 and case.id not in known)
    waiting = [case for batch in (*first, *rest) for case in batch]
    while waiting:
        child = subprocess.run(
            [sys.executable, "-m", __spec__.name, str(path)],
            input="\n".join(case.model_dump_json() for case in waiting),
            env=WORKER_VARIABLES | os.environ,
            capture_output=True,
            text=True,
        )
        if "ready" not in child.stdout:
            sys.exit(child.stderr)
        known = load(path)
        waiting = [case for case in waiting if case.id not in known]
        if waiting:
            _append(path, Result(**dict(waiting.pop(0)), status="error", cause=Cause.CRASHED))
    if ranked := [case for case in cases if case.ranks > 1 and case.id not in known]:
        with Runner("cpu") as runner:
            for result in runner.run(ranked):
                _append(path, result)
    return load(path)


if __name__ == "__main__":
    _examine_piped_cases(Path(sys.argv[1]))
