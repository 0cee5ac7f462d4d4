"""What an audit costs, in plain float32 steps on one thread.

python -m benchmarks.audit_cost [rounds | idle | runs | memory] [--models M ...] [--repeats N] [--every N]

rounds: processor time of the steps that do checking, in a process that has audited before.
idle:   what the hooks add to a step between rounds.
runs:   wall time of a 1,000-step script from start to exit: plain, inside watch(), and under `gradlint run`.
memory: what is allocated after each of several dozen rounds. It needs glibc.
"""

from __future__ import annotations

import argparse
import ctypes
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import psutil
import torch

import gradlint
from benchmarks.audit_models import MODELS, build, stepper
from benchmarks.audit_wide import WIDE

# A round has this many steps in which to finish.
EVERY = 40
SCRIPT = """
import contextlib, sys, time, torch
from benchmarks.audit_models import stepper
from benchmarks.audit_wide import WIDE
if "--watch" in sys.argv:
    import gradlint
torch.set_num_threads(1)
torch.manual_seed(0)
step = stepper(*WIDE[sys.argv[1]](), "float32")
with gradlint.watch() if "--watch" in sys.argv else contextlib.nullcontext():
    for _ in range(1000):
        step()
"""


def timed(work: Callable[[], object], clock: Callable[[], float] = time.process_time) -> float:
    started = clock()
    work()
    return clock() - started


def new_step(name: str) -> Callable[[], None]:
    torch.manual_seed(0)
    return stepper(*(WIDE[name]() if name in WIDE else build(name, "float32")), "float32")


def one_audit(name: str, every: int) -> tuple[float, ...]:
    step = new_step(name)
    for _ in range(2):
        step()
    with gradlint.watch(every=every, save=False) as watcher:
        times, busy = [], []
        while (has_work := bool(watcher.queue.jobs) or watcher.context.rules.has_work) or len(times) < every:
            waiting = has_work or watcher.call_hooks.mode.enabled
            times.append(timed(step))
            busy.append(waiting)
    plain = median([seconds for seconds, working in zip(times, busy, strict=True) if not working] or [timed(step)])
    costs = [seconds / plain if working else 1 for seconds, working in zip(times, busy, strict=True)]
    first, later = costs[: every - 1], costs[every - 1 :]
    return plain * 1e3, max(first), max(later), sum(first) - len(first), sum(later) - len(later)


def rounds(name: str, repeats: int, every: int) -> None:
    plain, first, later, *added = map(median, zip(*(one_audit(name, every) for _ in range(repeats)), strict=True))
    print(
        f"{name}: plain step {plain:.1f} ms; dearest step of the first round {first:.1f}, of a later one {later:.1f}; "
        f"they add {added[0]:.1f} and {added[1]:.1f} steps, so 1,000 take {1 + (added[0] + 2 * added[1]) / 1000:.3f}"
    )


def idle(name: str, repeats: int) -> None:
    step, plain, watched = new_step(name), [], []
    for _ in range(repeats):
        plain += [timed(step) for _ in range(400)]
        with gradlint.watch(save=False):
            watched += [timed(step) for _ in range(400)]
    print(f"{name}: {(median(watched) - median(plain)) * 1e6:.0f} microseconds on a step of {median(plain) * 1e6:.0f}")


def runs(name: str, repeats: int) -> None:
    ways = [["train.py", name], ["train.py", name, "--watch"], ["-m", "gradlint", "run", "train.py", name]]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        run = partial(subprocess.run, cwd=folder, env=environment, check=True, capture_output=True)
        times = [
            [timed(partial(run, [sys.executable, *way]), time.perf_counter) for way in ways] for _ in range(repeats)
        ]
    plain, watched, command = map(median, zip(*times, strict=True))
    print(
        f"{name}: python {plain:.2f} s; watch() {watched / plain:.3f} times; gradlint run {command / plain:.3f} times"
    )


class _Mallinfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t), ("unused", ctypes.c_size_t * 2))
    _fields_ += (("in_use", ctypes.c_size_t), ("free", ctypes.c_size_t), ("top", ctypes.c_size_t))


def memory(name: str, repeats: int) -> None:
    step, mallinfo = new_step(name), ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    with gradlint.watch(every=1, budget=1e6, save=False):
        for done in range(1, 20 * repeats + 1):
            step()
            if done % 10 == 0:
                heap, resident = mallinfo(), psutil.Process().memory_info().rss
                used = (heap.in_use + heap.mapped) / 2**20
                print(f"{name}, round {done}: {used:.2f} MiB in use, {heap.free >> 20} free, {resident >> 20} resident")


def main() -> None:
    parts = {
        "rounds": (rounds, [*MODELS, *WIDE]),
        "idle": (idle, ["mlp"]),
        "runs": (runs, ["mlp", "mlp_x10", "vit"]),
        "memory": (memory, ["lstm"]),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=list(parts), default="rounds")
    parser.add_argument("--models", nargs="+", choices=[*MODELS, *WIDE])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--every", type=int, default=EVERY, help="for rounds, the step of the later one")
    given = parser.parse_args()
    measure, models = parts[given.part]
    if measure is runs and not set(given.models or ()) <= set(WIDE):
        parser.error(f"runs takes only {', '.join(WIDE)}")
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}")
    one_audit("mlp", EVERY)
    for name in given.models or models:
        measure(name, given.repeats, *[given.every] * (measure is rounds))


if __name__ == "__main__":
    main()
