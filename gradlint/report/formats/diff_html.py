"""Renders the changes between two reports as one self-contained HTML page, with plots of where two runs part."""

from __future__ import annotations

import math
from typing import Any

from gradlint.report.baseline.compare import Changes
from gradlint.report.formats import diff
from gradlint.report.formats.html import template
from gradlint.report.parting import reports as parting
from gradlint.report.parting.outcome import RunComparison


def _finite(gap: float) -> float | None:
    return float(f"{gap:.3g}") if math.isfinite(gap) else None


def _plot_data(runs: RunComparison) -> dict[str, Any]:
    return {
        "points": [[p.step, p.part, p.name, _finite(p.gap), _finite(p.allowed)] for p in runs.points],
        "weights": [[step, _finite(gap)] for step, gap in runs.weight_gaps.items()],
        "parting": runs.partings[0].step if runs.partings else None,
    }


def render(changes: Changes, runs: RunComparison | None) -> str:
    return template("diff.html").render(
        headline=parting.headline(runs) if runs else diff.totals(changes),
        have_parted=bool(runs and runs.partings),
        run_items=diff.run_items(runs) if runs else [],
        coverage=parting.coverage(runs) if runs else "",
        plots=_plot_data(runs) if runs and runs.points else None,
        totals=diff.totals(changes),
        environment=diff.environment(changes),
        items=diff.items(changes),
    )
