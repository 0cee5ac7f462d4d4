"""Times each command against `python -c "import torch, torchvision"`, with the peak memory of its largest process.

python benchmarks/commands.py [light] [probes] [default] [scan]
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import psutil

from gradlint.report import store

GRADLINT = [sys.executable, "-m", "gradlint"]
IMPORT = [sys.executable, "-c", "import torch, torchvision"]
# Without AVX-512, oneDNN has no half-precision kernels, and torch takes slower ones.
AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
FORMATS = ("table", "json", "markdown", "junit", "html")
SIZES = re.compile(r"\{(\S*?)\|(\S*?)\}")
PROBES = (
    "selftest",
    "scan --profile quick --seeds {1|10}",
    "probe roi_align --rois {512|5120}",
    "probe embedding --indices {30000|300000}",
    "probe conv2d --batch {3|30} --channels 48 --height 60 --width 60",
    "probe attention --queries {300|3000} --keys 1500",
    "probe adamw --rows {300|3000} --columns 1000",
    "probe ddp --hidden {500|5000} --features 500",
)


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


def ten_times(report: Path, larger: Path) -> None:
    """The same results again under nine more names."""
    real = store.load(report)
    results = [
        result.model_copy(update={"id": f"{result.id},copy={n}", "probe": f"{result.probe}_{n}"}) if n else result
        for n in range(10)
        for result in real.results
    ]
    larger.write_text(real.model_copy(update={"results": tuple(results)}).model_dump_json())


class Table:
    def __init__(self, folder: Path, repeats: int) -> None:
        self.folder, self.repeats = folder, repeats
        self.unit, peak = best(IMPORT, folder, 3, [0])
        print("| command | seconds | times the import | MB | ten times as large: seconds | MB |")
        print(f"|---|--:|--:|--:|--:|--:|\n| `{IMPORT[-1]}` | {self.unit:.2f} | 1 | {peak >> 20} | | |")

    def row(self, args: str, statuses: Sequence[int] = (0, 1), remark: str = "") -> None:
        """In `args`, {small|large} gives the command at two sizes."""
        forms = dict.fromkeys(SIZES.sub(which, args) for which in (r"\1", r"\2"))
        (seconds, peak), *large = (best([*GRADLINT, *f.split()], self.folder, self.repeats, statuses) for f in forms)
        cells = f"{large[0][0]:.2f} | {large[0][1] >> 20}" if large else "|"
        print(
            f"| `{next(iter(forms))}`{remark} | {seconds:.2f} | {seconds / self.unit:.2f} | {peak >> 20} | {cells} |",
            flush=True,
        )


def light(table: Table) -> None:
    (table.folder / "bad.yaml").write_text("probes: {roi_align: {rois: many}}")
    for args in "--help", "list", "explain roi_align":
        table.row(args)
    table.row("scan --config bad.yaml", statuses=[2])


def probes(table: Table) -> None:
    for args in PROBES:
        table.row(args)


def default(table: Table) -> None:
    table.row("scan")
    with patch.dict(os.environ, AVX2):
        table.row("scan", remark=", limited to AVX2")


def scan(table: Table) -> None:
    table.row("scan --axes eager")
    once([*GRADLINT, "scan"], table.folder, (0, 1))
    latest(table.folder).rename(table.folder / "scan.json")
    ten_times(table.folder / "scan.json", table.folder / "ten.json")
    table.row("scan --baseline scan.json", statuses=[0])
    saved = "{scan.json|ten.json}"
    for options in *(f"--format {name}" for name in FORMATS), "-v":
        table.row(f"report {saved} {options}")
    table.row(f"diff {saved} {saved}")
    table.row(f"repro layer_norm --report {saved}", statuses=[0])


SECTIONS = {"light": light, "probes": probes, "default": default, "scan": scan}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--repeats", type=int, default=2, help="runs of each command, of which the fastest counts")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()!r}")
    with tempfile.TemporaryDirectory() as folder:
        table = Table(Path(folder), args.repeats)
        for name in args.sections or SECTIONS:
            SECTIONS[name](table)


if __name__ == "__main__":
    main()
