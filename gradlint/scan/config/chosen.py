"""Reads the cases that were chosen for the default profile, by the planted faults that they catch for their cost.

A case is rebuilt from its id, which is many times faster than planning every case and dropping most.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from gradlint.probes import Probe
from gradlint.results import Case
from gradlint.scan.cases import configured, make_case
from gradlint.scan.config import values

PATH = Path(__file__).parents[2] / "configs" / "chosen.txt"


@cache
def chosen_ids() -> Mapping[str, Sequence[str]]:
    """Returns the ids under the name of their probe."""
    ids = defaultdict(list)
    for line in PATH.read_text(encoding="utf-8").splitlines():
        if not line.startswith("#"):
            ids[line.partition("/")[0]].append(line)
    return dict(ids)


@cache
def _param(probe: type[Probe], name: str, text: str) -> Any:
    return values.sweep(probe, name, [text])[0]


def chosen_cases(probe: type[Probe], sweeps: Mapping[str, Sequence[Any]], seed: int, fault: str | None) -> list[Case]:
    """Returns the probe's chosen cases. `sweeps` may narrow them by "target" and "dtype"."""
    cases, param_names = [], probe.param_names()
    for case_id in chosen_ids()[probe.name]:
        _, target, dtype, conditions = case_id.split("/", 3)
        if target not in sweeps.get("target", probe.targets) or dtype not in sweeps.get("dtype", probe.dtypes):
            continue
        axes = dict(condition.split("=", 1) for condition in conditions.split(","))
        params = {name: _param(probe, name, axes.pop(name)) for name in param_names if name in axes}
        cases.append(make_case(configured(probe, {**params, "target": target, "dtype": dtype}), axes, seed, fault))
    return cases
