"""Checks the float64 gradient against differences of the float64 forward.

On a CPU the reference shares code with what it judges, and a custom Function is its own reference anywhere, so
agreeing with it proves nothing about a wrong formula. One extra forward pass screens all inputs at once. Only a
suspicion pays for the rest: inputs jittered off their kinks, then central differences for each input.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from statistics import fmean

import torch
from torch import Tensor

from gradlint.call.replay import Named
from gradlint.oracle import limits
from gradlint.oracle.pieces import dot, norm_of_product, pieces, product
from gradlint.oracle.reference import Reference
from gradlint.oracle.run import Run, at_least_single, scattered, stream, wide_copies

_ROUNDOFF = 2.0**-50
_DIRECTIONS = 3
# One wrong layer spoils every gradient before it. This many are measured, and the rest are left unjudged.
_MOST_MEASURED = 4
# Inputs whose effects are within this factor share a screen.
_BAND = 100
# Values under minus this are masks, which must stay as they are.
_MASK = 1e30


@dataclass(frozen=True)
class Disagreement:
    """Estimates, from a few directions, of the gradient against the true derivative."""

    ratio: float | None
    error: float | None


@dataclass
class Differences:
    wrong: dict[str, Disagreement] = field(default_factory=dict)
    # Inputs that differences could neither convict nor clear, with the reason.
    unsure: dict[str, str] = field(default_factory=dict)


def _scale(values: Tensor) -> Tensor:
    """How far each element may move: about as far as the others, but never so far that a step changes its sign."""
    values = at_least_single(values)
    sizes = values.abs()
    low, high = map(float, torch.aminmax(sizes))
    if not high < _MASK:
        sizes = sizes.where((values > -_MASK) & values.isfinite(), 0.0)
        sizes.clamp_(max=torch.finfo(sizes.dtype).max / 2)  # leaves room for the longest length
    count = values.numel() if low > 0 else int(sizes.count_nonzero())
    rms = math.sqrt(dot(sizes, sizes) / count) if count else 1.0
    for (piece,) in pieces(sizes):
        torch.maximum(piece, (piece * limits.STRETCH).clamp_(max=rms / 4), out=piece)
    return sizes if low > 0 else sizes.masked_fill_(values == 0, rms)


class _Point:
    """The function near one set of inputs, reduced to a number by grad_output."""

    def __init__(self, reference: Reference, inputs: Named, run: Run, scales: Named) -> None:
        self.reference, self.inputs, self.run, self.scales = reference, inputs, run, scales
        self.generator = stream("directions")
        self.seeds = {name: seed for name, seed in reference.seeds.items() if name in run.outputs}
        self.gradients = {name: run.gradients[name].contiguous() for name in scales}
        # The norm of the gradient per unit of relative movement: what a random direction would find.
        self.sizes = {name: norm_of_product(self.gradients[name], scale) for name, scale in scales.items()}
        terms = [norm_of_product(run.outputs[name], seed) for name, seed in self.seeds.items()]
        self.roundoff = _ROUNDOFF * math.hypot(*terms, *self.sizes.values())

    def change(self, directions: Named, step: float) -> float:
        moved = wide_copies(self.inputs)
        for name, direction in directions.items():
            for values, along in pieces(moved[name], direction):
                values.add_(along, alpha=step)
        outputs = self.reference.forward(moved)
        return sum(
            dot(after - before, seed)
            for name, whole in self.seeds.items()
            for after, before, seed in pieces(outputs[name], self.run.outputs[name], whole)
        )

    def _lengths(self, name: str) -> Tensor:
        """About each element's scale, and never near zero, so that none goes unexamined."""
        scale = self.scales[name]
        return scattered(scale.shape, self.generator, lambda u: u.to(scale.dtype) + 0.5).mul_(scale)

    def agrees(self, names: list[str]) -> bool:
        """Inputs of like effect are screened together, since a large one would hide the error of a small one."""
        left = sorted(names, key=self.sizes.__getitem__, reverse=True)
        while left:
            alike = [name for name in left if self.sizes[name] >= self.sizes[left[0]] / _BAND]
            try:
                if not self._screen(alike):
                    return False
            except Exception:  # the step left the function's domain
                return False
            left = left[len(alike) :]
        return True

    def _screen(self, names: list[str]) -> bool:
        """A one-sided difference, uphill in every element, so that a small error in scale adds up."""
        directions, expected = {name: self._lengths(name) for name in names}, 0.0
        for name in names:
            for direction, gradient in pieces(directions[name], self.gradients[name]):
                expected += dot(gradient, direction.copysign_(gradient.to(direction.dtype)))
        tolerance = limits.SCREEN_TOLERANCE * self.sizes[names[-1]]
        # A weak input takes a longer step, to rise above the forward's roundoff.
        shortest, longest = limits.SCREEN_STEPS
        step = min(max(self.roundoff / tolerance, shortest), longest) if tolerance else longest
        tolerance += self.roundoff / step
        up = self.change(directions, step) / step
        if abs(up - expected) <= tolerance + 4 * step * abs(expected):
            return True
        # The other side takes out the curvature. What is left of it, or of kinks in a large network, is small.
        down = self.change(directions, -step) / step
        return abs((up - down) / 2 - expected) <= tolerance + min(abs(up + down), 64 * step * abs(expected))

    def _steps(self, name: str) -> list[float]:
        """Longer for a weak input, as in the screen."""
        resolved = limits.SCREEN_TOLERANCE * self.sizes[name] * limits.STEPS[1]
        most = limits.SCREEN_STEPS[1] / limits.STEPS[0]
        stretch = min(max(self.roundoff / resolved, 1.0), most) if resolved else most
        return [step * stretch for step in limits.STEPS]

    def central(self, name: str, direction: Tensor) -> tuple[float, float, float]:
        """The gradient along `direction`, the difference along it, and the difference's own error."""
        estimates, bends = [], []
        steps = self._steps(name)
        for step in steps:
            up, down = self.change({name: direction}, step), self.change({name: direction}, -step)
            estimates.append((up - down) / (2 * step))
            bends.append(abs(up + down) / (2 * step))
        own = abs(estimates[0] - estimates[1]) + bends[1] + self.roundoff / steps[1]
        return dot(self.gradients[name], direction), estimates[1], own

    def measure(self, name: str, found: Differences) -> None:
        size, shape = self.sizes[name], self.inputs[name].shape
        signs = (torch.randint(2, shape, generator=self.generator, device="cpu") * 2 - 1 for _ in range(_DIRECTIONS))
        trials = [self.central(name, self._lengths(name) * sign) for sign in signs]
        clear = [abs(got - true) > limits.PASS * own + limits.SCREEN_TOLERANCE * size for got, true, own in trials]
        if sum(clear) < 2:
            own = sorted(own for _, _, own in trials)[1]
            rough = own > limits.RESOLUTION * size + 2 * self.roundoff / self._steps(name)[1]
            # A function that is flat between jumps crosses some in a long step, and none in the shortest.
            if rough and (size or self.change({name: self._lengths(name)}, limits.SCREEN_STEPS[0])):
                found.unsure[name] = "its forward is too rough for differences to confirm the float64 gradient"
            return
        # A forward such as 1 + erf(x) is off by a rounding of 1, however small its result.
        absorbed = _ROUNDOFF * self.reference.seed_norm / limits.STEPS[0]
        if all(abs(got - true) < absorbed for got, true, _ in trials):
            found.unsure[name] = "it is too small for differences to confirm"
            return
        if not size:
            found.wrong[name] = Disagreement(0.0, 1.0)
            return
        # The true derivative's part along the gradient is one more difference. The trials estimate the rest of it.
        slopes = product(self.gradients[name], self.scales[name])
        got, true, _ = self.central(name, slopes.div_(slopes.abs().max()).mul_(self.scales[name]))
        share = true / got
        rest = math.sqrt(fmean((true - share * got) ** 2 for got, true, _ in trials)) / size
        norm, error = math.hypot(share, rest), math.hypot(1 - share, rest)
        if norm < limits.SCREEN_TOLERANCE:
            found.wrong[name] = Disagreement(None, None)
        else:
            found.wrong[name] = Disagreement(1 / norm, error / norm)


