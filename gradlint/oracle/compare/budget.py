"""The error budget of one tensor: the larger of a floor and of how far rounding moves the reference."""

from __future__ import annotations

import math
from dataclasses import replace

from torch import Tensor

from gradlint.call.call import Run
from gradlint.call.precision import ROUNDOFFS, is_8_bit
from gradlint.oracle import constants
from gradlint.oracle.compare.measure import Measure, Size
from gradlint.oracle.reference.runs import Reference


class Budget:
    """It starts at the floor. Each rounded run can only widen it, so a pass need not wait for them all."""

    def __init__(self, measure: Measure, reference: Reference) -> None:
        self.measure, self.reference = measure, reference
        self.unit = max(reference.unit, constants.roundoff(measure.dtype))
        self.underflow = max(constants.underflow_step(measure.dtype), constants.underflow_step(reference.dtype))
        self._root = math.sqrt(measure.reference.numel() or 1)
        underflow = Size(self.underflow * self._root, self.underflow, None)
        self.allowed = measure.size.times(constants.floor(self.unit)).at_least(underflow)
        # The budget of the least-squares factor. A scalar that is rounded, such as 1/n, moves every element one way.
        self.slope = max(self.unit / 4, constants.ACCUMULATION, underflow.norm / (measure.size.norm or math.inf))
        # The exact gradient is zero, give or take float64's roundoff, so no ratio to it means anything.
        self.vanishes = False
        # Sums over the rounded runs so far, of the squared movement of each element, the largest, and the factor.
        self._squares: Tensor | None = None
        self._peak_squares = self._slope_squares = 0.0

    def add(self, rounded: Run) -> None:
        measure, weight = self.measure, constants.MOVEMENT_SHARE / math.sqrt(constants.ROUNDED_RUNS)
        # An overflow in a rounded run excuses no finite error in the real one.
        moved = (measure.in_run(rounded) - measure.reference).nan_to_num_(0.0, 0.0, 0.0).mul_(weight)
        if measure.size.norm:
            self._slope_squares += (float(moved.flatten() @ measure.reference.flatten()) / measure.size.norm**2) ** 2
        self._peak_squares += Size.of(moved.flatten()).peak ** 2
        self._squares = moved.square_() if self._squares is None else self._squares.addcmul_(moved, moved)
        movement = replace(Size.of(self._squares.sqrt()), peak=math.sqrt(self._peak_squares))
        self.allowed = self.allowed.at_least(movement)
        if measure.size.norm:
            self.slope = max(self.slope, math.sqrt(self._slope_squares))
        if measure.part == "gradients" and measure.size.norm <= constants.PASS * movement.norm:
            self._allow_vanishing(movement.norm)

    def narrow(self, name: str) -> None:
        """Holds the norm to what the declared format `name` really costs. All rounded runs must have been added."""
        measure, reference = self.measure, self.reference
        if self._squares is None or self.is_zero:
            return
        moved = math.sqrt(float(self._squares.sum()))
        unit = max(ROUNDOFFS[name], reference.unit_of_sums, constants.roundoff(measure.dtype))
        floor = constants.floor(unit) * measure.size.norm
        allowed = max(moved, floor)
        if is_8_bit(name):
            # The rounding of a small operand is shared by many elements, and does not average out.
            operands = [t for t in reference.call.inputs.values() if t.requires_grad]
            sizes = [tensor.numel() for tensor in (*operands, *reference.grad_outputs.values()) if tensor.numel()]
            margin = (
                constants.EIGHT_BIT_MARGIN + constants.EIGHT_BIT_CHANCE / min([measure.effective_count, *sizes]) ** 0.5
            )
            allowed = margin * max(moved / constants.MOVEMENT_SHARE, floor) / constants.PASS
        self.allowed = replace(self.allowed, norm=max(allowed, self.underflow * self._root))

    def _allow_vanishing(self, moved: float) -> None:
        """Allows a rounding of the terms that cancel, if the gradient is zero, as that of a bias before a norm is."""
        reference, size = self.reference, self.measure.size.norm
        count = sum(tensor.numel() for tensor in reference.grad_outputs.values())
        terms = moved / self.unit
        if size > constants.VANISHING * max(reference.grad_output_norm / math.sqrt(count or 1) * self._root, terms):
            return
        allowed = max(constants.ROUNDING * self.unit, constants.VANISHING_BUDGET) * reference.grad_output_norm
        self.vanishes, self.allowed = True, self.allowed.at_least(Size(allowed, allowed, None))

    def is_roundoff_of_terms(self) -> bool:
        """Returns whether the error is float32's rounding of the terms of a sum, which may cancel to about as much."""
        terms = self.measure.norm_in(self.reference.with_flipped_signs)
        return self.measure.error.norm <= constants.VANISHING_BUDGET * terms

    def is_rare_rounding(self) -> bool:
        """Returns whether the error is over budget in its norm, and yet one of many more rounded runs moves as far."""
        measure = self.measure
        if measure.error.norm <= constants.PASS * self.allowed.norm:
            return False
        farthest = self.reference.farthest_movements[measure.part, measure.name]
        return measure.error.norm <= constants.EIGHT_BIT_MARGIN * farthest

    @property
    def is_widened(self) -> bool:
        return self._squares is not None

    @property
    def is_zero(self) -> bool:
        return self.vanishes or not self.measure.size.norm

    @property
    def least(self) -> float:
        """The smallest budget of any one element. A kernel may lose a far smaller one in a sum with 1, out of sight."""
        share = max(constants.ACCUMULATION, constants.floor(self.unit) / constants.PASS)
        return max(share * self.measure.size.norm / self._root, self.underflow)

    def of_elements(self, chosen: Tensor) -> Tensor:
        """Returns the budget of each element where `chosen` is true."""
        least = self.measure.reference.new_full((), self.least)
        return least if self._squares is None else self._squares[chosen].sqrt().maximum(least)
