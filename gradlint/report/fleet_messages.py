"""Writes what every format says about a fleet, in a few lines whatever its size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gradlint.report import fleet, messages, summary, wording
from gradlint.report.messages import Item
from gradlint.results import Kind, Member, ReportRecord, Result

MAX_SETS = 5
MAX_NAMES = 3


class View(NamedTuple):
    """`items` are shown first, and then `report`, which has each case once."""

    items: list[Item]
    report: ReportRecord


def _ranks(mask: int, members: Sequence[Member]) -> str:
    """Names a set of ranks, such as "rank 3 (node1, cuda:3)" or "ranks 8-15, 40 (node1, node5)"."""
    chosen = [member for member in members if mask >> member.rank & 1]
    places = summary.distinct(member.host for member in chosen)
    if len(chosen) == 1 and chosen[0].environment:
        places.append(chosen[0].environment.device)
    if len(chosen) == 1 and chosen[0].process:
        places.append(chosen[0].process)
    spans = [str(first) if first == last else f"{first}-{last}" for first, last in fleet.spans(mask)]
    names = ", ".join(spans[: 2 * MAX_NAMES]) + (f", ... ({len(chosen):,} in all)" if spans[2 * MAX_NAMES :] else "")
    noun = "ranks" if len(chosen) > 1 else "rank"
    return f"{noun} {names} ({wording.listed(places, MAX_NAMES)})" if places else f"{noun} {names}"


def _odd(ranks: int, results: Sequence[Result], members: Sequence[Member]) -> list[Item]:
    groups = summary.groups(results)
    first, cases = groups[0].simplest, len({(result.id, result.seed) for result in results})
    found = wording.listed([f"{summary.subject(group.simplest)} ({group.cause})" for group in groups], MAX_NAMES)
    text = f"Only on {_ranks(ranks, members)}, in {wording.count(cases, 'case')}: {found}."
    if first.kind is Kind.AUDIT:
        # For a finding in the user's own training, the module and the source line matter most.
        found_in_step = [Item(g.status, messages.sentence(g), messages.command(g.simplest)) for g in groups]
        return [Item(first.status, text), *found_in_step[:MAX_SETS]]
    if first.message:
        text += f" {wording.stated(first.message)}"
    return [Item(first.status, text, messages.command(first))]


def _items(report: ReportRecord, parts: fleet.Split) -> list[Item]:
    members, items = report.fleet, []
    if missing := fleet.mask(member.rank for member in members if not member.finished):
        items.append(Item("lost", f"Did not finish: {_ranks(missing, members)}."))
    odd = list(parts.odd.items())
    items += [item for ranks, results in odd[:MAX_SETS] for item in _odd(ranks, results, members)]
    if rest := [result for _, results in odd[MAX_SETS:] for result in results]:
        more = f"More on {_ranks(fleet.ranks_of(rest), members)}."
        items.append(Item(min(rest, key=summary.severity).status, more, "gradlint report -v"))
    differing = list(fleet.differences(members).items())
    for ranks, settings in differing[:MAX_SETS]:
        found = "; ".join(f"{name} is {theirs}, not {usual}" for name, theirs, usual in settings)
        items.append(Item("note", f"Unlike the majority, on {_ranks(ranks, members)} {found}."))
    if differing[MAX_SETS:]:
        items.append(Item("note", f"{len(differing) - MAX_SETS:,} more differences.", "gradlint report --json"))
    hosts = wording.count(len(summary.distinct(member.host for member in members)), "host")
    text = f"{wording.count(len(members), 'rank')} on {hosts}."
    findings = [result for result in parts.common if result.is_finding]
    # A step rule's finding is about the program, and may be that the ranks differ.
    if not (odd or missing or any(result.is_of_step_rule for result in findings)):
        text += " No device has a finding that the others lack."
    # A NaN, which is the finding that has a history, spreads from any rank to all.
    if findings and not any(result.is_of_step_rule or result.history for result in findings):
        text += " Every device has the findings that follow, which points to the software."
    return [*items, Item("fleet", text)]


def view(report: ReportRecord, with_odd: bool = False) -> View:
    """Splits a report into remarks on the fleet and its common results. `with_odd` keeps the other findings too."""
    if not report.fleet:
        return View([], report)
    parts = fleet.split(report)
    odd = [result for results in parts.odd.values() for result in results] if with_odd else []
    return View(_items(report, parts), report.model_copy(update={"results": (*parts.common, *odd)}))
