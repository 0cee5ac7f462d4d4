"""Times each command against `python -c "import torch, torchvision"`, with the peak memory of its largest process.

python benchmarks/commands.py [quick] [default] [others] [formats]
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import psutil

from gradlint.report import store

GRADLINT = [sys.executable, "-m", "gradlint"]
IMPORT = [sys.executable, "-c", "import torch, torchvision"]
FORMATS = ("table", "json", "markdown", "junit", "html")
SIZES = (10_000, 100_000)
SECTIONS = ("quick", "default", "others", "formats")


def _sample(root: psutil.Process, done: threading.Event, sizes: list[int]) -> None:
    family, listed = [root], time.monotonic()
    while not done.wait(0.02):
        with suppress(psutil.Error):
            # Listing children reads every process of the machine, so it is done less often.
            if time.monotonic() - listed > 0.5:
                family, listed = [root, *root.children(recursive=True)], time.monotonic()
            for process in family:
                sizes.append(process.memory_info().rss)


def once(command: Sequence[str], folder: Path, statuses: Sequence[int]) -> tuple[float, int]:
    """Seconds, and the most resident bytes that any one process was seen to hold."""
    started, done, sizes = time.perf_counter(), threading.Event(), [0]
    process = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    sampler = threading.Thread(target=_sample, args=(process, done, sizes))
    sampler.start()
    _, errors = process.communicate()
    seconds = time.perf_counter() - started
    done.set()
    sampler.join()
    if process.returncode not in statuses or "Traceback" in errors:
        sys.exit(f"{' '.join(command)} exited with {process.returncode}:\n{errors}")
    return seconds, max(sizes)


def best(command: Sequence[str], folder: Path, repeats: int, statuses: Sequence[int] = (0, 1)) -> tuple[float, int]:
    runs = [once(command, folder, statuses) for _ in range(repeats)]
    return min(seconds for seconds, _ in runs), max(peak for _, peak in runs)


def latest(folder: Path) -> Path:
    return max((folder / store.FOLDER).glob("run-*.json"))


def commands(sections: Sequence[str], folder: Path, repeats: int) -> None:
    unit, peak = best(IMPORT, folder, 3, [0])
    print("| command | seconds | x import | peak MB |\n|---|--:|--:|--:|")
    print(f"| `{IMPORT[-1]}` | {unit:.2f} | 1 | {peak >> 20} |")

    def row(args: str, times: int = repeats, statuses: Sequence[int] = (0, 1)) -> None:
        seconds, peak = best([*GRADLINT, *args.split()], folder, times, statuses)
        print(f"| `gradlint {args}` | {seconds:.2f} | {seconds / unit:.2f} | {peak >> 20} |", flush=True)

    if "others" in sections:
        (folder / "bad.yaml").write_text("probes: {roi_align: {rois: many}}")
        for args in "--help", "list", "explain roi_align", "probe roi_align --rois 512", "selftest":
            row(args)
        row("scan --config bad.yaml", statuses=[2])
    if "quick" in sections:
        row("scan --profile quick")
    if "default" in sections:
        row("scan", 1)
    if "others" in sections:
        (folder / "run.json").write_bytes(latest(folder).read_bytes())
        for args in "report", "report --format html", "diff run.json run.json":
            row(args)


def formats(folder: Path) -> None:
    """Linear time is a growth of at most 10. The reports repeat a real scan under new names."""
    once([*GRADLINT, "scan", "--profile", "quick"], folder, [0, 1])
    real = store.load(latest(folder))
    for size in SIZES:
        results = [
            result.model_copy(update={"id": f"{result.id},copy={n}", "probe": f"{result.probe}_{n // 100}"})
            for n, result in enumerate(islice(cycle(real.results), size))
        ]
        (folder / f"{size}.json").write_text(real.model_copy(update={"results": tuple(results)}).model_dump_json())
    print(f"\n| command | seconds, {SIZES[0]:,} results | {SIZES[1]:,} | growth | peak MB |\n|---|--:|--:|--:|--:|")
    for args in *(f"report FILE --format {name}" for name in FORMATS), "report FILE -v", "diff FILE FILE":
        (small, _), (large, peak) = (
            once([*GRADLINT, *args.replace("FILE", f"{size}.json").split()], folder, [0]) for size in SIZES
        )
        print(f"| `gradlint {args}` | {small:.2f} | {large:.2f} | {large / small:.1f} | {peak >> 20} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--repeats", type=int, default=2, help="runs of each command, of which the fastest counts")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()!r}")
    sections = args.sections or SECTIONS
    with tempfile.TemporaryDirectory() as folder:
        if set(sections) - {"formats"}:
            commands(sections, Path(folder), args.repeats)
        if "formats" in sections:
            formats(Path(folder))


if __name__ == "__main__":
    main()
