"""Renders the changes between two reports for a terminal, as Markdown and as JSON."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import asdict
from typing import Any

from gradlint.report import messages, summary, wording
from gradlint.report.baseline.compare import Change, Changes
from gradlint.report.formats import layout, markdown
from gradlint.report.formats.layout import BLANK, Line, paragraph
from gradlint.report.messages import Item
from gradlint.report.parting import reports as parting
from gradlint.report.parting.outcome import RunComparison
from gradlint.results import Result

_WIDEST_LEAD = len("unchecked")


def _state(result: Result | None, name: str | None) -> str:
    """Describes the tensor of this name in a result, or else the result as a whole."""
    if result is None:
        return "not judged"
    named = [tensor for tensor in result.tensors if tensor.name == name]
    if named:
        return f"{named[0].status} ({wording.deviation(named[0])})"
    tensor = result.worst_comparison
    return f"{result.status} ({wording.deviation(tensor)})" if tensor else result.status


def _sentence(change: Change) -> str:
    group, (before, after) = change.group, change.before_and_after
    text = f"{messages.headline(group)}, in {wording.count(len(group.results), 'case')}"
    # The command that follows a regression names its case already.
    if not change.is_regression and (trigger := messages.trigger(group.simplest)):
        text += f", such as {trigger}"
    return f"{text}: {change.tensor or 'it'} was {_state(before, change.tensor)}, now {_state(after, change.tensor)}."


def _command(change: Change) -> str:
    return messages.command(change.group.simplest) if change.is_regression else ""


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return wording.listed([str(item) for item in value], 5) or "-"
    return "-" if value is None else str(value)


def environment(changes: Changes) -> list[tuple[str, str, str]]:
    return [(key, _shown(old), _shown(new)) for key, (old, new) in changes.environment.items()]


def _notes(changes: Changes) -> list[str]:
    notes = [f"Old report: {caveat}" for caveat in wording.caveats(changes.old)]
    notes += [f"New report: {caveat}" for caveat in wording.caveats(changes.new)]
    if not changes.shared:
        notes.append("The reports judged no case in common, so no case was compared with its earlier result.")
    skipped = {result.id for result in changes.newly_skipped}
    by_reason = {
        "judged only in the old report": [result for result in changes.no_longer_judged if result.id not in skipped],
        "judged only in the new report": changes.newly_judged,
        "a finding that shows only on a seed or thread count that the old report did not run, so no change": (
            changes.overruled
        ),
    }
    return notes + [wording.folded(reason, results) for reason, results in by_reason.items() if results]


def items(changes: Changes) -> list[Item]:
    found = [Item(change.kind, _sentence(change), _command(change)) for change in changes.changes]
    for reason, results in summary.skips(changes.newly_skipped).items():
        lead = "newly unjudged" if results[0].unjudged else "judged before, and now skipped"
        found.append(Item("skipped", wording.folded(f"{lead}: {reason}", results)))
    return found + [Item("note", note) for note in _notes(changes)]


def run_items(runs: RunComparison) -> list[Item]:
    """Returns where two runs part, the further differences, and the notes."""
    found = [Item("first", first.message) for first in runs.partings[:1]]
    found += [Item("also", f"Step {later.step:,}, {later.kind.value}: {later.message}") for later in runs.partings[1:]]
    return found + [Item("note", wording.stated(note)) for note in runs.notes]


def run_lines(runs: RunComparison) -> list[Line]:
    found = paragraph(parting.headline(runs), style="bold")
    found += [line for lead, text, _ in run_items(runs) for line in paragraph(text, lead)]
    return [*found, *paragraph(parting.coverage(runs)), BLANK]


def totals(changes: Changes) -> str:
    counts = Counter(change.kind for change in changes.changes)
    found = ", ".join(f"{number:,} {kind}" for kind, number in counts.items()) or "No finding changed"
    found += f", over {wording.count(changes.shared, 'shared case')}"
    if changes.newly_skipped:
        found += f"; {wording.count(len(changes.newly_skipped), 'case')} now skipped"
    return found


def lines(changes: Changes) -> list[Line]:
    found = [line for key, old, new in environment(changes) for line in paragraph(f"{key}: {old} -> {new}")]
    found = [*(found or paragraph("The environment is the same.")), BLANK]
    for lead, text, command in items(changes):
        found += paragraph(text, lead.ljust(_WIDEST_LEAD)) + layout.command(command)
    return found if found[-1] == BLANK else [*found, BLANK]


def as_markdown(changes: Changes, runs: RunComparison | None = None) -> str:
    blocks = [f"## gradlint: {totals(changes)}"]
    if runs:
        found = markdown.bullets([markdown.item(*item) for item in run_items(runs)])
        opening = f"## gradlint: {markdown.escaped(parting.headline(runs))}"
        blocks = [opening, found, markdown.escaped(parting.coverage(runs)), f"### {totals(changes)}"]
    if rows := environment(changes):
        blocks.append(markdown.table(("environment", "old", "new"), rows))
    blocks.append(markdown.bullets([markdown.item(*item) for item in items(changes)]))
    return markdown.document(blocks)


def _described_runs(runs: RunComparison) -> dict[str, Any]:
    fields = ("kind", "step", "module", "message")
    partings = [{name: asdict(each)[name] for name in fields} for each in runs.partings]
    steps = list(dict.fromkeys(runs.whole_steps))
    is_complete = bool(runs.points or runs.partings) and not runs.is_incomplete
    return {"partings": partings, "steps": steps, "notes": runs.notes, "complete": is_complete}


def as_json(changes: Changes, runs: RunComparison | None = None) -> str:
    def described(change: Change) -> dict[str, Any]:
        before, after = (result and json.loads(result.model_dump_json()) for result in change.before_and_after)
        group = change.group
        found = {"kind": change.kind, "probe": summary.subject(group.simplest), "dtypes": group.dtypes}
        ids = summary.distinct(result.id for result in group.results)
        return found | {"cause": group.simplest.cause, "ids": ids, "tensor": change.tensor, "old": before, "new": after}

    body = {
        "environment": {key: {"old": old, "new": new} for key, (old, new) in changes.environment.items()},
        "changes": [described(change) for change in changes.changes],
        "shared": changes.shared,
        "overruled": summary.distinct(result.id for result in changes.overruled),
        "newly_skipped": summary.distinct(result.id for result in changes.newly_skipped),
        "no_longer_judged": [result.id for result in changes.no_longer_judged],
        "newly_judged": [result.id for result in changes.newly_judged],
        "runs": runs and _described_runs(runs),
    }
    return json.dumps(body, indent=1) + "\n"
