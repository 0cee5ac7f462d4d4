"""Runs every eager case on one profile, and sorts its findings. It takes too long for CI.

python -m tests.stand_in.whole_scan h100
"""

import os
import sys
import tempfile
from collections import Counter

from gradlint.report import store
from gradlint.scan.runner import Runner
from tests.stand_in.false_alarms import ERROR, FALSE_ALARM, kind_of
from tests.stand_in.launch import PROFILES, python


def main(profile):
    with tempfile.TemporaryDirectory() as folder:
        finished = python(profile, "-m", "gradlint", "scan", "--axes", "eager", "--json", cwd=folder)
    if finished.returncode not in (0, 1):
        sys.exit(finished.stderr)
    report = store.parse(finished.stdout.encode(), profile)
    findings = [result for result in report.results if result.is_finding]
    # The stand-in runs the CPU's kernels on one thread, and where a sum stalls depends on the number of threads.
    os.environ["OMP_NUM_THREADS"] = "1"
    with Runner("cpu") as runner:
        on_cpu = {result.id: result for result in runner.run([result.case for result in findings])}

    kinds = [kind_of(profile, result, on_cpu[result.id]) for result in findings]
    for kind, result in zip(kinds, findings, strict=True):
        if kind in (ERROR, FALSE_ALARM):
            print(f"{kind}: {result.id}: {result.status}, {result.cause}: {result.message}")
    print(f"{profile}: {len(report.results):,} cases in {report.seconds:.0f} s")
    for counts in (Counter(result.status for result in report.results), Counter(kinds)):
        print(", ".join(f"{count:,} {name}" for name, count in counts.most_common()))
    return int(ERROR in kinds or FALSE_ALARM in kinds)


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in PROFILES:
        sys.exit(f"usage: python -m tests.stand_in.whole_scan {'|'.join(PROFILES)}")
    sys.exit(main(sys.argv[1]))
