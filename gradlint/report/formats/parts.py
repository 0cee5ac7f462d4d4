"""The parts of a terminal report that its full table and its overview share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gradlint.report import answer, history, messages, wording
from gradlint.report.formats import layout
from gradlint.report.formats.layout import BLANK, Line, paragraph
from gradlint.report.summary import Group
from gradlint.results import ReportRecord, Result

MAX_SENTENCES = 12
MAX_NAMES = 4


def joined(*parts: Sequence[Line]) -> list[Line]:
    """Puts a blank line between the parts that are not empty."""
    return [line for part in parts if part for line in (BLANK, *part)][1:]


def heading(report: ReportRecord, is_brief: bool) -> list[Line]:
    """A scan opens with its answer, and any other report with its environment."""
    first, *details = wording.environment(report)
    caveats = [line for text in wording.caveats(report) for line in paragraph(text, style="bold yellow")]
    dimmed = [line for text in details for line in paragraph(text, style="dim")]
    if not answer.is_scan(report):
        return paragraph(first, style="bold") + dimmed + caveats
    verdict, *more = answer.sentences(report)
    lines = caveats + paragraph(verdict, style="bold red" if answer.new_findings(report) else "bold")
    lines += paragraph(" ".join(more)) + paragraph(answer.examined(report), style="dim")
    return lines if is_brief else lines + dimmed


def _last_steps(result: Result) -> list[Line]:
    """Shows the steps that led up to a NaN, indented as the text of its finding is."""
    heading, rows = history.table(result.history)
    if not rows:
        return []
    rows = [[" " * 4, *row] for row in rows]
    columns = layout.Columns(["", *heading], rows, heading[1:])
    return columns.heading() + [line for row in rows for line in columns.row(row)]


def in_full(groups: Sequence[Group], report: ReportRecord) -> list[Line]:
    """Gives each group a paragraph, and the command to run next."""
    environment = report.environment if answer.is_scan(report) else None
    paragraphs = (
        paragraph(messages.sentence(group, environment), group.status)
        + _last_steps(group.simplest)
        + layout.command(messages.command(group.simplest))
        for group in groups
    )
    return joined(*paragraphs)


def reasons(lead: str, by_reason: Mapping[str, Sequence[Result]], most: int | None) -> list[Line]:
    """Lists skip reasons or notes, each after the probes that it is about."""
    items = list(by_reason.items())
    shown = items if most is None or len(items) <= most + 1 else items[:most]
    texts = [wording.folded(reason, results, 2 if most else 100) for reason, results in shown]
    if rest := [result for _, results in items[len(shown) :] for result in results]:
        texts.append(f"{wording.count(len(rest), 'more case')}: see `gradlint report -v`.")
    return [line for text in texts for line in paragraph(text, lead)]


def next_steps(steps: Sequence[tuple[str, str]]) -> list[Line]:
    """Lists commands, each beside what it does."""
    width = max((len(command) for command, _ in steps), default=0)
    texts = [f"{command.ljust(width)}  {purpose}" for command, purpose in steps]
    return [("      " if index else "next  ", text, "") for index, text in enumerate(texts)]
