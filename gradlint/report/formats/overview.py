"""Fits many groups of findings on about one screen, with a row for each group under its cause."""

from __future__ import annotations

from collections.abc import Sequence

from gradlint.report import messages, summary, wording
from gradlint.report.formats import layout
from gradlint.report.formats.layout import BLANK, Columns, Line, paragraph
from gradlint.report.summary import Group
from gradlint.report.wording import FIGURES
from gradlint.results import Kind, Result

# Past this height, warnings lose their rows, and then findings lose their own commands and share rows.
MAX_LINES = 44
# A size this large is the point of its case. The other sizes were only shrunk to make room for it.
_LARGE = 1000
_SHORT = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
# These add up to 80 columns with the status, the dtypes and the figures. A long label takes the trigger's spare room.
_LABEL_WIDTH, _TRIGGER_WIDTH = 18, 26
_CELL_WIDTH = _LABEL_WIDTH + 1 + _TRIGGER_WIDTH


def _fitted(width: int, *forms: str) -> str:
    """Returns the first form that fits, or else the last one, cut short."""
    return next((form for form in forms if len(form) <= width), f"{forms[-1][: width - 3]}...")


def _ranked_conditions(case: Result) -> list[str]:
    """Orders the conditions by importance: a large size, the axes, other settings, and last the small sizes."""

    def rank(condition: str) -> int:
        name = condition.partition("=")[0]
        value = case.params.get(name)
        if name in case.axes:
            return 1
        if type(value) is not int or value == 1:
            return 2
        return 0 if value >= _LARGE else 3

    # The search for an onset drops the conditions that do not matter.
    needed = {text.partition("=")[0] for text in (case.onset.case if case.onset else case).conditions}
    return sorted((text for text in case.conditions if text.partition("=")[0] in needed), key=rank)


def _triggers(lead: Sequence[str], case: Result) -> list[str]:
    """Returns the ways to write the case's conditions in the trigger column, the longest first."""
    if module := case.module:
        return [module if len(module) <= _TRIGGER_WIDTH else f"...{module[3 - _TRIGGER_WIDTH :]}"]
    full = _ranked_conditions(case)
    short = [
        text.partition("=")[2] if text.partition("=")[0].endswith(("values", ".layout")) else text for text in full
    ]
    cut = [",".join([*lead, *short[:count]]) + ",+" for count in range(len(short) - 1, 0, -1)]
    whole = [",".join([*lead, *form]) or "-" for form in (full, short)]
    return [form for form in whole if len(form) <= _TRIGGER_WIDTH] or [_fitted(_TRIGGER_WIDTH, *whole, *cut)]


def _subject(groups: Sequence[Group]) -> str:
    """Returns the cell that holds a row's probes and their trigger."""
    first = groups[0].simplest
    names = ",".join(summary.subject(group.simplest) for group in groups)
    label = groups[0].label
    if len(groups) > 1:
        label = names + label.removeprefix(first.probe).removesuffix("/torch")
    elif len(label) > _LABEL_WIDTH:
        label = names
    # A target that has no room beside its probe leads the trigger.
    lead = (
        [first.target] if label == names and first.target not in ("", "torch") and first.kind is not Kind.AUDIT else []
    )
    forms = [f"{label.ljust(_LABEL_WIDTH)} {trigger}" for trigger in _triggers(lead, first)]
    return next((form for form in forms if len(form) <= _CELL_WIDTH), forms[-1])


def _dtypes(group: Group) -> str:
    return "all" if set(group.dtypes) == set(_SHORT) else ",".join(sorted(_SHORT.get(d, d) for d in group.dtypes))


def _row(groups: Sequence[Group]) -> list[str]:
    tensor = min((group.worst for group in groups), key=summary.severity).worst_comparison
    _, ratio, fixed, error, *_ = wording.figures(tensor)
    if tensor and (tensor.nan or tensor.inf):
        error = "NaN" if tensor.nan else "Inf"
    return [groups[0].status, _subject(groups), _dtypes(groups[0]), ratio, fixed, error]


def _shared(groups: Sequence[Group]) -> list[list[Group]]:
    """Failures that differ only in their probe and figures share a row, while their names fit on it."""
    rows: list[list[Group]] = []
    latest: dict[object, list[Group]] = {}
    for group in groups:
        first = group.simplest
        key = group.cause, _dtypes(group), group.label.removeprefix(first.probe), _triggers([], first)[0]
        if group.status != "fail" or first.kind is Kind.AUDIT:
            rows.append([group])
        elif key in latest and len(_subject([*latest[key], group])) <= _CELL_WIDTH:
            latest[key].append(group)
        else:
            latest[key] = [group]
            rows.append(latest[key])
    return rows


def _table(groups: Sequence[Group], commands: bool) -> list[Line]:
    """With `commands` each group has a row and a command of its own."""
    members = [[group] for group in groups] if commands else _shared(groups)
    rows = [_row(row) for row in members]
    name, trigger = ("op", "module") if groups[0].simplest.kind is Kind.AUDIT else ("probe/target", "trigger")
    columns = Columns(("", f"{name.ljust(_LABEL_WIDTH)} {trigger}", "dtype", *FIGURES[:3]), rows, FIGURES)
    found = columns.heading()
    for cause in summary.distinct(group.cause for group in groups):
        found += paragraph(cause, style="underline")
        for (group, *_), row in zip(members, rows, strict=True):
            if group.cause == cause:
                found += columns.row(row)
                if group.status == "error":
                    found += paragraph(_fitted(layout.WIDTH - 6, wording.printable(group.simplest.message)), " ")
                found += layout.command(messages.command(group.simplest)) if commands else []
    return found


def _fitting_table(groups: Sequence[Group]) -> list[Line]:
    def fits(lines: Sequence[Line]) -> bool:
        return sum(1 + (len(lead + rest) - 1) // layout.WIDTH for lead, rest, _ in lines) <= MAX_LINES

    if fits(whole := _table(groups, commands=True)):
        return whole
    serious = [group for group in groups if group.status != "warn"] or groups
    mild = [result for group in groups[len(serious) :] for result in group.results]
    causes = [
        f"{cause}: {', '.join(summary.distinct(map(summary.subject, results)))}"
        for cause, results in summary.grouped(mild, lambda result: result.cause or "cause unknown").items()
    ]
    warnings = paragraph("; ".join(causes), "warn")
    with_commands = _table(serious, commands=True) + warnings
    return with_commands if fits(with_commands) else _table(serious, commands=False) + warnings


def _advice(groups: Sequence[Group]) -> list[Line]:
    firsts = [group.simplest for group in groups]
    lines = []
    for blame, results in summary.grouped(filter(messages.blame, firsts), messages.blame).items():
        names = ", ".join(summary.distinct(map(summary.subject, results)))
        lines += paragraph(f"{names}: {blame} {messages.cure(*results)}")
    if known := summary.distinct(summary.subject(r) for group in groups for r in group.results if r.known_issue):
        lines += paragraph(f"Like known issues: {', '.join(known)}.")
    lines += paragraph("Figures are a row's worst, and + stands for more conditions. For a row in full:")
    name = summary.subject(firsts[0])
    commands = wording.shell("report", "--select", name), wording.shell("repro", name)
    return lines + layout.command("   or   ".join(commands))


def lines(groups: Sequence[Group], rest: Sequence[Line]) -> list[Line]:
    """Returns the table of findings, then `rest`, then the advice."""
    return [*_fitting_table(groups), *rest, BLANK, *_advice(groups)] if groups else [*rest]
