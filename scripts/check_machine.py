"""Checks a machine from a checkout: the GPU tests, selftest, a scan, an audit and the benchmarks.

    python scripts/check_machine.py FOLDER [--device D] [--seconds N] [--wheels FOLDER] [--only STEP,..]

It needs no package registry, and installs nothing into the Python that runs it. If gradlint is not installed, it is
built in a temporary folder, which takes pip, scikit-build-core, CMake and a C++ compiler.

The exit status is 0 if every step passed, and 1 if one failed, which includes a scan with a `fail` or an `error`. It is
3 if none failed but one did not run or was stopped, 2 if gradlint or the device cannot start, and 130 after Ctrl-C.
"""

from __future__ import annotations

import argparse
import gzip
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
# A step that is told to stop has this long to save what it has.
GRACE_SECONDS = 10
SETUP_SECONDS = 120
IS_BUILT = """
from gradlint.native import host
from gradlint.probes.registry import installed

try:
    host.library()
except ImportError as error:
    raise SystemExit(error)
raise SystemExit(not installed().probes)
"""
DESCRIBE = """
import importlib.util, json, sys
import gradlint.cli, gradlint.scan.api
from gradlint.device import description, discovery
from gradlint.report import wording

device = discovery.resolve_device(sys.argv[1] or None)
discovery.start(device)
missing = [name for name in ("pytest", "torchvision") if importlib.util.find_spec(name) is None]
print(json.dumps([str(device), wording.environment_of(description.describe(device)), missing]))
"""


class CannotStart(Exception):
    pass


@dataclass(frozen=True)
class Step:
    name: str
    # Its share of the time. What a step does not use goes to those after it.
    share: int
    # Python's arguments. Those that have {device} or {root} get them filled in.
    arguments: str
    package: str | None = None
    needs_cuda: bool = False


# The project's own options need pytest-xdist, which this machine may lack.
PYTEST = "-m pytest -q -p no:cacheprovider -o addopts=--import-mode=importlib"
STEPS = (
    Step("tests", 18, PYTEST + " -m gpu {root}/tests/native", "pytest", needs_cuda=True),
    Step("selftest", 8, "-m gradlint selftest --device {device}"),
    Step("audit", 10, "-m gradlint run {root}/scripts/sample_training.py {device}"),
    Step("scan", 38, "-m gradlint scan --device {device}"),
    Step("kernels", 14, "-m benchmarks.fixed_kernels --device {device}", "torchvision"),
    Step("check", 12, "-m benchmarks.check --device {device}"),
)


class Ending(NamedTuple):
    # None if it was stopped at its limit.
    status: int | None
    output: str

    @property
    def last_line(self) -> str:
        return self.output.strip().rpartition("\n")[2][:300]


class Outcome(NamedTuple):
    # One of "passed", "failed", "stopped", "partial" and "not run".
    word: str
    detail: str
    seconds: float = 0.0


