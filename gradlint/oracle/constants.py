"""The constants of the budget and the statuses. docs/verdicts.md explains each, and the calibration tests them."""

from collections.abc import Iterable
from functools import cache

import torch

from gradlint.results import PASSING_EXCESS

HALF = (torch.float16, torch.bfloat16)
FLOAT32_ROUNDOFF = 2.0**-24

# Excess is error over budget. Up to PASS is a pass; past FAIL, or past PASS with an error of FAIL_ERROR, is a fail.
PASS = PASSING_EXCESS
FAIL = 100.0
FAIL_ERROR = 0.01

# One rounding costs about 0.4 unit roundoffs in the L2 norm, and a float32 kernel may cost 64 of its own.
ROUNDING = 0.4
ACCUMULATION = 64 * FLOAT32_ROUNDOFF

# The budget is this share of how far the reference moves, as the root mean square over this many rounded runs.
# Rounding at random costs √2 times as much as rounding to the nearest value.
MOVEMENT_SHARE = 0.5
ROUNDED_RUNS = 4
# In a rounded run, a float32 input or result is off by up to this share.
FLOAT32_NOISE = 16 * FLOAT32_ROUNDOFF
# A float32 sum of n like terms rounds the same way at each step, and drifts by up to n/4 roundings in any kernel. The
# cap keeps an error of 0.05% in sight at every length.
DRIFT_PER_TERM = FLOAT32_ROUNDOFF / 4
DRIFT_CAP = 2.0**-12

# PASS times an 8-bit rounding would hide most faults. There the norm of the error is held to the whole movement, times
# EIGHT_BIT_MARGIN + EIGHT_BIT_CHANCE / √n for n independent roundings. The next coarser format costs twice as much.
EIGHT_BIT_MARGIN = 1.4
EIGHT_BIT_CHANCE = 2.5
# A declared rounding may take one activation across a kink, where no rounded run did. This many more look for that.
FURTHER_RUNS = 16

# A gradient under VANISHING of its terms is float64's roundoff around zero. Its budget is a share of those terms.
VANISHING = 1e-12
VANISHING_BUDGET = 2.0**-14

# Rows and slopes are judged only over this many elements, and a row only when it is this far off.
ROW_LENGTH = 16
ROW_ERROR = 0.5
SLOPE_ELEMENTS = 32

# Values from here down are taken for masks, which stay as they are and say nothing of the size of the rest.
MASK = -1e9


@cache
def roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


@cache
def underflow_step(dtype: torch.dtype) -> float:
    """Returns the spacing of values near zero. float16 has subnormals on all hardware; others may be flushed."""
    info = torch.finfo(dtype)
    return info.tiny * info.eps if dtype == torch.float16 else info.tiny


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """Returns the coarsest dtype that arithmetic is done in, which leaves out 8-bit storage. By default float32."""
    return max((d for d in dtypes if d.is_floating_point and d.itemsize > 1), key=roundoff, default=torch.float32)


def drift(terms: float) -> float:
    """Returns the share by which a float32 sum of so many like terms may be off."""
    return min(terms * DRIFT_PER_TERM, DRIFT_CAP)


def floor(unit: float) -> float:
    """Returns the smallest budget at this unit roundoff, as a share of a tensor's norm."""
    return max(ROUNDING * unit, ACCUMULATION)


def largest_passing_error(unit: float) -> float:
    """Returns the relative error past which nothing passes, however wide its budget: about half of the digits."""
    return max(2 * unit**0.5, FAIL_ERROR / 2)
