"""What an audit costs, in plain steps: on checked steps, over a whole run, and in memory.

python -m benchmarks.audit_cost [--models M ...] [--steps N]

It runs on one thread and counts processor time, which other programs disturb less.
Plain steps are timed before and after the audited run. Between checks the audit runs only its step hooks, so the
cost of a long run is given both as timed and from the steps that did checking.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from statistics import median

import psutil
import torch

import gradlint
from benchmarks.audit_models import MODELS, build, stepper

PLAIN_STEPS = 10


def timed(step: Callable[[], object]) -> float:
    started = time.process_time()
    step()
    return time.process_time() - started


def measure(name: str, steps: int) -> None:
    step = stepper(*build(name, "float32"), "float32")
    plain = [timed(step) for _ in range(PLAIN_STEPS)][2:]
    watcher, times, sizes = gradlint.watch(save=False), [], []
    ends = timed(watcher.__enter__)
    for _ in range(steps):
        times.append(timed(step))
        sizes.append(psutil.Process().memory_info().rss >> 20)
    ends += timed(lambda: watcher.__exit__(None))
    unit = median(plain + [timed(step) for _ in range(PLAIN_STEPS)])
    busy = [seconds / unit for seconds in times[:10] + times[499::500]]
    coverage = watcher.report.coverage
    print(f"{name}: a plain step takes {unit * 1e3:.0f} ms; {coverage.checked} of {coverage.calls} calls checked")
    print(
        f"    first steps: {', '.join(f'{share:.1f}' for share in busy[:10])}; entering and leaving: {ends / unit:.1f}"
    )
    print(f"    every 500th step: {', '.join(f'{share:.1f}' for share in busy[10:]) or 'none'}")
    print(f"    an unchecked step: {median(times[10:]) / unit:.3f}")
    extra = sum(busy) - len(busy) + ends / unit
    print(f"    {steps} steps: {(sum(times) + ends) / unit / steps:.3f} as timed, {1 + extra / steps:.3f} from checks")
    print(f"    MiB after step 20: {sizes[19]}, after the last: {sizes[-1]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--steps", type=int, default=1000, help="at least 20")
    given = parser.parse_args()
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}")
    for name in given.models:
        measure(name, given.steps)


if __name__ == "__main__":
    main()
