"""How far each kind of stock finding was measured to go on a backend: its dtypes, sizes and errors, and its cures.

Each backend that has been measured has a JSON file of its name in this folder.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from math import inf

from gradlint.report.baseline.growth import CLEARLY, WHOLLY_WRONG, Measurement
from gradlint.report.stock.kinds import StockKind, kinds
from gradlint.results import FINDINGS, Record, Result


def error_of(result: Result) -> float:
    """Returns the largest relative error among the tensors of a finding, where 1 stands for any that is larger."""
    errors = (Measurement(tensor, result.cause).error for tensor in result.tensors if tensor.status in FINDINGS)
    return min(max(errors, default=0.0), 1.0)


class Extent(Record):
    # For each dtype, the sizes at which the error was larger than at any smaller size, each with that error.
    errors: dict[str, list[tuple[int, float]]]
    cures: list[str]

    @classmethod
    def of(cls, kind: StockKind, findings: Iterable[Result]) -> Extent:
        errors: dict[str, list[tuple[int, float]]] = {}
        cures = set()
        for result in sorted(findings, key=lambda result: (kind.size_of(result), -error_of(result))):
            steps, error = errors.setdefault(kind.dtype_of(result), []), float(f"{error_of(result):.2g}")
            if not steps or error > steps[-1][1]:
                steps.append((kind.size_of(result), error))
            cures.add(result.cure or "")
        return cls(errors=dict(sorted(errors.items())), cures=sorted(cures - {""}))

    def excess(self, kind: StockKind, result: Result) -> str:
        """Says how a finding of this kind goes clearly further than was measured. It is empty if it does not."""
        if not (steps := self.errors.get(kind.dtype_of(result))):
            return f"in {result.dtype}"
        size = kind.size_of(result)
        nearby = [error for at, error in steps if at <= CLEARLY * size]
        if not nearby:
            return "at so small a size"
        # Past the largest size that was measured, the error may go on growing in proportion.
        known = nearby[-1] * max(size / steps[-1][0], 1)
        limit = inf if known >= WHOLLY_WRONG else CLEARLY * known
        return "with so large an error" if error_of(result) > limit else ""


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
    of_probes = (kind for kind in kinds().values() if kind.when.get("target") != ("opinfo",))
    wanted = {kind.name for kind in of_probes if kind.may_be_in(torch_version)}
    extents = (item for measured in measured_backends().values() for item in measured.extents.items())
    return [cure for name, extent in extents if name in wanted for cure in extent.cures]
