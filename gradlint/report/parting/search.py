"""Goes through the steps that two runs have both traced, in order, and collects the places where they part.

Until the runs part, they are compared by their values. If they part as if by chance, their sizes can still be compared.
Their data and their optimizers' settings always can.
"""

from __future__ import annotations

from gradlint.report import wording
from gradlint.report.parting import noise, optimizers, pairing, weights
from gradlint.report.parting.outcome import Parting, PartingKind, RunComparison
from gradlint.report.parting.pairing import WeightPair
from gradlint.report.parting.sizes import other_sizes
from gradlint.report.parting.step_pair import StepPair
from gradlint.report.parting.values import ValueComparison
from gradlint.report.trace.records import Trace


class _Search:
    def __init__(self, result: RunComparison, should_repeat: bool) -> None:
        self.result = result
        # The runs have had the same values so far, and should go on so, since rounding has had no gap to grow.
        self._are_identical = should_repeat
        # This has each weight as it was on the first step that had it.
        self._first: dict[str, WeightPair] = {}
        self._last_step: int | None = None
        # This is the largest gap so far in a gradient or in the weights' paths. An optimizer's state may hold as much.
        self._earlier_gap = 0.0
        self._has_drifted = False

    @property
    def _has_values(self) -> bool:
        return not (self.result.partings or self._has_drifted)

    @property
    def _is_like_chance(self) -> bool:
        return all(parting.is_like_chance for parting in self.result.partings)

    def _has_sizes(self, step: StepPair) -> bool:
        """Runs that chance has set apart soon have other sizes too, so only two steps are compared by size."""
        partings = self.result.partings
        return bool(partings) and self._is_like_chance and step.number <= partings[0].step + 1

    def add(self, parting: Parting | None) -> None:
        """Keeps one parting of each kind, and a second if the first was like chance and that one is not."""
        if parting is None:
            return
        earlier = [other for other in self.result.partings if other.kind is parting.kind]
        if not earlier or (all(other.is_like_chance for other in earlier) and not parting.is_like_chance):
            self.result.partings.append(parting)

    def compare_step(self, step: StepPair) -> None:
        self._compare_weights(step)
        if step.old.skipped == step.new.skipped:
            self.add(step.other_data())
        else:
            skipped = (
                f"A GradScaler skipped {step.old.skipped} of OLD's batches and {step.new.skipped} of NEW's, so the step"
                " has other data. To compare more, lower its `init_scale`."
            )
            self.add(Parting(PartingKind.OPTIMIZER, step.number, skipped, is_like_chance=True))
        self._compare_passes(step)
        message = optimizers.other_settings(step)
        if not message and (self._has_values or self._has_sizes(step)):
            message = optimizers.other_updates(step, self._earlier_gap, by_size=not self._has_values)
        self.add(Parting(PartingKind.OPTIMIZER, step.number, message) if message else None)
        self._last_step = step.number

    def _compare_weights(self, step: StepPair) -> None:
        if self._last_step is not None and self._is_like_chance:
            paths = weights.paths(step, self._first)
            were_identical = self._are_identical and self._has_values
            self.add(weights.parted_between(self._last_step, step.number, paths, were_identical))
            self._are_identical &= not paths.gap.distance
            self._earlier_gap = max(self._earlier_gap, paths.gap.distance)
        self._first = {pair.name: pair for pair in step.weights if pair.is_comparable} | self._first
        if (gap := weights.overall_gap(step)) is not None:
            self.result.weight_gaps.setdefault(step.number, gap)

    def _compare_passes(self, step: StepPair) -> None:
        # The values are compared in any case, since the plots show how a gap grows.
        values = ValueComparison(step, is_first=self._last_step is None)
        if not values.points:
            return
        self.result.points += values.points
        self.result.whole_steps.append(step.number)
        if self._has_values and self._last_step is not None and step.drift > noise.MOST_DRIFT:
            self._has_drifted = True
            self.result.note(
                f"by step {step.number:,}, the weights are too far apart to compare a step's values, as rounding alone"
                " leaves them in time. From there on, only the data, the settings and how far the weights move count"
            )
        if self._has_values:
            self.add(values.parting)
            if values.harmless:
                self.result.note(f"{values.harmless} differs, as padding may, with no effect on the loss or a gradient")
        if self._has_sizes(step):
            self.add(other_sizes(step))
        gradients = [point.gap for point in values.points if point.part == "weight gradient"]
        self._earlier_gap = max([self._earlier_gap, *gradients])
        self._are_identical &= not any(point.gap for point in values.points)


def _note_other_lengths(result: RunComparison, old: Trace, new: Trace, offset: int) -> None:
    ends = old.steps[-1].number, new.steps[-1].number
    if ends[0] != ends[1] and not offset:
        result.note(f"the last traced step is {ends[0]:,} in OLD and {ends[1]:,} in NEW")


def _note_unpaired(result: RunComparison, step: StepPair) -> None:
    for side, (run, own) in enumerate((("OLD", step.old), ("NEW", step.new))):
        if not own.optimizer:
            said = "no torch.optim optimizer was seen to step, so no weight's gradient or update can be compared"
            result.note(said, leaves_gap=True)
        unread = [weight.name for weight in own.weights if weight.has_gradient and not weight.gradient]
        if unread and own.passes:
            result.note(f"{run} has no trace of the gradients of {wording.listed(unread, 3)}", leaves_gap=True)
        paired = {pair[side].name for pair in step.weights if pair.is_comparable}
        if names := [weight.name for weight in own.weights if weight.group is not None and weight.name not in paired]:
            result.note(f"these weights of {run} have none to be compared with: {wording.listed(names, 3)}", True)


def compare_runs(old: Trace, new: Trace, should_repeat: bool) -> RunComparison:
    """`should_repeat` says that both ran with the same software and threads, on a device that repeats its results."""
    result = RunComparison()
    for run, trace in (("OLD", old), ("NEW", new)):
        if trace.note:
            result.note(f"in {run}, {trace.note}", leaves_gap=True)
    offset = pairing.step_offset(old, new) if old.steps and new.steps else 0
    if offset:
        late, early = ("NEW", "OLD") if offset > 0 else ("OLD", "NEW")
        result.note(f"{late} begins at {early}'s step {abs(offset) + 1:,}, and steps are numbered as in OLD")
    steps = [StepPair((old, new), *pair) for pair in pairing.step_pairs(old, new, offset)]
    search = _Search(result, should_repeat)
    for first in steps[:1]:
        if advice := weights.unaligned_resume(first):
            result.note(advice, leaves_gap=True)
            return result
        if parting := weights.other_models(first, old, new):
            return RunComparison(partings=[parting])
        _note_unpaired(result, first)
        search.add(weights.other_ties(first))
        search.add(weights.other_initial_weights(first, old, new))
    for step in steps:
        search.compare_step(step)
    if not result.points:
        advice = f": run {'OLD' if offset > 0 else 'NEW'} with --at {abs(offset) + 1}" if offset else ""
        result.note(f"the runs have no traced step in common{advice}", leaves_gap=True)
    elif not result.partings:
        _note_other_lengths(result, old, new, offset)
    return result
