"""Writes the file that says how far each kind of stock finding goes on one backend, from scans of released torch.

    python scripts/measure_stock.py REPORT.json ...

Give it scans with `--axes eager` of several versions, seeds, thread counts and kinds of hardware, all of one backend.
It lists each finding that no kind in kinds.yaml describes, and exits with status 1 if there is one. With `--check` it
writes nothing, and lists the findings that the shipped file takes for new.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections import defaultdict
from pathlib import Path

from gradlint.report import stock, store
from gradlint.report.known_issues import backend
from gradlint.report.stock.extents import Extent, error_of
from gradlint.report.stock.kinds import kinds
from gradlint.report.stock.labels import labelled, novelty
from gradlint.results import Result


def described(result: Result, path: Path) -> str:
    return f"{path.stem}: {result.status} {result.id} seed={result.seed}: {result.cause}, error {error_of(result):.2g}"


def check(paths: list[Path]) -> int:
    new = findings = 0
    for path in paths:
        report = labelled(store.load(path))
        findings += len(report.findings)
        for result in report.findings:
            if not result.stock:
                new += 1
                print(f"{described(result, path)}. {novelty(result, report.environment)}")
    print(f"{new} of {findings} findings in {len(paths)} reports are new.")
    return int(new > 0)


def measure(paths: list[Path]) -> int:
    by_kind, versions, backends, undescribed = defaultdict(list), set(), set(), 0
    for path in paths:
        report = store.load(path)
        version = report.environment.torch.partition("+")[0]
        versions.add(version)
        backends.add(backend(report.environment))
        for result in report.findings:
            if kind := next((k for k in kinds().values() if k.may_be_in(version) and k.matches(result)), None):
                by_kind[kind.name].append(result)
            else:
                undescribed += 1
                print(described(result, path))
    if len(backends) != 1:
        sys.exit(f"The reports must be of one backend, not of {', '.join(sorted(backends))}.")
    extents = {name: Extent.of(kind, by_kind[name]) for name, kind in kinds().items() if name in by_kind}
    rows = ",\n".join(f"  {json.dumps(name)}: {json.dumps(extent.model_dump())}" for name, extent in extents.items())
    destination = Path(stock.__file__).with_name(f"{backends.pop()}.json")
    destination.write_text(f'{{"versions": {json.dumps(sorted(versions))}, "extents": {{\n{rows}\n}}}}\n')
    print(f"Wrote {len(extents)} kinds to {destination}. Never seen: {', '.join(kinds().keys() - extents.keys())}.")
    return int(undescribed > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reports", nargs="+", type=Path)
    parser.add_argument("--check", action="store_true")
    arguments = parser.parse_args()
    sys.exit((check if arguments.check else measure)(arguments.reports))