def _off_the_kinks(reference: Reference, scales: Named, jittered: list[str], found: Differences) -> list[str]:
    """Examines the inputs in `jittered`, once they are. Returns those that then have no gradient left to examine."""
    generator, inputs = stream("jitter"), dict(reference.values)
    for name in jittered:
        jitter = torch.rand(scales[name].shape, generator=generator, dtype=torch.float64, device="cpu").mul_(2).sub_(1)
        inputs[name] = torch.addcmul(inputs[name].double(), scales[name], jitter, value=limits.JITTER)
    mode = reference.mode(derivative=True)
    try:
        point = _Point(reference, inputs, reference.run(inputs, reference.seeds, mode), scales)
        suspects = [] if point.agrees(jittered) else [name for name in jittered if not point.agrees([name])]
        undefined = suspects and any(output.isnan().any() for output in point.run.outputs.values())
        for name in suspects:
            if undefined:
                found.unsure[name] = "its forward is NaN near these inputs, so differences cannot confirm it"
            elif mode.absorbed:
                found.unsure[name] = "a finite mask hides a whole row of scores, where differences see no slope"
            elif len(found.wrong) >= _MOST_MEASURED:
                found.unsure[name] = "it was left unmeasured after other gradients disagreed with the forward"
            else:
                point.measure(name, found)
    except Exception as error:
        reason = f"its forward raises {type(error).__name__} near these inputs, so differences cannot confirm it"
        found.unsure |= {name: reason for name in jittered if name not in found.wrong}
        return []
    return [name for name in jittered if not point.sizes[name] and name not in suspects]


def _examine(reference: Reference) -> Differences:
    found, inputs = Differences(), reference.values
    scales = {name: _scale(inputs[name]) for name in reference.differentiated if inputs[name].numel()}
    exact = reference.exact
    for name in scales.keys() & reference.overlapping:
        found.unsure[name] = "the function depends on its stride of 0, so differences cannot confirm it"
        del scales[name]
    point = _Point(reference, inputs, exact, scales)
    if scales and not point.agrees(list(scales)):
        for name in _off_the_kinks(reference, scales, list(scales), found):
            # Jitter in another input, such as a label that must be exactly 1, switched this gradient off.
            if point.sizes[name]:
                _off_the_kinks(reference, scales, [name], found)
    return found


def differences(reference: Reference) -> Differences:
    if reference.independent or not reference.derivative:
        return Differences()
    if Differences not in reference.memo:
        reference.memo[Differences] = _examine(reference)
    return reference.memo[Differences]
