"""Tells from the history whether training had diverged before a NaN, on which step that began, and what changed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from gradlint.audit.nan.steps import Row

# A loss has diverged if it ends this many times over its level. A gradient's norm varies more in a sound run.
GROWTH = {"loss": 100.0, "gradient_norm": 1000.0}
# It must also end this many times over the highest of the last so many values before it began to grow.
OVER_NOISE, NOISE_STEPS = 10.0, 50
# Growth begins after the last value that is within this factor of the level.
CALM = 3.0
# A learning rate that rises by more than this factor in one step has jumped. A linear warm-up doubles it at most.
JUMP = 2.5
# A change may explain growth that shows up to this many steps later.
DELAY = 10


class Divergence(NamedTuple):
    step: int
    text: str
    advice: str


class _Growth(NamedTuple):
    # This is the position of the first row that had grown.
    start: int
    text: str


def _calm_length(values: Sequence[float]) -> int:
    """Returns how many of the values came before their final rise. The level of some values is their lower quartile."""
    length = len(values)
    while length > 1:
        limit = CALM * sorted(values[:length])[(length - 1) // 4]
        if values[length - 1] <= limit:
            break
        while values[length - 1] > limit:
            length -= 1
    return length


def _growth(rows: Sequence[Row], figure: str) -> _Growth | None:
    sizes = ((position, getattr(row, figure)) for position, row in enumerate(rows))
    finite = {position: abs(size) for position, size in sizes if size and math.isfinite(size)}
    positions, values = list(finite), list(finite.values())
    calm = _calm_length(values)
    if calm == len(values):
        return None
    before = values[:calm][-NOISE_STEPS:]
    level, end = sorted(before)[len(before) // 2], max(values[calm:][-3:])
    if end < GROWTH[figure] * level or end < OVER_NOISE * max(before):
        return None
    first, last = rows[positions[calm - 1]].step, rows[positions[-1]].step
    text = f"the {figure.replace('_', ' ')} grew from {values[calm - 1]:.3g} on step {first} to {values[-1]:.3g}"
    return _Growth(positions[calm], f"{text} on step {last}")


def _jump(rows: Sequence[Row]) -> tuple[int, str, str] | None:
    """Returns the step of the largest jump of any group's learning rate, with words and advice for it."""
    jumps = [
        (rate / earlier.rates[group], row.step, earlier.rates[group], rate)
        for earlier, row in pairwise(row for row in rows if row.rates)
        for group, rate in row.rates.items()
        if 0 < JUMP * earlier.rates.get(group, 0) < rate
    ]
    if not jumps:
        return None
    _, step, before, after = max(jumps)
    advice = "check what sets the learning rate on that step"
    return step, f", when the learning rate jumped from {before:.3g} to {after:.3g}", advice


def _outlier(rows: Sequence[Row]) -> tuple[int, str, str] | None:
    advice = "normalise or drop that sample, and clip the gradients"
    return next(((row.step, f", when {row.outlier}", advice) for row in rows if row.outlier), None)


def _steady_rate(rows: Sequence[Row]) -> str:
    rates = [max(row.rates.values()) for row in rows if row.rates]
    if not rates:
        return ""
    return f", {'as the learning rate rose to' if rates[-1] > rates[0] else 'at a learning rate of'} {rates[-1]:.3g}"


def find_divergence(rows: Sequence[Row], may_be_sudden: bool) -> Divergence | None:
    """Takes the history up to the bad step.

    With `may_be_sudden`, nothing else explains that step, and a jump of the rate just before it counts without growth.
    """
    growths = [growth for figure in GROWTH if (growth := _growth(rows, figure))]
    start = min((growth.start for growth in growths), default=len(rows) - 1)
    # A step's update shows in the loss of the next, and its batch in its own.
    before = rows[max(start - (DELAY if growths else 2) - 1, 0) : start]
    change = _jump(before) or _outlier([*before, rows[start]])
    if not (growths or (change and may_be_sudden)):
        return None
    usual_advice = "lower the learning rate or warm it up for longer, and clip the gradients"
    step, circumstances, advice = change or (rows[start].step, _steady_rate(before), usual_advice)
    grown = f": {growths[0].text}" if growths else ""
    return Divergence(step, f"training began to diverge on step {step}{circumstances}{grown}", advice)
