"""How far each kind of stock finding was measured to go on a backend: its dtypes, sizes and errors, and its cures.

Each backend that has been measured has a JSON file of its name in this folder.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from math import inf

from gradlint.report.baseline.growth import CLEARLY, WHOLLY_WRONG, Measurement
from gradlint.report.cures import Remedy, named_by
from gradlint.report.stock.kinds import StockKind, kinds
from gradlint.results import FAILURES, FINDINGS, Record, Result

# A smaller error in a second tensor comes and goes with the seed.
_PLAINLY_WRONG = 0.05


def error_of(result: Result) -> float:
    """Returns the largest relative error among the tensors of a finding, where 1 stands for any that is larger."""
    errors = (Measurement(tensor, result.cause).error for tensor in result.tensors if tensor.status in FINDINGS)
    return min(max(errors, default=0.0), 1.0)


def _errors(kind: StockKind, result: Result) -> dict[str, float]:
    """Returns the error of a finding under its dtype, and that of each of its tensors under `dtype/tensor`."""
    dtype, tensors = kind.dtype_of(result), [tensor for tensor in result.tensors if tensor.status in FINDINGS]
    by_tensor = {f"{dtype}/{tensor.name}": min(Measurement(tensor, result.cause).error, 1.0) for tensor in tensors}
    return {dtype: error_of(result), **by_tensor}


class Extent(Record):
    # For each key of `_errors`, the sizes at which the error was larger than at any smaller size, each with that error.
    errors: dict[str, list[tuple[int, float]]]
    # `run --fix` applies these to any program, so they are only those of failures, and none that breaks a graph.
    cures: list[str]

    @classmethod
    def of(cls, kind: StockKind, findings: Sequence[Result]) -> Extent:
        errors: dict[str, list[tuple[int, float]]] = {}
        measured = ((kind.size_of(r), float(f"{e:.2g}"), key) for r in findings for key, e in _errors(kind, r).items())
        for size, error, key in sorted(measured, key=lambda each: (each[0], -each[1])):
            steps = errors.setdefault(key, [])
            if not steps or error > steps[-1][1]:
                steps.append((size, error))
        cures = named_by(result for result in findings if result.status in FAILURES)
        return cls(
            errors=dict(sorted(errors.items())), cures=sorted(c for c in cures if Remedy.UNCOMPILED.value not in c)
        )

    def _limit(self, key: str, size: int) -> float | None:
        """Returns the largest error that is known at this size, or None if none was measured near it."""
        steps = self.errors.get(key, [])
        if not (nearby := [error for at, error in steps if at <= CLEARLY * size]):
            return None
        # Past the largest size that was measured, the error may go on growing in proportion.
        known = nearby[-1] * max(size / max(steps[-1][0], 1), 1)
        return inf if known >= WHOLLY_WRONG else CLEARLY * known

    def excess(self, kind: StockKind, result: Result) -> str:
        """Says how a finding of this kind goes clearly further than was measured. It is empty if it does not."""
        size, dtype, errors = kind.size_of(result), kind.dtype_of(result), _errors(kind, result)
        if dtype not in self.errors:
            return f"in {result.dtype}"
        if (limit := self._limit(dtype, size)) is None:
            return "at so small a size"
        if errors.pop(dtype) > limit:
            return "with so large an error"
        # A known error in one tensor must not hide a new one in another. Of a wrong result, any tensor may be wrong.
        for key, error in errors.items() if kind.is_precision else ():
            if error > max(self._limit(key, size) or 0, _PLAINLY_WRONG):
                return f"with so large an error in {key.partition('/')[2]}"
        return ""


class Measured(Record):
    # The versions of torch that were scanned.
    versions: list[str]
    extents: dict[str, Extent]


@cache
def measured_backends() -> dict[str, Measured]:
    paths = (path for path in files(__package__).iterdir() if path.name.endswith(".json"))
    return {path.name.removesuffix(".json"): Measured.model_validate_json(path.read_bytes()) for path in paths}


def stock_cures(torch_version: str) -> list[str]:
    """Returns the cures that were shown to work on the kinds of finding that this torch may have.

    Those of the `ops` profile are left out. They are for ops such as `div`, which they would slow in every model.
    """
    of_probes = (kind for kind in kinds().values() if not kind.is_of_opinfo)
    wanted = {kind.name for kind in of_probes if kind.may_be_in(torch_version)}
    extents = (item for measured in measured_backends().values() for item in measured.extents.items())
    return [cure for name, extent in extents if name in wanted for cure in extent.cures]
