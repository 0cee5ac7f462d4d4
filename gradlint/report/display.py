"""The Report that users get: the results of a run, with the methods that show them in Python."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape
from typing import Any

from gradlint.report import messages
from gradlint.report.formats import layout, table
from gradlint.results import ReportRecord


class Report(ReportRecord):
    """The results of one run."""

    def __str__(self) -> str:
        return layout.text(table.lines(self))

    def __repr__(self) -> str:
        """Returns one line, because pytest cuts a longer one out of a failed assertion."""
        return messages.brief(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def __rich_console__(self, console: object, options: object) -> Iterable[object]:
        return layout.segments(table.lines(self))

    def _repr_html_(self) -> str:
        return f'<pre style="line-height: 1.3">{escape(str(self))}</pre>'
