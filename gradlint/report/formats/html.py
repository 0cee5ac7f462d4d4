"""Renders a report as one self-contained HTML page. Python writes the summary, and page.js the cases and plots."""

from __future__ import annotations

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from gradlint.report import answer, fleet_messages, history, messages, rows, summary, wording
from gradlint.report.stock.labels import labelled
from gradlint.results import FINDINGS, STATUSES, ReportRecord, Result


def _case(result: Result) -> dict[str, Any]:
    tensor = result.worst_comparison
    case = {
        "id": result.id,
        "probe": summary.subject(result),
        "target": result.target,
        "dtype": result.dtype,
        "status": result.status,
        "known": True if result.stock else None,
        "cause": result.cause,
        "message": " ".join(filter(None, (result.module, result.source, result.message, result.note))),
        "where": " ".join(wording.repetition(result, result.seed != 0)),
        "command": messages.command(result) if result.is_finding else None,
        "sizes": {name: value for name, value in result.params.items() if type(value) is int and value > 0},
        "figures": wording.figures(tensor),
        **({"ratio": tensor.ratio, "error": tensor.error, "excess": tensor.excess} if tensor else {}),
    }
    return {key: value for key, value in case.items() if value is not None and value != ""}


def _overview(report: ReportRecord) -> list[tuple[str, dict[str, dict[str, Any]]]]:
    """Returns the worst status and the counts for each probe and dtype. A cell that mostly skipped shows as skip."""
    grid = []
    for probe, results in summary.grouped(report.results, summary.subject).items():
        cells = {}
        for dtype, group in summary.grouped(results, lambda result: result.dtype).items():
            status = min(group, key=summary.severity).status
            if status == "pass" and 2 * sum(result.status == "skip" for result in group) > len(group):
                status = "skip"
            cells[dtype] = {"status": status, "count": sum(r.status == status for r in group), "total": len(group)}
            findings = [result for result in group if result.is_finding]
            cells[dtype]["known"] = bool(findings) and all(result.stock for result in findings)
        grid.append((probe, cells))

    def rank(cell: dict[str, Any]) -> tuple[bool, int]:
        return cell["known"] or cell["status"] not in FINDINGS, STATUSES.index(cell["status"])

    return sorted(grid, key=lambda row: min(map(rank, row[1].values())))


def template(name: str) -> Template:
    templates = Environment(
        loader=PackageLoader(__package__, "page"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return templates.get_template(name)


def render(report: ReportRecord) -> str:
    report = labelled(report)
    fleet, is_scan = fleet_messages.view(report), answer.is_scan(report)
    known = rows.rows_of_known([result for result in fleet.report.results if result.stock])
    return template("page.html").render(
        report=report,
        wording=wording,
        messages=messages,
        history=history,
        answer=answer.sentences(report) if is_scan else [],
        has_new=bool(answer.new_findings(report)),
        environment=report.environment if is_scan else None,
        known=known,
        known_figures=rows.FIGURES,
        next_steps=answer.next_steps(report),
        statuses=STATUSES,
        dtypes=list(dict.fromkeys(result.dtype for result in report.results)),
        overview=_overview(report),
        ranks=fleet.items,
        groups=summary.groups(fleet.report.results),
        reasons={"skip": summary.skips(report.results), "note": summary.notes(report.results)},
        cases=[_case(result) for result in report.results],
    )
