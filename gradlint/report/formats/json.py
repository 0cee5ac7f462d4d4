"""Renders a report as strict JSON, which `store` reads back."""

from gradlint.results import ReportRecord


def render(report: ReportRecord) -> str:
    return report.model_dump_json(indent=1) + "\n"
