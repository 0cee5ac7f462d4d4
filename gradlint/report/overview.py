"""Many groups of findings in about one screen: a row for each, under its cause."""

from __future__ import annotations

from collections.abc import Sequence

from gradlint.report import layout, sentences, summary, wording
from gradlint.report.layout import BLANK, Columns, Line, paragraph
from gradlint.report.summary import Group
from gradlint.report.wording import FIGURES
from gradlint.results import Result

# Past this height, warnings lose their rows, and then findings lose their own commands.
MAX_LINES = 44
# A size from here up is what a case is about. The axes shrink the other sizes to make room for it.
_LARGE = 1000
_SHORT = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
# These add up to 80 columns with the status, the dtypes and the figures.
_LABEL_WIDTH, _TRIGGER_WIDTH = 18, 26


def _fitted(width: int, *forms: str) -> str:
    """The first form that fits, or else the last one, cut."""
    return next((form for form in forms if len(form) <= width), f"{forms[-1][: width - 3]}...")


def _telling_first(case: Result) -> list[str]:
    """The conditions: a large size, then the axes, then other settings, and last the small sizes."""

    def rank(condition: str) -> int:
        name = condition.partition("=")[0]
        value = case.params.get(name)
        return 1 if name in case.axes else 2 if type(value) is not int or value == 1 else 0 if value >= _LARGE else 3

    # The search for an onset drops the conditions that do not matter.
    needed = {text.partition("=")[0] for text in (case.onset.case if case.onset else case).conditions}
    return sorted((text for text in case.conditions if text.partition("=")[0] in needed), key=rank)


def _trigger(lead: Sequence[str], case: Result) -> str:
    """As many conditions as fit, where the level of an axis can stand for it."""
    full = _telling_first(case)
    short = [
        text.partition("=")[2] if text.partition("=")[0].endswith(("values", ".layout")) else text for text in full
    ]
    cut = [",".join([*lead, *short[:count]]) + ",+" for count in range(len(short) - 1, 0, -1)]
    return _fitted(_TRIGGER_WIDTH, *(",".join([*lead, *form]) or "-" for form in (full, short)), *cut)


def _row(group: Group) -> list[str]:
    first, tensor = group.simplest, group.worst.worst_comparison
    _, ratio, fixed, error, *_ = wording.figures(tensor)
    if tensor and tensor.nan + tensor.inf:
        error = "NaN" if tensor.nan else "Inf"
    name = summary.subject(first)
    label = _fitted(_LABEL_WIDTH, group.label, name)
    # A target that has no room beside its probe leads the trigger.
    lead = [first.target] if label != group.label and first.target != "torch" and not first.op else []
    dtypes = "all" if set(group.dtypes) == set(_SHORT) else ",".join(sorted(_SHORT.get(d, d) for d in group.dtypes))
    trigger = _trigger(lead, first)
    if first.module:
        trigger = first.module if len(first.module) <= _TRIGGER_WIDTH else f"...{first.module[3 - _TRIGGER_WIDTH :]}"
    return [group.status, label if len(name) <= _LABEL_WIDTH else name, dtypes, ratio, fixed, error, trigger]


def _table(groups: Sequence[Group], commands: bool) -> list[Line]:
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
                found += layout.command(sentences.command(group.simplest)) if commands else []
    return found


def _fitting_table(groups: Sequence[Group]) -> list[Line]:
    def fits(lines: Sequence[Line]) -> bool:
        return sum(1 + (len(lead + rest) - 1) // layout.WIDTH for lead, rest, _ in lines) <= MAX_LINES

    if fits(whole := _table(groups, commands=True)):
        return whole
    serious = [group for group in groups if group.status != "warn"] or groups
    mild = [result for group in groups[len(serious) :] for result in group.results]
    warnings = [
        line
        for cause, results in summary.grouped(mild, lambda result: result.cause).items()
        for line in paragraph(f"{cause}: {', '.join(summary.distinct(map(summary.subject, results)))}", "warn")
    ]
    with_commands = _table(serious, commands=True) + warnings
    return with_commands if fits(with_commands) else _table(serious, commands=False) + warnings


def _advice(groups: Sequence[Group]) -> list[Line]:
    firsts = [group.simplest for group in groups]
    lines = []
    for blame, results in summary.grouped(filter(sentences.blame, firsts), sentences.blame).items():
        names = ", ".join(summary.distinct(map(summary.subject, results)))
        lines += paragraph(f"{names}: {blame} {sentences.cure(*results)}")
    if known := summary.distinct(summary.subject(r) for group in groups for r in group.results if r.known_issue):
        lines += paragraph(f"Like known issues: {', '.join(known)}.")
    lines += paragraph("Figures are a group's worst. For any row's findings in full, or a reproducer:")
    name = summary.subject(firsts[0])
    return (
        lines + layout.command(wording.shell("report", "--select", name)) + layout.command(wording.shell("repro", name))
    )


def lines(groups: Sequence[Group]) -> list[Line]:
    return [*_fitting_table(groups), BLANK, *_advice(groups)] if groups else []
