"""Fits a large report on one screen. New findings are given in full, and the others get a row each, in words."""

from __future__ import annotations

from collections.abc import Sequence

from gradlint.report import answer, summary, wording
from gradlint.report.formats import layout, parts
from gradlint.report.formats.layout import Columns, Line, paragraph
from gradlint.report.formats.parts import MAX_NAMES, MAX_SENTENCES
from gradlint.report.rows import FIGURES, Row, row_of_group, rows_of_known
from gradlint.report.summary import Group
from gradlint.report.wording import count
from gradlint.results import ReportRecord, Result

# A scan fits in this many lines, unless that would leave its table fewer than _LEAST_TABLE.
SCREEN = 30
_LEAST_TABLE = 9
_MAX_REASONS = 3
_INDENT = "  "
_WHOLE_REPORT = ("gradlint report -o scan.html", "has every finding, skip and note in full")


def _condition(row: Row, width: int) -> str:
    """Joins as many of the row's conditions as fit. Leaving some out keeps the rest true of the whole group."""
    forms = (", ".join(row.conditions[:number]) for number in range(len(row.conditions), 0, -1))
    return next((form for form in forms if len(form) <= width), row.conditions[0] if row.conditions else "any case")


def _left_out(rows: Sequence[Row]) -> list[Line]:
    """Names the ops of rows that have no room, on one line."""
    ops, lead = summary.distinct(row.op for row in rows), f"{_INDENT}and {count(len(rows), 'more kind')}, in"
    forms = [f"{lead} {', '.join(ops[:most])}{', ...' if ops[most:] else ''}" for most in range(len(ops), 0, -1)]
    return [("", form, "dim") for form in forms if len(form) <= layout.WIDTH][:1]


def _table(rows: Sequence[Row], shown: Sequence[Row]) -> list[Line]:
    others = [("op", *FIGURES), *((_INDENT + row.op, *row.figures) for row in shown)]
    room = layout.WIDTH - sum(1 + max(map(len, column)) for column in zip(*others, strict=True))
    cells = {id(row): [_INDENT + row.op, _condition(row, room), *row.figures] for row in shown}
    columns = Columns((_INDENT + "op", "when", *FIGURES), cells.values(), FIGURES)
    lines = columns.heading()
    for section in summary.distinct(row.section for row in rows):
        own = [row for row in rows if row.section == section]
        lines += paragraph(section, style="bold")
        lines += [line for row in own if id(row) in cells for line in columns.row(cells[id(row)])]
        lines += _left_out([row for row in own if id(row) not in cells])
    return lines


def _fitted_table(rows: Sequence[Row], height: int) -> list[Line]:
    """To stay within `height`, the rows that matter least are only named."""
    shown = sorted(rows, key=lambda row: (not row.is_common, row.status == "warn"))
    table = _table(rows, shown)
    while len(table) > height and len(shown) > 1:
        shown.pop()
        table = _table(rows, shown)
    return table


def _unjudged(results: Sequence[Result]) -> list[Line]:
    """Counts a scan's skips and notes. A probe that was not judged at all is named, with the commonest reason."""
    judged = {result.probe for result in results if result.status != "skip"}
    skips = [result for result in results if result.status == "skip"]
    texts = [f"{count(len(skips), 'case')} cannot run or be judged here."] if skips else []
    if noted := sum(bool(result.note) for result in results):
        texts.append(f"A limit is noted on {noted:,}{' more' if skips else ''}.")
    if absent := [result for result in skips if result.probe not in judged]:
        reason, alike = next(iter(summary.skips(absent).items()))
        names = summary.distinct(result.probe for result in alike)
        others = [name for name in summary.distinct(result.probe for result in absent) if name not in names]
        also = f", nor {wording.listed(others, MAX_SENTENCES)}" if others else ""
        texts.append(f"Not judged at all: {wording.listed(names, MAX_SENTENCES)} ({reason.rstrip('.')}){also}.")
    return paragraph(" ".join(texts), "skip" if skips else "note")


def _of_audit(results: Sequence[Result], groups: Sequence[Group]) -> tuple[list[Line], list[Line]]:
    """Returns the table of an audit's findings, and what follows it."""
    rows = [row_of_group(group) for group in groups]
    rest = paragraph(wording.passed(results, MAX_NAMES), "pass")
    rest += parts.reasons("skip", summary.skips(results), _MAX_REASONS)
    rest += parts.reasons("note", summary.notes(results), _MAX_REASONS)
    steps = [(wording.shell("report", "--select", row.op), "gives that op in full") for row in rows[:1]]
    return _table(rows, rows) if rows else [], rest + parts.next_steps(steps)


def lines(report: ReportRecord, groups: Sequence[Group], head: Sequence[Line], ending: Sequence[Line]) -> list[Line]:
    """Returns the whole of a labelled report, from its `head` to its `ending`."""
    if not answer.is_scan(report):
        table, rest = _of_audit(report.results, groups)
        return parts.joined(head, table, [*rest, *ending])
    new = [group for group in groups if not group.is_known]
    more = [row_of_group(group) for group in new[MAX_SENTENCES:]]
    more_table = paragraph("Also new:", style="bold red") + _table(more, more) if more else []
    bottom = [*_unjudged(report.results), *parts.next_steps([*answer.next_steps(report), _WHOLE_REPORT]), *ending]
    top = parts.joined(head, parts.in_full(new[:MAX_SENTENCES], report), more_table)
    known_table = []
    if known := rows_of_known([result for group in groups if group.is_known for result in group.results]):
        known_table = paragraph("Known in stock torch:", style="bold") if new else []
        # A blank line comes before the table, and another after it.
        room = SCREEN - len(top) - len(known_table) - len(bottom) - 2
        known_table += _fitted_table(known, max(room, _LEAST_TABLE))
    return parts.joined(top, known_table, bottom)
