"""Every constant of the verdict. They move only on calibration evidence; docs/verdicts.md explains each."""

from collections.abc import Iterable
from functools import cache

import torch

from gradlint.results import PASSING_EXCESS

HALF = (torch.float16, torch.bfloat16)

# Excess is error over budget. Up to PASS is a pass; past FAIL, or past PASS with an error of FAIL_ERROR, is a fail.
PASS = PASSING_EXCESS
FAIL = 100.0
FAIL_ERROR = 0.01

# One rounding costs about 0.4 unit roundoffs in the L2 norm; a float32 sum may cost 64 of its own.
ROUNDING = 0.4
ACCUMULATION = 64 * 2.0**-24
# A float32 sum of n like terms rounds the same way at each step, and drifts by up to n/4 roundings in any kernel.
# The cap keeps an error of 0.05% in sight at every size.
DRIFT_PER_TERM = 2.0**-24 / 16
DRIFT_CAP = 2.0**-14
TF32_ROUNDOFF = 2.0**-11

# A gradient under VANISHING of its terms, or of grad_output, is roundoff around zero. It gets VANISHING_BUDGET of that.
VANISHING = 1e-12
VANISHING_BUDGET = 2.0**-14

# Rows and slopes are judged only over this many elements, and no finer than FINEST.
ROW_LENGTH = 16
ROW_ERROR = 0.5
SLOPE_ELEMENTS = 32
FINEST = 2.0**-18

# Noisy runs: float32 arithmetic may act as if inputs were off by INPUT_NOISE, and results by SUM_NOISE.
INPUT_NOISE = 2.0**-22
SUM_NOISE = 2.0**-20
# Enough to cross, almost surely, any kink that the roundoff of a deep network crosses.
ROUGH_NOISE = 2.0**-18
NOISE_SHARE = 1 / 3
MANY_TERMS = 1024

# An error that only a sum with 1 explains is a pass up to this share, and past it cannot be told from a fault.
ABSORBED = 5e-4

# Under a budget so wide that zeros would pass too, a tensor passes only within this many times the ideal run's error.
AS_GOOD_AS_IDEAL = 2.0

# Central differences, as fractions of each element's scale, which is at most STRETCH times its size.
JITTER = 1e-3
STRETCH = 256.0
STEPS = (1e-6, 1e-7)
SCREEN_STEPS = (2.0**-26, 2.0**-12)
SCREEN_TOLERANCE = 1e-5
# Differences vouch for a gradient when their own error is under this share of it.
RESOLUTION = 1e-3


@cache
def roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


@cache
def underflow_step(dtype: torch.dtype) -> float:
    """float16 has subnormals on all hardware. The wider exponents may be flushed to zero."""
    info = torch.finfo(dtype)
    return info.tiny * info.eps if dtype == torch.float16 else info.tiny


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """Of the floating-point dtypes that arithmetic is done in, which leaves out 8-bit storage. By default float32."""
    return max((d for d in dtypes if d.is_floating_point and d.itemsize > 1), key=roundoff, default=torch.float32)


def floor(unit: float) -> float:
    """The smallest budget, as a share of a tensor's norm, at unit roundoff `unit`."""
    return max(ROUNDING * unit, ACCUMULATION)
