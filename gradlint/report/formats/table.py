"""Renders a report for a terminal. A large report is summarised, so that it stays about one screen."""

from __future__ import annotations

from collections.abc import Sequence

from gradlint.report import answer, fleet_messages, messages, summary, wording
from gradlint.report.formats import layout, overview, parts
from gradlint.report.formats.layout import Columns, Line, paragraph
from gradlint.report.formats.parts import MAX_NAMES, MAX_SENTENCES
from gradlint.report.stock.labels import labelled
from gradlint.report.wording import FIGURES, figures
from gradlint.results import Comparison, Kind, ReportRecord, Result

# Past this many rows, or MAX_SENTENCES groups of findings, the table gives way to the overview.
MAX_ROWS = 36


def _rows(result: Result, cells: Sequence[str], every_tensor: bool, sensitivity: bool = False) -> list[list[str]]:
    """Returns a row for each tensor of `result`, or one for its worst. `cells` follow the status."""
    shown: Sequence[tuple[str, Comparison | None]] = [(result.status, result.worst_comparison)]
    if result.tensors and (every_tensor or result.kind is Kind.CHECK):
        shown = [(tensor.status, tensor) for tensor in result.tensors]
    rows = []
    for status, tensor in shown:
        rows.append([status, *cells, *figures(tensor)])
        if sensitivity:
            rows[-1] += [wording.error(tensor.resolution), wording.share(tensor.examined)] if tensor else ["-", "-"]
    return rows


def _worst_cases(blocks: Sequence[Sequence[Result]]) -> list[Line]:
    """Shows the worst case of each block, which is the results of one probe, target and dtype."""
    worst = sorted((min(block, key=summary.severity) for block in blocks), key=lambda r: summary.severity(r)[0])
    rows = [row for result in worst for row in _rows(result, (summary.label(result), result.dtype), False)]
    name = "op" if worst[0].kind is Kind.AUDIT else "probe/target"
    columns = Columns(("", name, "dtype", "tensor", *FIGURES), rows, FIGURES)
    lines = columns.heading() + [line for row in rows for line in columns.row(row)]
    return lines + paragraph(messages.sensitivity([r for r in worst if r.kind is Kind.CHECK]), style="dim")


def _case(result: Result, several_seeds: bool) -> str:
    parts = [result.module or result.source] if result.kind is Kind.AUDIT else result.id.split("/", 3)[3:]
    return ",".join(filter(None, [*parts, *wording.repetition(result, several_seeds)]))


def _every_case(blocks: Sequence[Sequence[Result]], every_tensor: bool) -> list[Line]:
    """Shows each block under a heading. How much the passes saw is a sentence, or with `every_tensor` two columns."""
    results = [result for block in blocks for result in block]
    several_seeds = len(summary.seeds(results)) > 1
    sensitivity = every_tensor and bool(messages.sensitivity(results))
    numbers = (*FIGURES, "held", "seen") if sensitivity else FIGURES
    sections = [
        (block, [row for r in block for row in _rows(r, [_case(r, several_seeds)], every_tensor, sensitivity)])
        for block in sorted(blocks, key=lambda block: min(map(summary.severity, block))[0])
    ]
    columns = Columns(("", "case", "tensor", *numbers), (row for _, rows in sections for row in rows), numbers)
    lines = columns.heading()
    for block, rows in sections:
        lines += paragraph(f"{summary.label(block[0])} {block[0].dtype}", style="bold")
        lines += [line for row in rows for line in columns.row(row)]
        if not every_tensor:
            lines += paragraph(messages.sensitivity(block), " ", "dim")
    return lines


def lines(report: ReportRecord, verbose: int = 0, ending: Sequence[Line] | None = None) -> list[Line]:
    """`verbose` 1 shows every case, and 2 every tensor. `ending` takes the place of the totals."""
    report = labelled(report)
    fleet = fleet_messages.view(report, with_odd=verbose > 0)
    results = fleet.report.results
    groups = summary.groups([result for result in results if not report.fleet or result.rank is None])
    # A step rule's finding has no figures for a row, and is always given in full.
    of_rules = [group for group in groups if group.simplest.is_of_step_rule]
    groups = [group for group in groups if not group.simplest.is_of_step_rule]
    in_rows = (result for result in results if verbose or not result.is_of_step_rule)
    blocks = list(summary.grouped(in_rows, lambda result: (summary.label(result), result.dtype)).values())
    # A training step has dozens of ops, so only those with a finding get a row.
    audited = report.coverage is not None and not verbose
    blocks = [block for block in blocks if not audited or any(result.is_finding for result in block)]
    folding = not verbose and (len(blocks) > MAX_ROWS or len(groups) > MAX_SENTENCES)
    ranks = [line for lead, text, command in fleet.items for line in paragraph(text, lead) + layout.command(command)]
    head = parts.joined(parts.heading(report, folding), ranks, parts.in_full(of_rules, report))
    ending = ending or paragraph(wording.verdict(report), style="bold")
    if folding:
        return overview.lines(fleet.report, groups, head, ending)

    rows = [] if not blocks else _every_case(blocks, verbose > 1) if verbose else _worst_cases(blocks)
    most = None if verbose else MAX_SENTENCES
    rest = paragraph(wording.passed(results, MAX_NAMES), "pass") if audited else []
    rest += parts.reasons("skip", summary.skips(results), most) + parts.reasons("note", summary.notes(results), most)
    bottom = [*parts.next_steps(answer.next_steps(report)), *ending]
    return parts.joined(head, rows, parts.in_full(groups, report), rest, bottom)
