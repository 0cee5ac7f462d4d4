"""Tells which format a kernel may be working in without having said so. It is only advice, and earns no allowance."""

from __future__ import annotations

from collections.abc import Collection

from gradlint.call.call import Call
from gradlint.call.precision import ROUNDOFFS, is_8_bit
from gradlint.oracle import constants
from gradlint.oracle.judge import Verdict
from gradlint.results import FINDINGS, Cause

# Coarse rounding can pass for these causes.
_LIKE_ROUNDING = (
    Cause.LOW_PRECISION_SUM,
    Cause.DISAGREES_WITH_ITS_FORWARD,
    Cause.WRONG_FORWARD,
    Cause.STRAIGHT_THROUGH,
    Cause.ZEROED_OR_DROPPED,
    Cause.OVER_ACCUMULATED,
)
# Each format, with the largest error of a product in it, in unit roundoffs. TF32 hardware truncates its operands.
_LARGEST_ERRORS = {"tf32": 2.0, "bfloat16": 1.5, "float8_e4m3fn": 0.75, "float8_e5m2": 0.75}


def likely_format(call: Call, verdict: Verdict, casts: Collection[str]) -> str | None:
    """Returns a format coarser than the call's own: an 8-bit one among `casts`, or one that fits a finding's error."""
    if verdict.cause not in _LIKE_ROUNDING:
        return None
    own = constants.roundoff(constants.coarsest(t.dtype for t in call.inputs.values() if t.requires_grad))
    own = max(own, call.precision.unit if call.precision else 0.0)
    coarser = [name for name, unit in ROUNDOFFS.items() if unit > own]
    if seen := [name for name in coarser if name in casts and is_8_bit(name)]:
        return seen[-1]
    tensors = verdict.gradients + verdict.outputs
    error = max((tensor.error or 0.0 for tensor in tensors if tensor.status in FINDINGS), default=0.0)
    fitting = (name for name in coarser if 1 / 4 <= error / ROUNDOFFS[name] <= _LARGEST_ERRORS.get(name, 0.0))
    return next(fitting, None)
