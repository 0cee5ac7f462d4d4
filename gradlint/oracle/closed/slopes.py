"""Slopes of a call's real forward near one point, next to those that its gradients claim.

For a direction d, the forward gives <grad_output, f(x + d) - f(x - d)>, and the gradient claims
<gradient, (x + d) - (x - d)>. Each is taken at two step sizes. What parts the two sizes is the noise of the
measurement, whether it comes from rounding, curvature or kinks, so nothing need be known about the kernel.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from statistics import fmean

import torch
from torch import Tensor
from torch.linalg import vector_norm

from gradlint.call.call import Call, Run
from gradlint.call.replay import Named
from gradlint.call.tensors import at_least_single, generator_for, overlaps, strided_copy
from gradlint.oracle import constants
from gradlint.oracle.chunks import chunks
from gradlint.oracle.reference.differences import scale_of

# A step must be this many unit roundoffs to survive rounding. A shorter one moves only some elements, by this much.
_SHORTEST = 4
# The factors of a direction repeat after this prime count, since drawing more on the host is slow. It differs from
# that of a drawn grad_output, with which it would otherwise line up.
_PERIOD = 65_537
# The steps of one direction, as multiples of the shorter.
_MULTIPLES = (1, -1, 2, -2)


def norm(tensor: Tensor) -> float:
    """Returns the norm of the finite elements. Some devices have no float64, so it is scaled to stay in range."""
    finite = at_least_single(tensor).nan_to_num(0.0, 0.0, 0.0)
    peak = float(finite.abs().max()) if finite.numel() else 0.0
    return peak * float(vector_norm(finite.div_(peak))) if peak else 0.0


def norm_of_product(left: Tensor, right: Tensor) -> float:
    return math.hypot(*(norm(at_least_single(ours) * theirs) for ours, theirs in chunks(left, right)))


def rms(values: Iterable[float]) -> float:
    return math.sqrt(fmean(value * value for value in values))


def unit_of(call: Call, run: Run) -> float:
    """Returns the unit roundoff of the coarsest dtype on the gradients' path, or of a declared precision."""
    dtypes = [tensor.dtype for tensor in (*(run.gradients or run.outputs).values(), *run.grad_outputs.values())]
    unit = constants.roundoff(constants.coarsest([*dtypes, call.autocast or torch.float64]))
    return max(unit, call.precision.unit if call.precision else 0.0)


def _rounding(after: Tensor, before: Tensor, grad_output: Tensor) -> float:
    """Returns what rounding an output adds to a difference. Elements that did not change add nothing.

    If none did, the output may be too coarse to show the change, so all count.
    """
    parts = chunks(after, before, grad_output)
    terms = math.hypot(*(norm_of_product(new.where(new != old, 0.0), weight) for new, old, weight in parts))
    return constants.ROUNDING * constants.roundoff(after.dtype) * (terms or norm_of_product(after, grad_output))


