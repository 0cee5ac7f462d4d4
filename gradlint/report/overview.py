"""Many groups of findings in about one screen: a row and a command for each, under its cause."""

from __future__ import annotations

from collections.abc import Sequence

from gradlint.report import layout, sentences, summary, wording
from gradlint.report.layout import BLANK, Columns, Line, paragraph
from gradlint.report.summary import Group
from gradlint.report.wording import FIGURES

# Past this many groups, a warning has no command of its own, and `report --select` stands for it.
MAX_COMMANDS = 12
_SHORT = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
# These add up to 80 columns with the status, the dtypes and the figures.
_LABEL_WIDTH, _TRIGGER_WIDTH = 22, 22


def _fitted(width: int, *forms: str) -> str:
    """The first form that fits, or else the last one, cut."""
    return next((form for form in forms if len(form) <= width), f"{forms[-1][: width - 3]}...")


def _row(group: Group) -> list[str]:
    first, tensor = group.simplest, group.worst.worst_comparison
    _, ratio, fixed, error, *_ = wording.figures(tensor)
    if tensor and tensor.nan + tensor.inf:
        error = "NaN" if tensor.nan else "Inf"
    label = _fitted(
        _LABEL_WIDTH, group.label, summary.label(first) + "+" * ("," in group.label), summary.subject(first)
    )
    dtypes = "all" if set(group.dtypes) == set(_SHORT) else ",".join(_SHORT.get(dtype, dtype) for dtype in group.dtypes)
    # The command under the row has the conditions in full.
    names = ",".join(condition.partition("=")[0] for condition in first.conditions)
    forms = [first.module] if first.module else [",".join(first.conditions) or "-", names]
    return [group.status, label, dtypes, ratio, fixed, error, _fitted(_TRIGGER_WIDTH, *forms)]


def _advice(groups: Sequence[Group]) -> list[Line]:
    firsts = [group.simplest for group in groups]
    lines = []
    for blame, results in summary.grouped(filter(sentences.blame, firsts), sentences.blame).items():
        names = ", ".join(summary.distinct(map(summary.subject, results)))
        lines += paragraph(f"{names}: {blame} {sentences.cure(*results)}")
    if known := summary.distinct(summary.subject(r) for group in groups for r in group.results if r.known_issue):
        lines += paragraph(f"Like known issues, with workarounds: {', '.join(known)}.")
    name = summary.subject(firsts[0])
    lines += paragraph("Figures are a group's worst, and the trigger is its simplest case. In full:")
    return lines + layout.command(wording.shell("report", "--select", name))


def lines(groups: Sequence[Group]) -> list[Line]:
    if not groups:
        return []
    rows = [_row(group) for group in groups]
    header = ("op", "module") if groups[0].simplest.op else ("probe/target", "trigger")
    columns = Columns(("", header[0], "dtype", *FIGURES[:3], header[1]), rows, FIGURES)
    found = columns.heading()
    for cause in summary.distinct(group.cause for group in groups):
        found += paragraph(cause, style="underline")
        for group, row in zip(groups, rows, strict=True):
            if group.cause == cause:
                found += columns.row(row)
                if group.status == "error":
                    found += paragraph(_fitted(layout.WIDTH - 6, wording.printable(group.simplest.message)), " ")
                if group.status != "warn" or len(groups) <= MAX_COMMANDS:
                    found += layout.command(sentences.command(group.simplest))
    return [*found, BLANK, *_advice(groups)]
