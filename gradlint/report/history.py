"""Chooses and words the steps of a run's history that are shown with a NaN."""

from __future__ import annotations

from gradlint.report.wording import share
from gradlint.results import HistoryRecord, HistoryStep

# So many of the last steps are shown. Where growth began before them, so many are shown from just before it.
_LAST, _AT_ONSET = 4, 3


def _figure(value: float | str | None) -> str:
    return "-" if value is None else value if isinstance(value, str) else f"{value:.3g}"


def _shown(history: HistoryRecord) -> list[HistoryStep | None]:
    """Returns the steps to show, with None for each gap."""
    steps = history.steps
    wanted = set(range(len(steps))[-_LAST:])
    if (onset := next((i for i, step in enumerate(steps) if step.step == history.onset), None)) is not None:
        wanted |= set(range(len(steps))[max(onset - 1, 0) :][:_AT_ONSET])
    shown: list[HistoryStep | None] = []
    for position in sorted(wanted):
        shown += [None] if shown and position - 1 not in wanted else []
        shown.append(steps[position])
    return shown


def table(history: HistoryRecord | None) -> tuple[list[str], list[list[str]]]:
    """Returns the heading and the rows. A figure that the run never had gets no column, and a lone step no table."""
    if history is None or len(history.steps) < 2:
        return [], []
    is_partial = history.gradient_share is not None and history.gradient_share < 1
    headings = {
        "loss": "loss",
        "gradient_norm": f"norm of {share(history.gradient_share)} of the gradient" if is_partial else "gradient norm",
        "learning_rate": "learning rate",
        "loss_scale": "loss scale",
    }
    names = [name for name in headings if any(getattr(step, name) is not None for step in history.steps)]
    rows = [
        [f"{step.step}{' skipped' * step.skipped}", *(_figure(getattr(step, name)) for name in names)]
        if step
        else ["...", *[""] * len(names)]
        for step in _shown(history)
    ]
    return ["step", *map(headings.__getitem__, names)], rows
