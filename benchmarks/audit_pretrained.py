"""Runs ordinary training scripts with and without `gradlint run`: the same bits, the status, and the cost.

python -m benchmarks.audit_pretrained [--programs P ...] [--steps N]

A run has three rounds of checks however many steps it has, as one of 1,000 steps does by default. Times are processor
times on one thread, and that of a run is from its start to its exit. It needs the `bench` extra.
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import pretrained_training
from gradlint.report import store, wording


def run(program: str, arguments: list[str], folder: str) -> tuple[dict[str, Any], int, float]:
    """Returns what the script printed, its exit status, and the processor time of all its processes."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    command = [sys.executable, *(launcher if program in pretrained_training.ON_RANKS else []), *arguments]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run(
        command, cwd=folder, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True
    )
    printed = [line for line in done.stdout.splitlines() if line.startswith('{"weights"')]
    if not printed:
        sys.exit(done.stderr)
    return json.loads(printed[0]), done.returncode, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def measured(program: str, steps: int) -> bool:
    script = [str(Path(pretrained_training.__file__).resolve()), program, str(steps)]
    audit = ["-m", "gradlint", "run", "--every", str(steps // 2), "-o", "report.json"]
    with tempfile.TemporaryDirectory() as folder:
        if program == "compiled_dropout":  # Both runs must find the compiler's cache filled.
            run(program, script, folder)
        plain, _, plain_seconds = run(program, script, folder)
        audited, status, seconds = run(program, [*audit, *script], folder)
        report = store.load(Path(folder, "report.json"))
    step, same = median(plain["steps"]), plain["weights"] == audited["weights"]
    ranks = 2 if program in pretrained_training.ON_RANKS else 1
    # A first step is slow by itself, most of all one that compiles.
    dearest = 1 + max(ours - theirs for ours, theirs in zip(audited["steps"], plain["steps"], strict=True)) / step
    long_run = 1 + (seconds - plain_seconds) / (plain_seconds + (1000 - steps) * step * ranks)
    print(f"{program}: status {status}, same bits: {same}. {'. '.join(wording.environment(report)[2:])}.")
    print(
        f"    a plain step takes {step:.2f} s, the dearest {dearest:.1f} of those, and 1,000 steps {long_run:.3f} times"
    )
    for result in report.results:
        if result.is_finding or result.unjudged:
            print(f"    {result.status} {result.id}: {result.message}")
    return same and status == 0 and not report.findings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = list(pretrained_training.PROGRAMS)
    parser.add_argument("--programs", nargs="+", choices=names, default=names)
    parser.add_argument("--steps", type=int, default=10)
    given = parser.parse_args()
    return not all([measured(program, given.steps) for program in given.programs])  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
