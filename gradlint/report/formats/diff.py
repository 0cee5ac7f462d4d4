"""The changes between two reports, for a terminal, as Markdown and as JSON."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any

from gradlint.report import messages, summary, wording
from gradlint.report.baseline.compare import Change, Changes
from gradlint.report.formats import layout, markdown
from gradlint.report.formats.layout import BLANK, Line, paragraph
from gradlint.results import Result

_WIDEST_LEAD = len("unchecked")


def _state(result: Result | None) -> str:
    if result is None:
        return "not judged"
    tensor = result.worst_comparison
    if tensor is None:
        return result.status
    if tensor.nan + tensor.inf:
        return f"{result.status} ({tensor.nan} NaN, {tensor.inf} Inf)"
    return f"{result.status} (error {wording.error(tensor.error)})"


def _sentence(change: Change) -> str:
    group, (before, after) = change.group, change.before_and_after
    # A regression's command names its case.
    trigger = "" if change.is_regression else messages.trigger(group.simplest)
    return (
        f"{messages.headline(group)}, in {wording.count(len(group.results), 'case')}"
        f"{f', such as {trigger}' if trigger else ''}: was {_state(before)}, now {_state(after)}."
    )


def _command(change: Change) -> str:
    return messages.command(change.group.simplest) if change.is_regression else ""


def _environment(changes: Changes) -> list[tuple[str, str, str]]:
    def shown(value: Any) -> str:
        return (
            "-" if value is None else wording.listed([*map(str, value)], 5) if isinstance(value, list) else str(value)
        )

    return [(key, shown(old), shown(new)) for key, (old, new) in changes.environment.items()]


def _remarks(changes: Changes) -> list[str]:
    remarks = [
        f"{name} report: {caveat}"
        for name, report in (("Old", changes.old), ("New", changes.new))
        for caveat in wording.caveats(report)
    ]
    for results, reason in (changes.no_longer_judged, "old"), (changes.newly_judged, "new"):
        remarks += [wording.folded(f"judged only in the {reason} report", results)] if results else []
    if changes.overruled:
        reason = "a finding that shows only on a seed or thread count that the old report did not run, so no change"
        remarks.append(wording.folded(reason, changes.overruled))
    return remarks


def totals(changes: Changes) -> str:
    counts = Counter(change.kind for change in changes.changes)
    found = ", ".join(f"{number:,} {kind}" for kind, number in counts.items()) or "No finding changed"
    return f"{found}, over {wording.count(changes.shared, 'shared case')}"


def lines(changes: Changes) -> list[Line]:
    found = [line for key, old, new in _environment(changes) for line in paragraph(f"{key}: {old} -> {new}")]
    found = [*(found or paragraph("The environment is the same.")), BLANK]
    for change in changes.changes:
        found += paragraph(_sentence(change), change.kind.ljust(_WIDEST_LEAD)) + layout.command(_command(change))
    found += [line for remark in _remarks(changes) for line in paragraph(remark, "note".ljust(_WIDEST_LEAD))]
    return found if found[-1] == BLANK else [*found, BLANK]


def as_markdown(changes: Changes) -> str:
    blocks = [f"## gradlint: {totals(changes)}"]
    if rows := _environment(changes):
        blocks.append(markdown.table(("environment", "old", "new"), rows))
    items = [markdown.item(change.kind, _sentence(change), _command(change)) for change in changes.changes]
    blocks.append(markdown.bullets(items + [markdown.item("note", remark) for remark in _remarks(changes)]))
    return markdown.document(blocks)


def as_json(changes: Changes) -> str:
    def described(change: Change) -> dict[str, Any]:
        before, after = (result and json.loads(result.model_dump_json()) for result in change.before_and_after)
        group = change.group
        found = {"kind": change.kind, "probe": summary.subject(group.simplest), "dtypes": group.dtypes}
        ids = summary.distinct(result.id for result in group.results)
        return found | {"cause": group.simplest.cause, "ids": ids, "old": before, "new": after}

    body = {
        "environment": {key: {"old": old, "new": new} for key, (old, new) in changes.environment.items()},
        "changes": [described(change) for change in changes.changes],
        "shared": changes.shared,
        "overruled": summary.distinct(result.id for result in changes.overruled),
        "no_longer_judged": [result.id for result in changes.no_longer_judged],
        "newly_judged": [result.id for result in changes.newly_judged],
    }
    return json.dumps(body, indent=1) + "\n"
