"""Gives each group of findings one row of an overview, and puts the rows in the order in which they matter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradlint.report import conditions, summary, wording
from gradlint.report.stock.kinds import StockKind, kinds
from gradlint.report.summary import Group
from gradlint.results import FAILURES, FINDINGS, OPINFO, Kind, Result, Status, worst

FIGURES = ("ratio", "error", "NaN/Inf")
WRONG, LOST_PRECISION = "Wrong results", "Lost precision, in float16 and bfloat16 unless a row names a dtype"


@dataclass(frozen=True)
class Row:
    section: str
    op: str
    # Each of these phrases is true of every result. The first matter most.
    conditions: Sequence[str]
    results: Sequence[Result]
    # Ordinary training meets it, and it is more than a warning.
    is_common: bool = True

    @property
    def status(self) -> Status:
        return worst(result.status for result in self.results)

    @property
    def figures(self) -> list[str]:
        """The ratio and error of the worst finite tensor, and the most NaNs and Infs in any one tensor."""
        tensors = [tensor for result in self.results for tensor in result.tensors if tensor.status in FINDINGS]
        if not tensors:
            return ["-"] * len(FIGURES)
        furthest = max(tensors, key=lambda tensor: tensor.error or 0)
        counts = (wording.rounded_count(max(getattr(tensor, kind) for tensor in tensors)) for kind in ("nan", "inf"))
        return [wording.ratio(furthest.ratio), wording.percent(furthest.error), "/".join(counts)]


def _dtypes(results: Sequence[Result]) -> list[str]:
    """Names the dtypes, unless float32 is among them, since the finding then does not depend on a narrow one."""
    dtypes = summary.distinct(result.dtype for result in results)
    if "float32" in dtypes or not dtypes:
        return []
    return ["half precision"] if set(dtypes) == {"float16", "bfloat16"} else [" or ".join(dtypes)]


def _of_kind(kind: StockKind, results: Sequence[Result]) -> Row:
    words = kind.words.format(size=f"{min(map(kind.size_of, results)):,}")
    dtypes = _dtypes(results) if "dtype" in kind.when else []
    if kind.is_precision and dtypes == ["half precision"]:
        dtypes = []
    is_common = kind.is_ordinary and any(result.status in FAILURES for result in results)
    return Row(
        LOST_PRECISION if kind.is_precision else WRONG, kind.op, [", ".join([*dtypes, words])], results, is_common
    )


def rows_of_known(findings: Sequence[Result]) -> list[Row]:
    """Returns a row for each known kind. Wrong results come first, and in each section the common kinds."""
    by_name = summary.grouped(findings, lambda result: result.stock)
    rows = [_of_kind(kind, by_name[name]) for name, kind in kinds().items() if name in by_name]
    return sorted(rows, key=lambda row: (row.section != WRONG, not row.is_common, row.status == "warn"))


def row_of_group(group: Group) -> Row:
    """Returns the row of a group that is of no known kind. Its section is its cause."""
    first, results = group.simplest, group.results
    if first.kind is Kind.AUDIT:
        modules = summary.distinct(result.module for result in (first, *results))
        phrases = [f"in {wording.listed(modules, 1)}"] if modules else []
    else:
        targets = summary.distinct(result.target for result in results if result.target not in ("torch", OPINFO))
        phrases = ([" or ".join(targets)] if targets else []) + conditions.shared(results)
    return Row(wording.stated(group.cause).rstrip("."), summary.subject(first), _dtypes(results) + phrases, results)
