"""Renders a report as Markdown, for a pull request or a job summary."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from gradlint.report import fleet_messages, messages, summary, wording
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


def render(report: ReportRecord) -> str:
    blocks = [f"## gradlint: {wording.totals(report)}", escaped("; ".join(wording.environment(report)))]
    blocks += [f"> **{escaped(caveat)}**" for caveat in wording.caveats(report)]
    ranks, report = fleet_messages.view(report)
    blocks.append(bullets([item(*each) for each in ranks]))
    if groups := summary.groups(report.results):
        header = ("status", "probe/target", "dtype", "cause", "tensor", *wording.FIGURES)
        rows = [_row(group) for group in groups[:MAX_ITEMS] if not group.simplest.is_of_step_rule]
        blocks.append(table(header, rows) if rows else "")
        blocks.append(bullets([item(g.status, messages.sentence(g), messages.command(g.simplest)) for g in groups]))
    rest = [item("pass", passed)] if (passed := wording.passed(report.results)) else []
    for lead, reasons in ("skip", summary.skips(report.results)), ("note", summary.notes(report.results)):
        rest += [item(lead, wording.folded(reason, results)) for reason, results in reasons.items()]
    return document([*blocks, "### The rest" if groups and rest else "", bullets(rest)])
