"""Adds the cases that run with TF32 off.

cuDNN uses TF32 by default, and that widens the budget of a float32 op many times. Only a worker knows whether the
device has it, so these cases are added after planning.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from gradlint.probes.registry import installed
from gradlint.results import Case
from gradlint.scan.cases import make_case, probe_of


def with_tf32_off(cases: Iterable[Case], flags: Mapping[str, object]) -> Iterator[Case]:
    """Yields each case, and after one that an environment with these flags runs in TF32, the same case without."""
    for case in cases:
        yield case
        kind = installed().probes[case.probe].tf32_kind
        if kind and case.dtype == "float32" and flags.get(f"tf32_{kind}"):
            yield make_case(probe_of(case), {**case.axes, "tf32": "off"}, case.seed, case.fault)
