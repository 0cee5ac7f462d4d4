"""The error budget of one tensor. It starts at one rounding, and each `add_` method can only widen it."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from gradlint.oracle import limits
from gradlint.oracle.measure import Measure, Size, drift
from gradlint.oracle.reference import Reference
from gradlint.oracle.run import Run


def _smaller_drift(exact: Tensor, first: Tensor, second: Tensor) -> Tensor:
    up, down = drift(exact, first), drift(exact, second)
    return torch.where(up.abs() < down.abs(), up, -down)


class Budget:
    def __init__(self, measure: Measure, reference: Reference) -> None:
        self.measure, self.reference = measure, reference
        self.step = max(limits.underflow_step(measure.dtype), limits.underflow_step(reference.dtype))
        root = math.sqrt(measure.reference.numel() or 1)
        self.underflow = Size(self.step * root, self.step, None)
        self.allowed = measure.size.times(limits.floor(self.unit)).at_least(self.underflow)
        # The size of the terms that the tensor sums, and the least slope that rounding could explain.
        self.terms, self.magnitude = measure.size.norm, measure.size
        self.tilt = max(limits.FINEST, self.underflow.norm / measure.size.norm if measure.size.norm else 0)
        self.vanishes = False
        # The elements of a gradient that are exactly zero and should not be, and a budget for each.
        least = max(max(limits.FINEST, limits.floor(self.unit) / limits.PASS) * measure.size.norm / root, self.step)
        self.lost = measure.lost(limits.PASS * least) if measure.part == "gradients" else None
        self.lost_allowed = torch.tensor(least, dtype=torch.float64, device="cpu")

    @property
    def unit(self) -> float:
        return max(self.reference.unit, limits.roundoff(self.measure.dtype))

    def _allow(self, share: float, error: Callable[..., Tensor], *runs: Run) -> None:
        """A share of `error(exact, *runs)`."""
        measure = self.measure
        whole, slope = measure.survey(error, *map(measure.in_run, runs))
        size = whole.times(share)
        self.allowed = self.allowed.at_least(size)
        self._allow_vanishing(size.norm)
        if measure.size.norm:
            self.tilt = max(self.tilt, share * abs(slope), size.norm / measure.size.norm / measure.spread**0.5)

    def _allow_vanishing(self, moved: float) -> None:
        """A gradient that is merely small keeps its digits under rounding. Roundoff around zero does not."""
        if self.vanishes or self.measure.part != "gradients" or self.measure.size.norm > limits.PASS * moved:
            return
        norm, count = self.reference.seed_norm, sum(seed.numel() for seed in self.reference.grad_outputs.values())
        # What rounding moves it by gives the size of the terms that cancel. An exact zero has none.
        terms = moved / self.unit if self.magnitude.norm else 0.0
        if self.magnitude.norm < limits.VANISHING * max(norm / math.sqrt(count or 1), terms):
            self.terms = max(norm, terms)
            # A rounded mean moves every term the same way, where the ideal run's roundings add up at random.
            together = moved * math.sqrt(self.reference.terms_per_element(self.measure.reference.numel())) / limits.PASS
            allowed = max(max(limits.ROUNDING * self.unit, limits.VANISHING_BUDGET) * norm, together if terms else 0.0)
            self.vanishes, self.allowed = True, self.allowed.at_least(Size(allowed, allowed, None))

    @property
    def is_zero(self) -> bool:
        """The reference is zero, give or take its own roundoff, so a ratio to it means nothing."""
        return self.vanishes or self.measure.size.norm <= limits.VANISHING * self.terms

    def _excuse_zeros(self, *runs: Run, share: float | None = None) -> None:
        """By a share of each element in other runs, or else by their drift and by the largest that they lose too."""
        for run in runs if self.lost is not None else ():
            exact, other = self.measure.reference, self.measure.in_run(run)
            if share is None:
                lost = exact.where(other.nan_to_num(0.0, 0.0, 0.0) == 0, 0.0).abs().max()
                allowed = drift(exact[self.lost], other[self.lost]).abs().maximum(lost)
            else:
                allowed = other[self.lost].nan_to_num(0.0, 0.0, 0.0).abs() * share
            self.lost_allowed = self.lost_allowed.maximum(allowed)

    def add_drift(self) -> None:
        terms = max(self.reference.terms_per_element(self.measure.reference.numel()), self.reference.longest_dimension)
        share = min(terms * limits.DRIFT_PER_TERM, limits.DRIFT_CAP)
        self.allowed, self.tilt = self.allowed.at_least(self.measure.size.times(share)), max(self.tilt, share)

    def add_rounding(self) -> None:
        self._allow(1.0, drift, self.reference.ideal)
        self._excuse_zeros(self.reference.ideal)
        # Autocast and TF32 may have coarsened the unit.
        self.allowed = self.allowed.at_least(self.magnitude.times(limits.floor(self.unit)))

    def add_absorption(self) -> None:
        if run := self.reference.absorbing:
            self._allow(1.0, drift, run)
            self._excuse_zeros(run)

    def add_cancellation(self) -> None:
        if self.measure.part == "gradients" or not self.reference.differentiated:
            flipped = self.measure.in_run(self.reference.flipped)
            terms, _ = self.measure.survey(lambda _, piece: piece.nan_to_num(0.0, 0.0, 0.0), flipped)
            self.terms, self.magnitude = terms.norm, self.magnitude.at_least(terms)
            self.allowed = self.allowed.at_least(terms.times(limits.floor(self.unit)))
        if self.lost is not None:
            self._excuse_zeros(self.reference.flipped, self.reference.unsigned, share=limits.floor(self.unit))

    def add_noise(self) -> None:
        self._allow(limits.NOISE_SHARE, _smaller_drift, *self.reference.noisy)
        self._excuse_zeros(*self.reference.noisy)

    def add_kinks(self) -> None:
        self._excuse_zeros(*self.reference.rough)
        for run in (*self.reference.noisy, *self.reference.rough):
            self._allow(limits.NOISE_SHARE, drift, run)

    @cached_property
    def scaled(self) -> bool:
        """Once a constant factor is taken out, what is left is within the budget, and small beside the error."""
        measure = self.measure
        rest = math.sqrt(max(measure.error.norm**2 - (measure.tilt * measure.size.norm) ** 2, 0.0))
        within = rest <= limits.PASS * self.allowed.norm * max(1.0, abs(1 + measure.tilt))
        return within and rest < measure.error.norm / 2 and abs(1 + measure.tilt) > limits.FINEST
