"""Reads kinds.yaml, which describes each kind of finding that a released torch is known to give."""

from __future__ import annotations

import re
from functools import cache
from importlib.resources import files
from math import prod

from gradlint.report.patterns import Pattern
from gradlint.results import OPINFO, Result


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", version)[:2]]


class StockKind(Pattern):
    name: str
    # What the table calls the op, and the condition in words. `{size}` stands for the least size in the table's row.
    op: str
    words: str
    # The op is right but for sums or statistics that it keeps in half precision.
    is_precision: bool = False
    # Ordinary training meets it. The others need an unusual size or option.
    is_ordinary: bool = False
    # The error grows with the product of these params.
    size: tuple[str, ...] = ()
    # The size is counted for each unit of this param.
    per: str | None = None
    # This release was measured not to have it. There, and in later ones, it would be new.
    absent_from: str | None = None

    @property
    def is_of_opinfo(self) -> bool:
        return self.when.get("target") == (OPINFO,)

    def matches(self, result: Result) -> bool:
        return result.probe in self.probes and self.describes(result)

    def dtype_of(self, result: Result) -> str:
        """Returns the result's dtype, or "any" if the fault does not depend on it."""
        return result.dtype if "dtype" in self.when else "any"

    def size_of(self, result: Result) -> int:
        def product(*names: str | None) -> int:
            return prod(length for name in names if type(length := result.params.get(str(name))) is int)

        return product(*self.size) // max(product(self.per), 1)

    def may_be_in(self, torch_version: str) -> bool:
        return self.absent_from is None or _release(torch_version) < _release(self.absent_from)


@cache
def kinds() -> dict[str, StockKind]:
    import yaml

    entries = yaml.safe_load((files(__package__) / "kinds.yaml").read_bytes())
    return {entry["name"]: StockKind(**entry) for entry in entries}