def _row_sums(weights: Tensor, after: Tensor, before: Tensor, rows: int) -> Tensor:
    """Returns the sum of `weights * (after - before)` over each of `rows` equal parts, in float64 on the host."""
    sums = []
    for weight, new, old in chunks(weights, after, before, width=weights.numel() // rows if rows > 1 else 0):
        terms = (at_least_single(new) - old).mul_(weight)
        part = terms.sum(-1)
        if not part.isfinite().all():  # A mask, or an output that takes no part, may be infinite by design.
            part = terms.where(old.isfinite() & (weight != 0), 0.0).sum(-1)
        sums.append(part.cpu().double().reshape(-1))
    return torch.cat(sums) if rows > 1 else torch.cat(sums).sum(0, keepdim=True)


@dataclass(frozen=True)
class Directions:
    """A family of random directions, which move these inputs together."""

    names: tuple[str, ...]
    # Each element moves the way that its gradient points, so that a wrong scale adds up. Otherwise signs are random.
    uphill: bool = False
    # Only the elements where this is true are moved. It is for a single input, and broadcasts to its shape.
    where: Tensor | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Slopes:
    """The slopes along some directions of one family, for each unit of step."""

    step: float
    claimed: list[float]
    # The measured slope less the claimed one, extrapolated to a step of zero.
    gaps: list[float]
    noise: float
    # The part of the noise that the rounding of the outputs alone makes.
    rounding: float
    # The part of the gap between the two sides that curvature does not explain. It is large on a kink.
    kink: float
    # For each row, its root mean square gap over its noise, as if each row of the outputs came from that row alone.
    row_excess: Tensor | None = None

    @property
    def gap(self) -> float:
        return rms(self.gaps)

    @property
    def is_rough(self) -> bool:
        """Whether the noise is more than the rounding of the outputs can explain."""
        return self.noise > constants.PASS * self.rounding

    @property
    def measured(self) -> list[float]:
        return [claim + gap for claim, gap in zip(self.claimed, self.gaps, strict=True)]

    def claiming(self, claimed: list[float]) -> Slopes:
        """Returns the same measurements, held against other claims."""
        gaps = [measured - claim for measured, claim in zip(self.measured, claimed, strict=True)]
        return replace(self, claimed=claimed, gaps=gaps)


def _generator(family: Directions, purpose: str) -> torch.Generator:
    return generator_for(f"{purpose} {family.names}")


class Point:
    """A call's forward near its inputs, reduced to one number by grad_output. Every tensor is on its real device."""

    def __init__(self, call: Call, outputs: Named, grad_outputs: Named, gradients: Named) -> None:
        self.call, self.outputs, self.gradients = call, outputs, gradients
        self.grad_outputs = {name: tensor for name, tensor in grad_outputs.items() if tensor.numel()}
        self.forwards = 0
        # Only the latest is kept.
        self._scales: Named = {}
        self.unit = unit_of(call, Run(outputs, gradients, grad_outputs))
        terms = {name: norm_of_product(outputs[name], tensor) for name, tensor in self.grad_outputs.items()}
        self.magnitude = math.hypot(*terms.values())

    def _scale(self, name: str) -> Tensor:
        """Returns how far each element may move. Steps are rounded anyway, so bfloat16 is enough, and saves memory."""
        if name not in self._scales:
            values = self.call.inputs[name].detach()
            scale = torch.empty(values.shape, dtype=torch.bfloat16, device=values.device)
            for part, of_values in chunks(scale, values):
                part.copy_(scale_of(of_values))
            self._scales = {name: scale}
        return self._scales[name]

    def size(self, name: str) -> float:
        """Returns the slope that a gradient claims along a typical random direction."""
        return norm_of_product(self.gradients[name], self._scale(name))

    def shortest_step(self, family: Directions) -> float:
        """Returns the shortest step that moves every element of these inputs."""
        return _SHORTEST * max(constants.roundoff(self.call.inputs[name].dtype) for name in family.names)

    def _direction(self, name: str, family: Directions, step: float, generator: torch.Generator) -> Tensor:
        values = self.call.inputs[name].detach()
        direction = self._scale(name).clone()
        uniform = torch.rand(3, min(values.numel(), _PERIOD), generator=generator, device="cpu")
        factors = uniform[0] + 0.5
        if not family.uphill:
            factors *= (uniform[1] < 0.5) * 2.0 - 1
        shortest = _SHORTEST * constants.roundoff(values.dtype)
        if step < shortest:
            factors *= (uniform[2] < step / shortest) * (shortest / step)
        factors = factors.to(values.device, direction.dtype)
        for part in direction.view(-1).split(_PERIOD * 64):
            whole = len(part) // len(factors) * len(factors)
            part[:whole].view(-1, len(factors)).mul_(factors)
            part[whole:].mul_(factors[: len(part) - whole])
        if family.uphill:
            for part, gradient in chunks(direction, self.gradients[name]):
                part.mul_(gradient.sign())
        if family.where is not None:
            direction.mul_(family.where)
        if overlaps(values):  # Elements that share memory can only move together.
            direction = strided_copy(direction, values)
        return direction.mul_(step)

    def moved(self, directions: Mapping[str, Tensor], multiple: float) -> Named:
        """Returns these inputs after a step, rounded to their dtypes, with their strides."""
        moved = {}
        for name, direction in directions.items():
            values = self.call.inputs[name].detach()
            rounded = torch.empty(values.shape, dtype=values.dtype, device=values.device)
            for part, start, along in chunks(rounded, values, direction):
                part.copy_(torch.add(start, along, alpha=multiple))
            is_laid_out = rounded.stride() == values.stride() and not values.storage_offset()
            moved[name] = rounded if is_laid_out else strided_copy(rounded, values)
        return moved

    def claimed_by_new_runs(self, family: Directions, step: float, count: int, purpose: str) -> list[list[float]]:
        """Returns the slopes that new backward passes claim a step back, at the point itself, and a step on.

        Each of the three lists is for the directions that `slopes` takes with the same arguments.
        """
        generator, claims = _generator(family, purpose), []

        def gradients_at(moved: Named) -> Named:
            inputs = self.call.inputs | {name: tensor.requires_grad_() for name, tensor in moved.items()}
            gradients = replace(self.call, inputs=inputs).run().gradients
            return {name: gradients[name].detach() for name in family.names}

        here = gradients_at({})
        for _ in range(count):
            directions = {name: self._direction(name, family, step, generator) for name in family.names}
            back, on = self.moved(directions, -1), self.moved(directions, 1)
            along = [gradients_at(self.moved(directions, -1)), here, gradients_at(self.moved(directions, 1))]
            changes = [sum(float(_row_sums(each[name], on[name], back[name], 1)) for name in on) for each in along]
            claims.append([change / (2 * step) for change in changes])
        return [list(at_one_place) for at_one_place in zip(*claims, strict=True)]

    def rows(self, family: Directions) -> int:
        """Returns the size of the leading dimensions that a single input shares with every output, or else 1."""
        if len(family.names) > 1 or family.where is not None or family.uphill:
            return 1
        shape = self.call.inputs[family.names[0]].shape[:-1]
        while any(tensor.shape[: len(shape)] != shape for tensor in self.grad_outputs.values()):
            shape = shape[:-1]
        return math.prod(shape)

    def _changes(self, directions: Named, multiple: int, rows: int) -> tuple[Tensor, Tensor, float]:
        """Returns the measured and the claimed change of each row, and the rounding of the outputs that changed."""
        moved, inputs = self.moved(directions, multiple), self.call.inputs
        claimed = torch.stack([_row_sums(self.gradients[n], t, inputs[n].detach(), rows) for n, t in moved.items()])
        self.forwards += 1
        measured, roundings = torch.zeros_like(claimed[0]), []
        try:
            outputs = self.call.forward(moved)
            for name, grad_output in self.grad_outputs.items():
                after, before = outputs[name], self.outputs[name]
                if after.shape != before.shape:
                    raise ValueError("the shape of an output depends on the values")
                measured += _row_sums(grad_output, after, before, rows)
                if multiple == 1:
                    roundings.append(_rounding(after, before, grad_output))
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception:  # The step left the function's domain.
            measured.fill_(math.nan)
        return measured, claimed.sum(0), math.hypot(*roundings)

    def slopes(self, family: Directions, step: float, count: int, purpose: str) -> Slopes:
        """Measures `count` directions, with four forward passes each. Another `purpose` draws other directions."""
        generator, rows = _generator(family, purpose), self.rows(family)
        claimed, gaps, spreads, kinks, roundings = [], [], [], [], []
        for _ in range(count):
            directions = {name: self._direction(name, family, step, generator) for name in family.names}
            changes = [self._changes(directions, multiple, rows) for multiple in _MULTIPLES]
            up, down, far_up, far_down = ((measured - claim) / step for measured, claim, _ in changes)
            near, far = (up - down) / 2, (far_up - far_down) / 4
            claimed.append(float((changes[0][1] - changes[1][1]).sum()) / (2 * step))
            gaps.append((4 * near - far) / 3)
            spreads.append(near - far)
            kinks.append(float((up + down - (far_up + far_down) / 4).sum()))
            roundings.append(changes[0][2] / step)
        noise = max(rms(float(spread.sum()) for spread in spreads), rms(roundings))
        if not all(map(math.isfinite, (noise, *kinks))):
            return Slopes(step, claimed, [0.0] * count, math.inf, 0.0, 0.0)
        row_excess = None
        if rows > 1:
            row_gaps, row_noise = (torch.stack(each).square().mean(0).sqrt() for each in (gaps, spreads))
            row_excess = (row_gaps / row_noise.clamp(min=float(row_noise.median()))).nan_to_num(0.0)
        return Slopes(step, claimed, [float(gap.sum()) for gap in gaps], noise, rms(roundings), rms(kinks), row_excess)
