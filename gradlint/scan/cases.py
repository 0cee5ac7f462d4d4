"""Makes a case from a probe, and rebuilds the probe and the workload from a case."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from gradlint.call.workload import Workload
from gradlint.errors import InputError, unknown
from gradlint.probes import Probe
from gradlint.probes.registry import installed
from gradlint.results import OPINFO, Case
from gradlint.scan.axes.rewrite import VALUE_AXES, rewritten


def configured(probe: type[Probe], settings: Mapping[str, Any]) -> Probe:
    """Returns the probe at these params, target and dtype. Raises an InputError that names a bad one."""
    if extra := settings.keys() - probe.model_fields.keys():
        raise InputError(f"{probe.name}: {unknown('param', min(extra), probe.model_fields)}")
    settings = {"target": probe.targets[0], "dtype": probe.dtypes[0], **settings}
    if settings["target"] not in probe.targets:
        raise InputError(f"{probe.name}: {unknown('target', str(settings['target']), probe.targets)}")
    try:
        return probe(**settings)
    except ValidationError as error:
        first = error.errors()[0]
        expected = first["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
        where = f"{probe.name}.{first['loc'][0]}" if first["loc"] else probe.name
        raise InputError(f"{where}: {expected}" + (f", not {first['input']!r}" if first["loc"] else "")) from None


def _label(name: str, value: object) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return f"{name}={text.removesuffix('.0') if isinstance(value, float) else text}"


def make_case(probe: Probe, axes: Mapping[str, str] | None = None, seed: int = 0, fault: str | None = None) -> Case:
    params, fields = probe.model_dump(), type(probe).model_fields
    axes = dict(sorted((axes or {}).items()))
    changed = {name: value for name, value in params.items() if value != fields[name].default}
    named = dict(list(params.items())[:1]) | changed | axes
    tail = ",".join(_label(*item) for item in named.items())
    return Case(
        id="/".join(filter(None, (probe.name, probe.target, probe.dtype, tail))),
        probe=probe.name,
        target=probe.target,
        dtype=probe.dtype,
        params=params,
        axes=axes,
        conditions=tuple(_label(*item) for item in (changed | axes).items()),
        seed=seed,
        ranks=probe.ranks,
        fault=fault,
    )


class _OpSample(Probe):
    """One sample of an op in PyTorch's OpInfo database. Unlike any other probe's, its workload needs torch."""

    case: Case

    def workload(self) -> Workload:
        from gradlint.probes.opinfo.workload import workload_of_sample

        return workload_of_sample(self.case)


def probe_of(case: Case) -> Probe:
    if case.target == OPINFO:
        return _OpSample(case=case, target=case.target, dtype=case.dtype)
    return configured(installed().find(case.probe), {**case.params, "target": case.target, "dtype": case.dtype})


def workload_of(case: Case) -> Workload:
    return rewritten(probe_of(case), case.axes)


def reference_key(case: Case) -> str:
    """Returns a key that is equal for cases that have the same values, and so can share a reference."""
    values = [item for item in case.axes.items() if item[0] in VALUE_AXES or item[1] in ("expanded", "constant")]
    return repr((case.probe, case.target, case.dtype, case.params, case.seed, values))
