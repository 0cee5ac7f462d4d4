"""Lays out lines of styled text for a terminal.

Columns stands in for rich.table, which takes half a millisecond a row where `-v` has 17,000. rich also cuts or splits a
name that is too long for its column, and users search for those names and copy them.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from textwrap import wrap

from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style

from gradlint.report.wording import printable

WIDTH = 80
# A line is a lead, which is styled by what it says, and the rest, which has the given style.
Line = tuple[str, str, str]
BLANK: Line = ("", "", "")
_LEAD = 6
_STYLES = {"fail": "bold red", "error": "bold magenta", "warn": "yellow", "skip": "cyan", "pass": "green"}
_STYLES |= {"new": "bold red", "worse": "bold red", "fixed": "green", "better": "green", "unchecked": "cyan"}
_STYLES |= {"skipped": "bold yellow", "part": "bold red", "also": "yellow"}


def paragraph(text: str, lead: str = "", style: str = "", width: int = WIDTH) -> list[Line]:
    indent = max(_LEAD, len(lead) + 1) if lead else 0
    parts = wrap(printable(text), width - indent, break_long_words=False, break_on_hyphens=False)
    return [(("" if index else lead).ljust(indent), part, style) for index, part in enumerate(parts)]


def command(text: str) -> list[Line]:
    """Returns a command on one line, so that it can be copied whole. A long one loses its indent."""
    return [(" " * min(_LEAD, max(WIDTH - len(text), 0)), text, "bold")] if text else []


class Columns:
    """Fits columns to the width. A cell that is too long stays whole, and the rest of its row moves down a line."""

    def __init__(
        self, header: Sequence[str], rows: Iterable[Sequence[str]], right: Collection[str], width: int = WIDTH
    ):
        self.header, self.width = header, width
        self.right = [name in right for name in header]
        self.widths = [max(map(cell_len, map(printable, column))) for column in zip(header, *rows, strict=True)]
        shrinkable = [index for index in range(1, len(header)) if not self.right[index]]
        while (spare := width - sum(self.widths) - len(header) + 1) < 0:
            widest = max(shrinkable, key=self.widths.__getitem__)
            if self.widths[widest] <= len(header[widest]):
                break
            self.widths[widest] -= 1
        self.gap = 2 if spare >= len(header) - 1 else 1

    def heading(self) -> list[Line]:
        return [("", lead + rest, "dim") for lead, rest, _ in self.row(self.header)]

    def row(self, cells: Sequence[str]) -> list[Line]:
        lines, start = [""], 0
        for cell, width, right in zip(map(printable, cells), self.widths, self.right, strict=True):
            length = cell_len(cell)
            begin = start + width - length if right else start
            if cell and start and cell_len(lines[-1]) >= begin:
                lines.append("")
            if cell and begin + length > self.width:
                lines.append("")
                begin = max(self.width - length, 0)
            if cell:
                lines[-1] += " " * (begin - cell_len(lines[-1])) + cell
            start += width + self.gap
        lead = len(cells[0])
        return [(lines[0][:lead], lines[0][lead:], ""), *(("", line, "") for line in lines[1:] if line)]


def text(lines: Iterable[Line]) -> str:
    return "\n".join(lead + rest for lead, rest, _ in lines)


def segments(lines: Iterable[Line]) -> Iterator[Segment]:
    for lead, rest, style in lines:
        yield Segment(lead, Style.parse(_STYLES.get(lead.strip(), "none")))
        yield Segment(rest, Style.parse(style or "none"))
        yield Segment.line()
