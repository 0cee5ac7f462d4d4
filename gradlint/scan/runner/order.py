"""Orders cases breadth first, so that a scan which stops early has looked at every probe and dtype."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from gradlint.results import Case
from gradlint.scan.cases import reference_key


def _complexity(case: Case) -> tuple[bool, int, int]:
    return "compile" in case.axes, case.seed, len(case.conditions)


def breadth_first(cases: Iterable[Case]) -> tuple[list[list[Case]], list[list[Case]]]:
    """Returns the plainest case of each probe, target and dtype, and then the rest, each in batches.

    The cases of a batch share a reference, which a worker makes once. Among the rest, the probes take turns, and each
    goes from its plain cases to those with many conditions, so that all are about equally far along at any time.
    """
    first: dict[tuple[str, str, str], Case] = {}
    batches: dict[str, list[Case]] = {}
    for case in sorted(cases, key=_complexity):
        if first.setdefault((case.probe, case.target, case.dtype), case) is not case:
            batches.setdefault(reference_key(case), []).append(case)

    totals = Counter(batch[0].probe for batch in batches.values())
    taken = Counter[str]()
    placed = []
    for batch in batches.values():
        probe = batch[0].probe
        placed.append((taken[probe] / totals[probe], batch))
        taken[probe] += 1
    placed.sort(key=lambda entry: entry[0])
    return [[case] for case in first.values()], [batch for _, batch in placed]
