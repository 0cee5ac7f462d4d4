"""Renders a report as Markdown, for a pull request or a job summary."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from gradlint.report import answer, fleet_messages, history, messages, rows, summary, wording
from gradlint.report.stock.labels import labelled
from gradlint.results import ReportRecord

# GitHub refuses a comment of more than 65,536 characters.
MAX_ITEMS = 60
# An underscore inside a word is plain. The rest start markup, HTML, maths, emoji or a link.
_SPECIAL = re.compile(r"[\\`*\[\]<>&|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)


def escaped(text: str) -> str:
    return _SPECIAL.sub(lambda match: "\\" + match[0], wording.printable(text))


def _code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def item(lead: str, text: str, command: str = "") -> str:
    return f"- **{lead}** {escaped(text)}" + (f" {_code(command)}" if command else "")


def bullets(items: Sequence[str]) -> str:
    rest = [f"- and {len(items) - MAX_ITEMS:,} more"] if len(items) > MAX_ITEMS else []
    return "\n".join([*items[:MAX_ITEMS], *rest])


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([*map(escaped, row)] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def document(blocks: Iterable[str]) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"


def _row(group: summary.Group) -> list[str]:
    figures = wording.figures(group.worst.worst_comparison)
    return [group.status, group.label, ", ".join(group.dtypes), group.cause, *figures]


def _opening(report: ReportRecord) -> list[str]:
    """A scan opens with its answer, and any other report with its totals."""
    caveats = [f"> **{escaped(caveat)}**" for caveat in wording.caveats(report)]
    environment = escaped("; ".join(wording.environment(report)))
    if not answer.is_scan(report):
        return [f"## gradlint: {wording.totals(report)}", environment, *caveats]
    verdict, *more = map(escaped, answer.sentences(report))
    return [f"## gradlint: {verdict}", *caveats, " ".join(more), f"{wording.totals(report)}, with {environment}."]


def _in_full(groups: Sequence[summary.Group], report: ReportRecord) -> str:
    environment = report.environment if answer.is_scan(report) else None
    return bullets([item(g.status, messages.sentence(g, environment), messages.command(g.simplest)) for g in groups])


def _last_steps(groups: Sequence[summary.Group]) -> list[str]:
    """Shows the steps that led up to each NaN."""
    blocks = []
    for group in groups:
        heading, steps = history.table(group.simplest.history)
        if steps:
            blocks += [f"The steps up to the {group.status} in {escaped(group.label)}:", table(heading, steps)]
    return blocks


def _known(groups: Sequence[summary.Group], report: ReportRecord) -> list[str]:
    known = rows.rows_of_known([result for group in groups for result in group.results])
    blocks = []
    for section in summary.distinct(row.section for row in known):
        cells = ([row.status, row.op, *row.conditions, *row.figures] for row in known if row.section == section)
        blocks += [
            f"### Known in stock torch: {section[0].lower()}{section[1:]}",
            table(("status", "op", "when", *rows.FIGURES), cells),
        ]
    return [*blocks, "### The known findings in full", _in_full(groups, report)] if known else []


def render(report: ReportRecord) -> str:
    report = labelled(report)
    blocks, steps = _opening(report), answer.next_steps(report)
    ranks, report = fleet_messages.view(report)
    blocks.append(bullets([item(*each) for each in ranks]))
    groups = summary.groups(report.results)
    if new := [group for group in groups if not group.is_known]:
        header = ("status", "probe/target", "dtype", "cause", "tensor", *wording.FIGURES)
        cells = [_row(group) for group in new[:MAX_ITEMS] if not group.simplest.is_of_step_rule]
        blocks += [table(header, cells) if cells else "", _in_full(new, report), *_last_steps(new)]
    blocks += _known([group for group in groups if group.is_known], report)
    rest = [item("pass", passed)] if (passed := wording.passed(report.results)) else []
    for lead, reasons in ("skip", summary.skips(report.results)), ("note", summary.notes(report.results)):
        rest += [item(lead, wording.folded(reason, results)) for reason, results in reasons.items()]
    rest += [f"- **next** {_code(command)} {purpose}." for command, purpose in steps]
    return document([*blocks, "### The rest" if groups and rest else "", bullets(rest)])