class Machine:
    """Runs Python with this checkout's gradlint, and keeps all that it prints in one log."""

    def __init__(self, folder: Path, scratch: Path) -> None:
        self.folder, self.scratch, self.site = folder, scratch, scratch / "site"
        self.log = folder / "log.txt"
        self.log.write_bytes(b"")
        path = [str(ROOT), str(self.site), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
        absolute = os.pathsep.join(map(os.path.abspath, path))
        self._variables = os.environ | {"PYTHONPATH": absolute, "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}

    def python(self, title: str, arguments: list[str], seconds: float) -> Ending:
        """Runs in a working folder that is named after the title."""
        (self.scratch / title).mkdir(exist_ok=True)
        with self.log.open("ab", buffering=0) as log:
            log.write(f"\n===== {title}\n".encode())
            start = log.tell()
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(
                [sys.executable, *arguments], cwd=self.scratch / title, env=self._variables, **streams
            )
            try:
                status = process.wait(seconds)
            except subprocess.TimeoutExpired:
                status = None
            finally:
                # On SIGTERM, gradlint saves a partial report and ends its workers.
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(GRACE_SECONDS)
                process.kill()
        return Ending(status, self.log.read_bytes()[start:].decode(errors="replace"))

    def _install(self, what: str, sources: list[Path]) -> None:
        options = ["--no-index", "--no-deps", "--no-build-isolation", "--target", str(self.site)]
        ending = self.python("install", ["-m", "pip", "install", "-q", *options, *map(str, sources)], SETUP_SECONDS)
        if ending.status != 0:
            raise CannotStart(f"{what} could not be installed: {ending.last_line}")

    def set_up(self, device: str, wheels: list[Path]) -> tuple[str, list[str], list[str]]:
        """Returns the device, the lines that describe it, and the optional packages that are missing."""
        if wheels:
            self._install("the wheels", wheels)
        ending = self.python("device", ["-c", DESCRIBE, device], SETUP_SECONDS)
        if ending.status != 0:
            hint = "; put its wheel, and those that it needs, in a folder for --wheels"
            reason = ending.last_line.removeprefix("gradlint.errors.InputError: ") or "it gave no answer"
            raise CannotStart(reason + (hint if reason.startswith("ModuleNotFoundError") else ""))
        if self.python("is-gradlint-built", ["-c", IS_BUILT], SETUP_SECONDS).status != 0:
            self._install("gradlint", [ROOT])
        return json.loads(next(line for line in ending.output.splitlines() if line.startswith('["')))

    def keep_report(self, name: str) -> list[dict]:
        """Copies the report that a step saved into the folder, and returns its results, if it saved one."""
        for path in (self.scratch / name).glob(".gradlint/run-*.json"):
            (self.folder / f"{name}.json.gz").write_bytes(gzip.compress(path.read_bytes()))
            return json.loads(path.read_bytes())["results"]
        return []


def totals(results: list[dict]) -> str:
    counts = Counter(result["status"] for result in results)
    text = ", ".join(f"{counts[s]:,} {s}" for s in ("fail", "error", "warn", "skip", "pass") if counts[s])
    known = sum(bool(result.get("known_issue")) for result in results)
    return text + (f"; {known:,} of the findings resemble a known issue" if known else "")


def run(machine: Machine, step: Step, device: str, seconds: float) -> Outcome:
    started = time.monotonic()
    arguments = [part.format(device=device, root=ROOT) for part in shlex.split(step.arguments)]
    ending = machine.python(step.name, arguments, seconds)
    results = machine.keep_report(step.name)
    detail, took = totals(results) if results else ending.last_line, time.monotonic() - started
    has_failures = any(result["status"] in ("fail", "error") for result in results)
    if ending.status is None:
        stopped = f"stopped at its limit of {seconds:.0f} s" + (f", with {detail}" if results else "")
        return Outcome("failed" if has_failures else "stopped", stopped, took)
    # This is gradlint's status for a run that left part of its work unjudged.
    if ending.status == 3 and results:
        return Outcome("partial", detail, took)
    if ending.status and results and not has_failures:
        detail = ending.last_line
    return Outcome("failed" if ending.status else "passed", detail, took)


def obstacle(step: Step, device: str, missing: list[str], seconds: float) -> str | None:
    if step.needs_cuda and not device.startswith("cuda"):
        return f"it needs a CUDA device, and this is {device}"
    if step.package in missing:
        return f"{step.package} is not installed"
    return "no time was left" if seconds < 1 else None


def exit_status(words: set[str]) -> int:
    return 1 if "failed" in words else 0 if words == {"passed"} else 3


def check(machine: Machine, options: argparse.Namespace, say: Callable[[str], None]) -> int:
    deadline = time.monotonic() + options.seconds
    try:
        device, description, missing = machine.set_up(options.device, options.wheels)
    except CannotStart as error:
        say(f"Nothing was run: {error}")
        return 2
    say("\n".join([*description, ""]))
    words, waiting = set(), list(options.only)
    while waiting:
        shares = sum(step.share for step in waiting if not obstacle(step, device, missing, options.seconds))
        step = waiting.pop(0)
        seconds = (deadline - GRACE_SECONDS - time.monotonic()) * step.share / max(shares, 1)
        reason = obstacle(step, device, missing, seconds)
        outcome = Outcome("not run", reason) if reason else run(machine, step, device, seconds)
        words.add(outcome.word)
        say(f"{step.name:9}{outcome.word:8}{outcome.seconds:4.0f} s  {outcome.detail}")
    return exit_status(words)


def steps_named(text: str) -> list[Step]:
    names = [step.name for step in STEPS]
    if unknown := [name for name in text.split(",") if name not in names]:
        raise argparse.ArgumentTypeError(f"unknown step {unknown[0]!r}; the steps are {', '.join(names)}")
    return [step for step in STEPS if step.name in text.split(",")]


def wheels_in(folder: str) -> list[Path]:
    if wheels := sorted(Path(folder).resolve().glob("*.whl")):
        return wheels
    raise argparse.ArgumentTypeError(f"{folder} holds no wheel")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where summary.txt, log.txt and the reports go")
    parser.add_argument("--device", default="", help="default: the accelerator, or else the CPU")
    parser.add_argument("--seconds", type=int, default=570, help="the time for everything; default: %(default)s")
    parser.add_argument("--wheels", type=wheels_in, default=[], help="a folder of wheels that this Python lacks")
    parser.add_argument("--only", type=steps_named, default=STEPS, help=f"of {','.join(s.name for s in STEPS)}")
    options = parser.parse_args()
    folder = options.folder.resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        summary = (folder / "summary.txt").open("x", encoding="utf-8")
    except OSError as error:
        parser.error(f"{error.filename}: {error.strerror}; give a new folder")

    def say(line: str) -> None:
        for stream in (sys.stdout, summary):
            print(line, file=stream, flush=True)

    with summary, tempfile.TemporaryDirectory(prefix="gradlint-", ignore_cleanup_errors=True) as scratch:
        try:
            status = check(Machine(folder, Path(scratch)), options, say)
        except KeyboardInterrupt:
            say("Interrupted, so the other steps did not run.")
            status = 130
        say(f"\nExit status {status}. All that the steps printed is in {folder / 'log.txt'}")
    return status


if __name__ == "__main__":
    sys.exit(main())
