"""Goes through the steps that two runs have both traced, in order, and collects the places where they part."""

from __future__ import annotations

import math

from gradlint.report import wording
from gradlint.report.parting import gaps, noise, optimizers, pairing, sentences
from gradlint.report.parting.outcome import Parting, PartingKind, RunComparison
from gradlint.report.parting.pairing import WeightPair
from gradlint.report.parting.passes import Passes
from gradlint.report.trace.records import Step, Trace

# Two draws from one initializer have sizes this close.
_LIKE_INITIALIZATION = 0.2


class _Search:
    def __init__(self, old: Trace, new: Trace, should_repeat: bool) -> None:
        self.traces, self.result = (old, new), RunComparison()
        # The runs have had the same values so far, on the same machine, so rounding has had no gap to grow.
        self._is_identical = should_repeat
        # This has each weight as it was on the first step that was compared, and `_last_step` is the latest step.
        self._first: dict[str, WeightPair] = {}
        self._last_step: int | None = None
        # This is the largest gap of a gradient so far.
        self._gradient_gap = 0.0
        self._has_drifted = False

    @property
    def _has_values(self) -> bool:
        return not self.result.partings

    @property
    def _has_sizes(self) -> bool:
        return all(parting.is_like_chance for parting in self.result.partings)

    def _add(self, parting: Parting | None) -> None:
        """Keeps one parting of each kind, or a second if the first was like chance and this one is not."""
        earlier = [other for other in self.result.partings if parting and other.kind is parting.kind]
        if parting and (not earlier or (all(e.is_like_chance for e in earlier) and not parting.is_like_chance)):
            self.result.partings.append(parting)

    def _initial_weights(self, step: int, old: Step, new: Step, pairs: list[WeightPair]) -> Parting | None:
        found = {}
        for pair in pairs:
            if pair.old.value.shape != pair.new.value.shape and self.traces[0].world_size == self.traces[1].world_size:
                message = f"{pair.name} has the shape {pair.old.value.shape} in OLD and {pair.new.value.shape} in NEW."
                return Parting(PartingKind.INITIAL_WEIGHTS, step, message)
            if pair.is_comparable:
                gap = gaps.gap(gaps.whole(pair.old.value), gaps.whole(pair.new.value))
                allowed = noise.Noise(pair.roundoff).allowed()
                if gap.distance > allowed:
                    found[pair] = gap, allowed
        if not found:
            return None
        resized = [
            pair
            for pair, (gap, _) in found.items()
            if gap.size_change > _LIKE_INITIALIZATION + noise.HEAVIEST_ELEMENT / 2 / math.sqrt(pair.elements or 1)
        ]
        first = (resized or list(found))[0]
        message = f"{first.name} {sentences.how(*found[first])}."
        if len(found) > 1:
            message += f" In all, {len(found):,} of {len(pairs):,} weights and buffers differ."
        if self.traces[0].seed != self.traces[1].seed:
            message += " The runs have other seeds: give both the same `torch.manual_seed`."
        module = first.module or None
        return Parting(PartingKind.INITIAL_WEIGHTS, step, message, module, is_like_chance=not resized)

    @staticmethod
    def unaligned_resume(old: Step, new: Step) -> Parting | None:
        """Returns a parting if one run begins with an optimizer that has come further, and with other weights."""
        counts = [max((weight.state_steps or 0 for weight in step.weights), default=0) for step in (old, new)]
        if counts[0] == counts[1] or pairing.largest_gap(old, new) <= 1:
            return None
        resumed, other = ("OLD", "NEW") if counts[0] > counts[1] else ("NEW", "OLD")
        message = (
            f"{resumed} was resumed after step {max(counts):g}, and its weights are those of no traced step of {other}."
            f" To compare from there, run {other} with --at {max(counts) - min(counts) + 1:g}."
        )
        return Parting(PartingKind.INITIAL_WEIGHTS, old.number, message)

    @staticmethod
    def _ties(step: int, pairs: list[WeightPair]) -> Parting | None:
        for side, (tied, untied) in enumerate((("OLD", "NEW"), ("NEW", "OLD"))):
            partners: dict[str, str] = {}
            for pair in pairs:
                name, partner = pair[side].name, pair[1 - side].name
                if partners.setdefault(name, partner) != partner and pair.is_trained:
                    message = f"{partners[name]} and {partner} are one tensor in {tied}, and two in {untied}."
                    return Parting(PartingKind.INITIAL_WEIGHTS, step, message)
        return None

    def _drift(self, step: int, trained: list[WeightPair]) -> tuple[Parting | None, float]:
        """Compares the ways that the weights have come. Also returns their gap, over the length of that way."""
        pairs = [(self._first[pair.name], pair) for pair in trained if pair.name in self._first and pair.is_comparable]
        broken = [any(pair[side].value.norm is None for _, pair in pairs) for side in (0, 1)]
        ways = [
            optimizers.joined(gaps.difference(gaps.whole(first[side].value), gaps.whole(now[side].value)) for first, now in pairs)
            for side in (0, 1)
        ]
        found = gaps.gap(*ways)
        rounding = 2 * math.hypot(*(optimizers.rounding_of(pair) for _, pair in pairs))
        since = f"By step {step}"
        if broken[0] != broken[1]:
            said = f"{since}, the weights are no longer finite in {'OLD' if broken[0] else 'NEW'}."
        elif broken[0] or gaps.difference(*ways).norm <= rounding:
            return None, found.distance
        elif noise.size_factor(found) > noise.SIZE_FACTOR:
            said = f"{since}, the weights have moved {found.ratio:.3g} times as far in NEW."
        elif self._is_identical and self._has_values:
            said = f"The runs were identical until then, and by step {step} their weights differ."
        else:
            return None, found.distance
        last = self._last_step or step
        middle = (last + step + 1) // 2
        advice = f"It began on a step from {last} to {step - 1}: run both again with --at for some of them, such as {middle}."
        return Parting(PartingKind.BETWEEN_STEPS, step, f"{said} {advice}" if step > last + 1 else said), found.distance

    def compare_step(self, old: Step, new: Step) -> None:
        step, pairs = old.number, pairing.weight_pairs(old, new)
        trained = [pair for pair in pairs if pair.is_trained]
        drift = 0.0
        if self._last_step is None:
            self._add(self._ties(step, pairs))
            self._add(self._initial_weights(step, old, new, pairs))
        elif self._has_sizes:
            parting, drift = self._drift(step, trained)
            self._add(parting)
            self._is_identical &= not drift
        self._note_weights(step, old, new, pairs)
        if old.skipped != new.skipped:
            message = (
                f"A GradScaler skipped {old.skipped} of OLD's batches and {new.skipped} of NEW's, so the step has other"
                " data. To compare more, lower its `init_scale`."
            )
            self._add(Parting(PartingKind.OPTIMIZER, step, message, is_like_chance=True))
        self._compare_passes(Passes(self.traces, old, new, pairs), old.skipped == new.skipped)
        said = optimizers.other_settings(old, new, pairs)
        is_near = step <= self.result.partings[0].step + 1 if self.result.partings else not self._has_drifted
        if not said and self._has_sizes and is_near:
            level = max(self._gradient_gap, drift)
            said = optimizers.other_updates(old, new, trained, level, by_size=not self._has_values)
        self._add(Parting(PartingKind.OPTIMIZER, step, said) if said else None)
        self._last_step = step

    def _compare_passes(self, passes: Passes, has_same_batch: bool) -> None:
        result, first_point = self.result, len(self.result.points)
        self._add(passes.compare_data() if has_same_batch else None)
        # The values are compared in any case, since the plot shows how a gap grows.
        is_first = self._last_step is None
        is_judged = self._has_values and (is_first or passes.drift <= noise.MOST_DRIFT)
        parting = passes.compare_values(result if is_judged else RunComparison(points=result.points), is_first)
        points = result.points[first_point:]
        if points:
            result.whole_steps.append(passes.step)
        if is_judged:
            self._add(parting)
        elif points and self._has_values and not self._has_drifted:
            result.note(
                f"by step {passes.step}, the weights are too far apart to compare a step's values, which rounding"
                " alone can bring about. From there on, only the data, the settings and how far the weights moved count"
            )
            self._has_drifted = True
        # Runs that chance has set apart soon have other sizes too, so only their first steps are compared by size.
        if points and result.partings and self._has_sizes and passes.step <= result.partings[0].step + 1:
            self._add(passes.compare_sizes())
        gradients = [point.gap for point in points if point.part == "weight gradient"]
        self._gradient_gap = max([self._gradient_gap, *gradients])
        self._is_identical &= not any(point.gap for point in points)

    def _note_weights(self, step: int, old: Step, new: Step, pairs: list[WeightPair]) -> None:
        compared = [pair for pair in pairs if pair.is_comparable]
        for pair in compared:
            self._first.setdefault(pair.name, pair)
        if trained := [pair for pair in compared if pair.is_trained]:
            both = [optimizers.joined(gaps.whole(pair[side].value) for pair in trained) for side in (0, 1)]
            self.result.weight_gaps.setdefault(step, gaps.gap(*both).distance)
        if self._last_step is not None:
            return
        for side, (run, own) in enumerate((("OLD", old), ("NEW", new))):
            paired = {pair[side].name for pair in compared}
            if names := [weight.name for weight in own.weights if weight.group is not None and weight.name not in paired]:
                self.result.note(f"these weights of {run} have no counterpart to compare: {wording.listed(names, 3)}", leaves_gap=True)


def compare_runs(old: Trace, new: Trace, should_repeat: bool) -> RunComparison:
    """`should_repeat` says that both ran with the same software and threads, on a device that repeats its results."""
    search = _Search(old, new, should_repeat)
    for run, trace in (("OLD", old), ("NEW", new)):
        if trace.note:
            search.result.note(f"in {run}, {trace.note}", leaves_gap=True)
    offset = pairing.step_offset(old, new) if old.steps and new.steps else 0
    if offset:
        late, early = ("NEW", "OLD") if offset > 0 else ("OLD", "NEW")
        search.result.note(f"{late} begins at {early}'s step {abs(offset) + 1}, and steps are numbered as in OLD")
    pairs = pairing.step_pairs(old, new, offset)
    if pairs and (parting := search.unaligned_resume(*pairs[0])):
        return RunComparison(partings=[parting])
    for steps in pairs:
        search.compare_step(*steps)
    if not search.result.points:
        search.result.note("the runs have no traced step in common", leaves_gap=True)
    return search.result
