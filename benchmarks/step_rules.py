"""Runs `gradlint run` on sound and faulty training scripts, and compares the step rules' findings with their marks.

python -m benchmarks.step_rules [SCRIPT or FOLDER ...]

A line that ends in `# fault: RULE` is one on which that rule may report. A script with no such line must have no
finding of any rule. One whose name starts with `ranks_` runs on two ranks.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gradlint.report import store
from gradlint.results import ReportRecord

PROGRAMS = Path(__file__).parent / "step_programs"


def marks(script: Path) -> set[tuple[str, str]]:
    """Returns each rule that a script's comments expect, with the line."""
    lines = enumerate(script.read_text(encoding="utf-8").splitlines(), 1)
    return {
        (found[1], f"{script.name}:{at}") for at, line in lines if (found := re.search(r"# fault: ([a-z-]+)", line))
    }


def outcome(script: Path, report: ReportRecord) -> str:
    expected = marks(script)
    found = {(str(r.op), Path(r.source or "").name) for r in report.findings if r.is_of_step_rule}
    if {rule for rule, _ in found} - {rule for rule, _ in expected}:
        return "false alarm"
    if not expected:
        return "silent"
    return "found" if found & expected else "found on another line" if found else "missed"


def audited(script: Path) -> ReportRecord:
    ranks = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    launcher = [sys.executable, *(ranks if script.name.startswith("ranks_") else [])]
    with tempfile.TemporaryDirectory() as folder:
        command = [*launcher, "-m", "gradlint", "run", "-o", "report.json", str(script.resolve())]
        env = os.environ | {"OMP_NUM_THREADS": "1"}
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        if "the script's own" in " ".join(done.stderr.split()) or not Path(folder, "report.json").exists():
            raise RuntimeError(f"{script} failed:\n{done.stderr}")
        return store.load(Path(folder, "report.json"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="*", type=Path, default=[PROGRAMS / "sound", PROGRAMS / "faulty"])
    scripts = [each for path in parser.parse_args().paths for each in sorted(path.glob("*.py")) or [path]]
    outcomes = []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for script, report in zip(scripts, pool.map(audited, scripts), strict=True):
            outcomes.append(outcome(script, report))
            print(f"{script.name}: {outcomes[-1]}", flush=True)
            for result in report.results:
                is_unexpected = result.is_finding and not (result.is_of_step_rule and outcomes[-1] == "found")
                if is_unexpected or result.unjudged or (result.is_of_step_rule and result.status == "skip"):
                    print(f"    {result.status} {result.op} {Path(result.source or '').name}: {result.message}")
    print(", ".join(f"{outcomes.count(each)} {each}" for each in dict.fromkeys(outcomes)))
    return not set(outcomes) <= {"silent", "found"}


if __name__ == "__main__":
    sys.exit(main())
