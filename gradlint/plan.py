"""From a probe and what the user asked for to the list of cases."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from itertools import product
from math import prod
from typing import Any

import psutil

from gradlint.cases import configured, make_case
from gradlint.errors import InputError
from gradlint.probes import Probe
from gradlint.results import Case

MAX_SWEEP = 10_000
# A case holds about twelve float64 copies of its tensors: the reference, its gradients, the ideal run, differences.
BYTES_PER_ELEMENT = 96


def _refuse_if_too_large(probe: Probe) -> None:
    needed, free = probe.workload().elements * BYTES_PER_ELEMENT, psutil.virtual_memory().available
    if needed > free:
        raise InputError(
            f"{make_case(probe).id} needs about {needed >> 30:,} GiB of host memory, and {free >> 30:,} GiB are free"
        )


def plan(
    probe: type[Probe],
    sweeps: Mapping[str, Sequence[Any]],
    *,
    axes: Collection[str] = (),
    seeds: Sequence[int] = (0,),
    fault: str | None = None,
) -> list[Case]:
    """The cases of one probe. `sweeps` lists values for params, "target" and "dtype".

    With no param in it, the probe's own variants run. Raises InputError for a value that the probe refuses.
    """
    params = {name: values for name, values in sweeps.items() if name not in ("target", "dtype")}
    count = prod(map(len, params.values())) * len(seeds)
    if count > MAX_SWEEP:
        raise InputError(f"{probe.name}: the sweep has {count:,} settings, and the limit is {MAX_SWEEP:,}")
    settings = [dict(zip(params, values, strict=True)) for values in product(*params.values())]
    targets, dtypes = sweeps.get("target", probe.targets), sweeps.get("dtype", probe.dtypes)
    plain = [
        configured(probe, {**setting, "target": target, "dtype": dtype})
        for setting in (settings if params else [{}, *probe.variants])
        for target in targets
        for dtype in dtypes
    ]
    for instance in plain:
        _refuse_if_too_large(instance)
    cases = {case.id: case for case in (make_case(instance, fault=fault) for instance in plain)}
    return [case.model_copy(update={"seed": seed}) for seed in seeds for case in cases.values()]
