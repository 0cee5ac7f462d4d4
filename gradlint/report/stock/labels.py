"""Labels each finding of a scan as known in stock torch, or as new. A label never changes a verdict."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeVar

from gradlint.report.known_issues import backend
from gradlint.report.stock.extents import Extent, measured_backends
from gradlint.report.stock.kinds import StockKind, kinds
from gradlint.results import Environment, Kind, ReportRecord, Result

AnyReport = TypeVar("AnyReport", bound=ReportRecord)


def _resembled(result: Result, environment: Environment) -> Iterator[tuple[StockKind, Extent]]:
    """Yields the kinds whose conditions a finding meets. If the CPU has the finding too, the CPU's kinds count."""
    if result.kind is not Kind.CASE or result.fault:
        return
    for name in dict.fromkeys([backend(environment), *(["cpu"] if result.on_cpu else [])]):
        measured = measured_backends().get(name)
        for kind in kinds().values():
            if measured and kind.name in measured.extents and kind.matches(result):
                yield kind, measured.extents[kind.name]


def _known_kind(result: Result, environment: Environment) -> str | None:
    for kind, extent in _resembled(result, environment):
        if kind.may_be_in(environment.torch) and not extent.excess(kind, result):
            return kind.name
    return None


def labelled(report: AnyReport) -> AnyReport:
    """Returns the report with `stock` set afresh, so that a report from any release is labelled alike."""

    def label(result: Result) -> Result:
        name = _known_kind(result, report.environment) if result.is_finding else None
        return result if name == result.stock else result.model_copy(update={"stock": name})

    return report.model_copy(update={"results": tuple(map(label, report.results))})


def novelty(result: Result, environment: Environment) -> str:
    """For a new finding that resembles a known kind, says how it differs."""
    for kind, extent in _resembled(result, environment):
        if not kind.may_be_in(environment.torch):
            return f"Older releases of torch had this fault, but {kind.absent_from} does not."
        if excess := extent.excess(kind, result):
            return f"Stock torch has a fault of this kind, but not {excess}."
    return ""


def has_list(environment: Environment) -> bool:
    """Returns whether the findings of stock torch have been measured on this backend."""
    return backend(environment) in measured_backends()
