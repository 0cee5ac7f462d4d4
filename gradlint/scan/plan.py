"""Lists the cases of a probe, for the params and axes that the user asked for."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from itertools import product
from math import prod
from typing import Any

import psutil

from gradlint.errors import InputError
from gradlint.probes import Probe
from gradlint.results import Case
from gradlint.scan.axes.choose import Row, choose
from gradlint.scan.axes.sizes import THRESHOLD
from gradlint.scan.cases import configured, make_case

MAX_SWEEP = 10_000
# Each rank is a process on this machine.
MAX_RANKS = 64
# A case holds about twelve float64 copies of its tensors: the reference, its gradients, the ideal run, differences.
BYTES_PER_ELEMENT = 96


def _refuse_if_too_large(probe: Probe) -> None:
    if probe.ranks > MAX_RANKS:
        raise InputError(f"{probe.name}: {probe.ranks:,} ranks, and the limit is {MAX_RANKS}; for more, use torchrun")
    needed, free = probe.workload().elements * BYTES_PER_ELEMENT, psutil.virtual_memory().available
    if needed > free:
        raise InputError(
            f"{make_case(probe).id} needs about {needed >> 30:,} GiB of host memory, and {free >> 30:,} GiB are free"
        )


def _by_dtype(probe: type[Probe], setting: Mapping[str, Any], target: str, dtypes: Sequence[str]) -> dict[str, Probe]:
    """Returns the probe at `setting` in each dtype. A setting that names dtypes or targets runs only in those."""

    def admits(key: str, value: str) -> bool:
        named = setting.get(key, value)
        return value == named if isinstance(named, str) else value in named

    return {
        dtype: configured(probe, {**setting, "target": target, "dtype": dtype})
        for dtype in dtypes
        if admits("dtype", dtype) and admits("target", target)
    }


def _is_largest(case: Case, movable: Sequence[str]) -> bool:
    return any(case.params[name] > THRESHOLD for name in movable)  # type: ignore[operator]


def reseeded(cases: Sequence[Case], seeds: Sequence[int]) -> list[Case]:
    return [case.model_copy(update={"seed": seed}) for seed in seeds for case in cases]


def plan(
    probe: type[Probe],
    sweeps: Mapping[str, Sequence[Any]],
    *,
    axes: Collection[str] = (),
    seeds: Sequence[int] = (0,),
    fault: str | None = None,
) -> list[Case]:
    """Returns the cases of one probe. `sweeps` lists values for params, "target" and "dtype".

    With no param in it, the probe's own variants run. Raises InputError for a value that the probe refuses.
    """
    params = {name: values for name, values in sweeps.items() if name not in ("target", "dtype")}
    count = prod(map(len, params.values())) * len(seeds)
    if count > MAX_SWEEP:
        raise InputError(f"{probe.name}: the sweep has {count:,} settings, and the limit is {MAX_SWEEP:,}")
    settings = [dict(zip(params, values, strict=True)) for values in product(*params.values())]
    movable = [name for name in probe.size_names() if name not in params]
    # Several workers run at once, each on a case of its own.
    most_elements = psutil.virtual_memory().total // 8 // BYTES_PER_ELEMENT
    cases: dict[str, Case] = {}
    for target in sweeps.get("target", probe.targets):
        wanted = settings if params else [{}, *probe.variants]
        dtypes = sweeps.get("dtype", probe.dtypes)
        variants = [found for setting in wanted if (found := _by_dtype(probe, setting, target, dtypes))]
        rows: list[Row] = [(instance, {}) for variant in variants for instance in variant.values()]
        for instance, _ in rows:
            _refuse_if_too_large(instance)
        if axes and variants:
            rows += choose(variants, movable, axes, most_elements)
        cases |= {case.id: case for case in (make_case(*row, seeds[0], fault) for row in rows)}
    # Another seed adds nothing to what takes longest: compiling, and the largest sizes.
    again = [case for case in cases.values() if "compile" not in case.axes and not _is_largest(case, movable)]
    return [*cases.values(), *reseeded(again, seeds[1:])]
