"""Pairs the calls of two audits. The id of a call holds its line and its shapes, and both move between runs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from math import inf, log

from gradlint.report.summary import grouped
from gradlint.results import Kind, ReportRecord, Result


def _sites(report: ReportRecord) -> list[Result]:
    """Returns one result for each call, though several ranks may have made it."""
    calls = (result for result in report.results if result.kind is Kind.AUDIT and not result.is_of_step_rule)
    return list({result.id: result for result in calls}.values())


def _kind(site: Result) -> tuple[str | None, str, str]:
    """Returns the op, the dtype and the name of the source file, without its folder."""
    file = (site.source or "").rpartition(":")[0]
    return site.op, site.dtype, re.split(r"[/\\]", file)[-1]


def _line(site: Result) -> str:
    return (site.source or "").rpartition(":")[2]


def _shapes(site: Result) -> str:
    return str(site.params.get("shapes", ""))


def _distance(shapes: str, other: str) -> tuple[float, float]:
    """Returns how many sizes differ, and by how much. Shapes of other ranks are as far apart as can be."""
    size = r"\d{1,18}"
    if re.sub(size, "0", shapes) != re.sub(size, "0", other):
        return inf, inf
    pairs = zip(re.findall(size, shapes), re.findall(size, other), strict=True)
    changes = [abs(log(int(ours) + 1) - log(int(theirs) + 1)) for ours, theirs in pairs if ours != theirs]
    return len(changes), sum(changes)


def _lines(sites: Sequence[Result]) -> list[str]:
    return sorted({_line(site) for site in sites}, key=lambda line: (len(line), line))


def _counterparts(site: Result, beside: Sequence[Result], candidates: Sequence[Result]) -> list[Result]:
    """Returns the candidates that `site` may be. `beside` has the sites of its own module and kind, itself included."""
    # Lines keep their order as they move. Once one has been added or removed, any of them may be this one.
    ours, theirs = _lines(beside), _lines(candidates)
    if len(ours) == len(theirs):
        candidates = [other for other in candidates if _line(other) == theirs[ours.index(_line(site))]]
    if alike := [other for other in candidates if _shapes(other) == _shapes(site)]:
        # Sites that differ only in their strides are numbered in their ids.
        return [other for other in alike if other.id == site.id and len(ours) == len(theirs)] or alike
    distances = [_distance(_shapes(site), _shapes(other)) for other in candidates]
    nearest = min(distances, default=None)
    return [other for other, distance in zip(candidates, distances, strict=True) if distance == nearest]


def aligned(old: ReportRecord, new: ReportRecord) -> ReportRecord:
    """Returns `old` with each call under the id that it has in `new`. A call that is gone keeps an id of its own."""
    old_sites, new_sites = _sites(old), _sites(new)
    if not (old_sites and new_sites):
        return old
    in_module = grouped(old_sites, lambda site: (_kind(site), site.module))
    of_shapes = grouped(old_sites, lambda site: (_kind(site), _shapes(site)))
    new_ids: dict[str, list[str]] = {}
    for place, sites in grouped(new_sites, lambda site: (_kind(site), site.module)).items():
        for site in sites:
            # Identical layers share a result, which names whichever had its turn.
            found = _counterparts(site, sites, in_module.get(place, ())) or of_shapes.get(
                (_kind(site), _shapes(site)), []
            )
            for other in found:
                new_ids.setdefault(other.id, []).append(site.id)
    taken = {site.id for site in new_sites}

    def renamed(result: Result) -> list[Result]:
        ids = new_ids.get(result.id) or [f"{result.id}/old" if result.id in taken else result.id]
        return [result.model_copy(update={"id": each}) for each in ids]

    return old.model_copy(update={"results": tuple(each for result in old.results for each in renamed(result))})
