"""Says how large a gap the precision of two runs explains, given the gaps that came before it in the step.

docs/comparing-runs.md gives the reasons for these constants, and `benchmarks/parting.py` tests them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from gradlint.report.parting.gaps import Gap

# These are the unit roundoffs of the dtypes in which weights are kept. Sketches are no finer than float32.
_ROUNDOFFS = {"float16": 2.0**-11, "bfloat16": 2.0**-8}
FLOAT32_ROUNDOFF = 2.0**-24
# The difference of two sketches of one weight is uncertain by this share of the weight's norm.
SKETCH_NOISE = 4e-6

# One module may multiply the largest gap before it by this much, and add this many roundings.
GROWTH, ROUNDINGS = 6.0, 6.0
# No gap under this counts. Kernels that are sound in float32 differ by more than a few roundings where terms cancel.
SMALLEST_GAP = 2e-4
# Noise points in any direction, so it changes a tensor's size by less than this share of what it may change its values.
SIZE_SHARE = 0.4
# A gap of g moves about a share g of the elements across a ReLU's kink, which changes a norm by √g. For the largest of
# many values it is 5√g, since the second lies close. One element alone changes a norm by 1/√n times its own weight.
JUMP_GROWTH, HEAVIEST_ELEMENT = 8.0, 8.0
# Up to this much of a gap may be alike in all elements, as the error of a mean that was subtracted from them is.
MOST_SHARED_GAP = 5e-5
# Updates lie along the directions that the data uses, so a gap that they have made moves an output by more.
DRIFT_GROWTH = 8.0
# Past this gap in the weights, two sound runs may differ in any way on a single batch.
MOST_DRIFT = 0.05
# Where precision explains a gap of this size, the comparison shows nothing.
USELESS = 1.0

# Where two runs have other weights, data or random draws, only sizes are compared, and only of tensors this large.
FEWEST_ELEMENTS = 256
SIZE_FACTOR = 2.0


def roundoff(dtype: str) -> float:
    return _ROUNDOFFS.get(dtype, 2.0**-3 if dtype.startswith("float8") else FLOAT32_ROUNDOFF)


def size_factor(found: Gap) -> float:
    """Returns how many times as large the larger tensor is."""
    return 1 / (1 - found.size_change) if found.size_change < 1 else math.inf


@dataclass
class Noise:
    """The gaps that have been explained so far in one step."""

    roundoff: float = FLOAT32_ROUNDOFF
    largest: float = 0.0
    largest_forward: float = 0.0
    largest_size_factor: float = 1.0

    def allowed(self, growth: float = 1.0, may_jump: bool = False, elements: int = 1) -> float:
        """`growth` is for code that may grow a gap by more than one ordinary module does."""
        allowed = growth * max(GROWTH * self.largest, ROUNDINGS * self.roundoff, SMALLEST_GAP)
        if may_jump and self.largest_forward:
            crossings = JUMP_GROWTH * math.sqrt(self.largest_forward), HEAVIEST_ELEMENT / math.sqrt(elements or 1)
            return max(allowed, *crossings)
        return allowed

    def allowed_in_sum(self, terms: float) -> float:
        """An error that all terms of a sum share grows with their number, and the sum itself only with its root."""
        return min(GROWTH * self.largest, MOST_SHARED_GAP) * math.sqrt(terms)

    def allowed_change(self, allowed: float, growth: float, elements: int) -> float:
        """Returns how much the size of a tensor may change, whose values may be `allowed` apart."""
        if elements < FEWEST_ELEMENTS:
            return math.inf
        # The elements that cross a kink hold a share `allowed`² of the squared norm, so they can change no more of it.
        change = max(SIZE_SHARE * self.allowed(growth), allowed**2, SMALLEST_GAP)
        # Sizes stay within a factor even where rounding has left the values unrelated, as in a ResNet in bfloat16.
        return min(change, 1 - 1 / max(SIZE_FACTOR * self.largest_size_factor**2, 1 + allowed))

    def accept(self, found: Gap, is_forward: bool) -> None:
        self.largest = max(self.largest, found.distance)
        self.largest_size_factor = max(self.largest_size_factor, size_factor(found))
        if is_forward:
            self.largest_forward = max(self.largest_forward, found.distance)
