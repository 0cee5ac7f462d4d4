"""Differences of the float64 forward near one point, along directions that move every element of an input."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import torch
from torch import Tensor

from gradlint.call.call import Run
from gradlint.call.replay import Named
from gradlint.call.tensors import at_least_single, generator_for, random_signs, tiled_random, wide_copies
from gradlint.oracle import constants
from gradlint.oracle.chunks import chunks, dot, norm_of_product, product
from gradlint.oracle.reference.conventions import BaseRun, WithConventions
from gradlint.oracle.reference.runs import Reference

# Steps are shares of each element's scale. A weak input takes a longer one, to rise above the forward's roundoff.
_SHORTEST_STEP, _CENTRAL_STEP, _LONGEST_STEP = 2.0**-26, 1e-7, 2.0**-12
_BETWEEN_JUMPS = 2.0**-36
# The steps for a forward that works in float32 out of sight, in native code.
_COARSE_STEPS = (2.0**-10, 2.0**-3)
_JITTER = 1e-3
# An element on a kink has two sides if its own side decides its slope at this many other points, each this much nearer.
_NEIGHBOURS, _NEIGHBOUR_FACTOR = 12, 1e-6
# An element's scale is at most this many times its size.
_STRETCH = 256.0
_DIRECTIONS = 3
# The roundoff of a forward, as a share of its outputs.
_FINE_ROUNDOFF, _COARSE_ROUNDOFF = 2.0**-50, 2.0**-23
# A gradient agrees with a difference that is within this share of it.
TOLERANCE = 1e-5


def scale_of(values: Tensor) -> Tensor:
    """Returns how far each element may move: about as far as the others, but so that no step changes its sign."""
    values = at_least_single(values)
    sizes = values.abs()
    low, high = torch.stack(torch.aminmax(sizes)).tolist()
    if not high < -constants.MASK:
        is_mask = values <= min(constants.MASK, -_STRETCH * float(values.nan_to_num(0.0, 0.0, 0.0).max()))
        # The clamp leaves room for the longest direction.
        sizes = sizes.where(values.isfinite() & ~is_mask, 0.0).clamp_(max=torch.finfo(sizes.dtype).max / 2)
    count = values.numel() if low > 0 else int(sizes.count_nonzero())
    rms = math.sqrt(dot(sizes, sizes) / count) if count else 1.0
    for (chunk,) in chunks(sizes):
        torch.maximum(chunk, (chunk * _STRETCH).clamp_(max=rms / 4), out=chunk)
    return sizes if low > 0 else sizes.masked_fill_(values == 0, rms)


def _away_from_zero(uniform: Tensor) -> Tensor:
    """Returns numbers of either sign with sizes from 0.5 to 1, so that no jittered element stays close to its kink."""
    return uniform.double().where(uniform >= 0.5, uniform.double() - 1)


@dataclass(frozen=True)
class Slopes:
    """The slopes along a few directions: as the gradient claims them, and as central differences measure them."""

    claimed: list[float]
    measured: list[float]
    # The differences' own error along each direction, and the part of it that is the forward's roundoff.
    errors: list[float]
    roundoff: float

    @property
    def gaps(self) -> list[float]:
        return [abs(claimed - measured) for claimed, measured in zip(self.claimed, self.measured, strict=True)]

    @property
    def gap(self) -> float:
        return math.sqrt(fmean(gap**2 for gap in self.gaps))


class Point:
    """The function near one set of inputs, reduced to one number by grad_output."""

    def __init__(self, reference: Reference, inputs: Named, run: Run, scales: Named, with_conventions: bool) -> None:
        self.reference, self.inputs, self.run, self.scales = reference, inputs, run, scales
        self.with_conventions = with_conventions
        self._options: dict[str, object] = {}
        self._keeps_ties = False
        self._grad_outputs = {name: tensor for name, tensor in reference.grad_outputs.items() if name in run.outputs}
        self._gradients = {name: run.gradients[name].contiguous() for name in scales}
        # The norm of each gradient per unit of relative movement, which is the slope along a random direction.
        self.sizes = {name: norm_of_product(self._gradients[name], scale) for name, scale in scales.items()}
        terms = [norm_of_product(run.outputs[name], tensor) for name, tensor in self._grad_outputs.items()]
        self._magnitude = math.hypot(*terms, *self.sizes.values())

    @cached_property
    def base(self) -> BaseRun:
        base = BaseRun()
        self.reference.forward(self.reference.mode(WithConventions, base=base, is_base=True), wide_copies(self.inputs))
        return base

    @property
    def is_finite(self) -> bool:
        """Whether all the outputs that count are finite. The others have a gradient, but no difference."""
        outputs = self.run.outputs
        return all(outputs[name][tensor != 0].isfinite().all() for name, tensor in self._grad_outputs.items())

    def assuming(self, *, frozen: Collection[str] = (), straight_through: bool = False) -> Point:
        """Returns the same point of a forward with conventions, and with these options of `WithConventions`."""
        other = copy(self)
        other.with_conventions, other.base = True, self.base
        other._options = {"frozen": frozen, "straight_through": straight_through}
        return other

    def jittered(self, names: list[str], factor: float, draw: int = 0) -> Point:
        """Returns a point nearby, with these inputs moved off any kink that they lie on."""
        generator, inputs = generator_for(f"jitter {draw}" if draw else "jitter"), dict(self.inputs)
        for name in names:
            jitter = tiled_random(inputs[name], generator, _away_from_zero)
            inputs[name] = torch.addcmul(inputs[name].double(), self.scales[name], jitter, value=factor * _JITTER)
        run = self.reference.run(self.reference.mode(), wide_copies(inputs))
        return Point(self.reference, inputs, run, self.scales, self.with_conventions)

    def where_neighbours_agree(self, name: str, one: Point, other: Point) -> Point | None:
        """Returns this point, moving only the elements whose gradient is the same at both neighbours and not here."""
        here, first, second = (point._gradients[name] for point in (self, one, other))
        jump = (here - (first + second) / 2).abs_()
        chosen = (jump > 100 * (first - second).abs_()) & (jump > 0.01 * first.abs())
        if not (chosen.any() and self._is_apart(name, chosen)):
            return None
        scales = {name: self.scales[name] * chosen}
        return Point(self.reference, self.inputs, self.run, scales, self.with_conventions).assuming()

    def _is_apart(self, name: str, chosen: Tensor) -> bool:
        """Returns whether moving these elements has the same effect whether or not the others move too.

        A median does not depend on any one of many equal values alone, and yet one of them rightly has the gradient.
        """
        step = self._step(self.sizes[name], _CENTRAL_STEP)
        tolerance = TOLERANCE * self.sizes[name] + 4 * _FINE_ROUNDOFF * self._magnitude / step
        for direction in self._random_directions(name):
            own, rest = direction * chosen, direction * ~chosen
            of_rest = self._slope({name: rest}, step)
            for signed in (own, -own):
                together = self._slope({name: signed + rest}, step)
                if not abs(together - of_rest - self._slope({name: signed}, step)) <= tolerance:
                    return False
        return True

    def beyond_both_sides(self, name: str, one: Point, other: Point) -> tuple[Tensor, Tensor] | None:
        """Returns the gradient and the nearest sound one, if an element on a kink has a slope that neither side has.

        A sound slope lies among those of the two sides, their sum, and zero, which is what autograd makes of a function
        that is put together from one-sided pieces. That holds only where each element on a kink has two sides of
        its own. Among ties, as in a max pool after a ReLU, an element's slope depends on where the others move.
        """
        here, first, second = (point._gradients[name] for point in (self, one, other))
        sound = torch.stack([first, second, first + second, torch.zeros_like(first)])
        nearest, width = here.clamp(sound.amin(0), sound.amax(0)), (first - second).abs_()
        on_kink = width > sound.abs().amax(0) / 8
        chosen = on_kink & ((here - nearest).abs_() > width / 4)
        if not chosen.any():
            return None
        first_is_above = one.inputs[name] > self.inputs[name]
        for draw in range(1, 1 + _NEIGHBOURS):
            third = self.jittered([name], _NEIGHBOUR_FACTOR, draw)
            of_its_side = first.where((third.inputs[name] > self.inputs[name]) == first_is_above, second)
            slope = third._gradients[name]
            # An element that is only near a kink keeps its slope over so short a way.
            is_only_near = ~chosen & ((slope - here).abs_() < width / 16)
            if (on_kink & ~is_only_near & ((slope - of_its_side).abs_() >= width / 16)).any():
                return None
        return here, nearest.where(chosen, here)

    def _slope(self, directions: Named, step: float) -> float:
        """Returns a one-sided difference, which is NaN if the step leaves the function's domain."""
        moved, reference = wide_copies(self.inputs), self.reference
        for name, direction in directions.items():
            for values, along in chunks(moved[name], direction):
                values.add_(along, alpha=step)
        if self.with_conventions:
            mode = reference.mode(WithConventions, base=self.base, is_base=False, **self._options)
        else:
            mode = reference.mode()
        try:
            outputs = reference.forward(mode, moved)
            change = 0.0
            for name, whole in self._grad_outputs.items():
                for after, before, grad_output in chunks(outputs[name], self.run.outputs[name], whole):
                    part = float((after - before) @ grad_output.double())
                    if not math.isfinite(part):
                        part = float((after - before).where(before.isfinite(), 0.0) @ grad_output.double())
                    change += part
        except Exception:
            return math.nan
        return change / step

    def _lengths(self, name: str, generator: torch.Generator) -> Tensor:
        """Draws a length for each element: about its scale, and never near zero, so that none goes unexamined."""
        scale = self.scales[name]
        return tiled_random(scale, generator, lambda uniform: uniform.to(scale.dtype) + 0.5).mul_(scale)

    def _uphill(self, names: list[str]) -> tuple[Named, float]:
        """Returns a direction along which a small error of scale adds up, and the slope that the gradient claims."""
        generator = generator_for("uphill")
        directions, claimed = {name: self._lengths(name, generator) for name in names}, 0.0
        for name in names:
            for direction, gradient in chunks(directions[name], self._gradients[name]):
                claimed += dot(gradient, direction.copysign_(gradient.to(direction.dtype)))
        return directions, claimed

    def _step(self, size: float, shortest: float) -> float:
        resolving = _FINE_ROUNDOFF * self._magnitude / (TOLERANCE * size) if size else math.inf
        return min(max(resolving, shortest), _LONGEST_STEP)

    def agrees(self, names: list[str]) -> bool:
        """Screens these inputs together, with one more forward pass, or two where the first leaves doubt."""
        directions, claimed = self._uphill(names)
        size = min(self.sizes[name] for name in names)
        step = self._step(size, _SHORTEST_STEP)
        tolerance = TOLERANCE * size + _FINE_ROUNDOFF * self._magnitude / step
        one_sided = tolerance + 4 * step * abs(claimed)
        if abs((up := self._slope(directions, step)) - claimed) <= one_sided:
            return True
        # A kink may lie on one side alone.
        if abs((down := self._slope(directions, -step)) - claimed) <= one_sided:
            return True
        # The two sides together take out the curvature. What is left of it is small.
        return abs((up + down) / 2 - claimed) <= tolerance + min(abs(up - down), 64 * step * abs(claimed))

    def is_flat(self, name: str) -> bool:
        """Returns whether nothing changes over a step that is too short to meet a jump."""
        return not self._slope(self._uphill([name])[0], _BETWEEN_JUMPS)

    def share_confirmed(self, name: str) -> tuple[float, float]:
        """Returns the measured slope over the claimed one, and its roundoff, at a step too short to meet a jump."""
        (directions, claimed), step = self._uphill([name]), _BETWEEN_JUMPS
        return self._slope(directions, step) / claimed, _FINE_ROUNDOFF * self._magnitude / step / claimed

    def _central(self, name: str, directions: list[Tensor], coarse: bool) -> Slopes:
        size, roundoff = self.sizes[name], (_COARSE_ROUNDOFF if coarse else _FINE_ROUNDOFF) * self._magnitude
        if coarse:
            step = min(max(1e4 * roundoff / size if size else 0.0, _COARSE_STEPS[0]), _COARSE_STEPS[1])
        else:
            step = self._step(size, _CENTRAL_STEP)
        measured, errors = [], []
        for direction in directions:
            steps = (step, -step, (2 if coarse else 10) * step, -(2 if coarse else 10) * step)
            up, down, far_up, far_down = (self._slope({name: direction}, each) for each in steps)
            measured.append((up + down) / 2)
            # Over a short step the two sides differ only at a kink. Over a long one, curvature parts them too.
            kink = 0.0 if coarse else abs(up - down) / 2
            errors.append(abs(measured[-1] - (far_up + far_down) / 2) + kink + roundoff / step)
        claimed = [dot(self._gradients[name], direction) for direction in directions]
        return Slopes(claimed, measured, errors, roundoff / step)

    def _random_directions(self, name: str) -> list[Tensor]:
        generator, like = generator_for("directions"), self.inputs[name]
        if self._keeps_ties:
            values, positions = like.unique(return_inverse=True)
            draws = (tiled_random(values, generator, _away_from_zero) for _ in range(_DIRECTIONS))
            return [draw[positions].mul_(self.scales[name]) for draw in draws]
        return [self._lengths(name, generator).mul_(random_signs(like, generator)) for _ in range(_DIRECTIONS)]

    def slopes(self, name: str, *, coarse: bool = False) -> Slopes:
        return self._central(name, self._random_directions(name), coarse)

    def keeping_ties(self) -> Point:
        """Returns the same point, whose random directions move equal values equally."""
        other = copy(self)
        other._keeps_ties = True
        return other

    def is_smooth(self, name: str, slopes: Slopes) -> bool:
        """Returns whether both sides agree far more closely than the gradient does, and the slopes add up.

        The median of three equal values has the same slope on both sides, but not one that is linear in the direction.
        """
        limit = slopes.gap / 100 + 4 * slopes.roundoff
        if not all(error <= limit for error in slopes.errors):
            return False
        directions, step = self._random_directions(name), self._step(self.sizes[name], _CENTRAL_STEP)
        for (one, other), sign in itertools.product(itertools.combinations(range(_DIRECTIONS), 2), (1, -1)):
            along_both = self._slope({name: directions[one].double() + sign * directions[other]}, step)
            if not abs(along_both - slopes.measured[one] - sign * slopes.measured[other]) <= 4 * limit:
                return False
        return True

    def share_along_gradient(self, name: str, *, coarse: bool) -> float:
        """Returns the least-squares factor from the gradient to the true derivative."""
        direction = product(self._gradients[name], self.scales[name])
        along = self._central(name, [direction.div_(direction.abs().max()).mul_(self.scales[name])], coarse)
        return along.measured[0] / along.claimed[0]
