"""A report as HTML."""

from __future__ import annotations

from markupsafe import escape

from gradlint.results import Report


def fragment(report: Report) -> str:
    return f"<pre>{escape(report)}</pre>"
