"""Says what to do about a NaN or an Inf, by where it came from and in which dtype."""

from __future__ import annotations

import torch
from torch import Tensor

from gradlint.op_rules.domains import DOMAIN_OF_OP
from gradlint.report.wording import stated
from gradlint.results import Cause

DATA_ADVICE = "mend that sample in the data, or filter it out"
FLOAT16_ADVICE = "run that part in bfloat16 or float32"


def op_advice(op: str, dtype: str, cause: str | None) -> str:
    """A kernel that is at fault gets none, since its finding has a cure or a reproducer."""
    domain = DOMAIN_OF_OP.get(op.strip("_"))
    if cause == Cause.OUT_OF_RANGE:
        if dtype == "float16":
            return f"{FLOAT16_ADVICE}, or scale its input down"
        return domain.advice if domain and domain.overflows else "keep its input smaller"
    if cause == Cause.NON_FINITE_MATHS:
        return domain.advice if domain else "keep its input inside its domain, with a clamp or an epsilon"
    return ""


def weight_advice(weight: Tensor, step: int) -> str:
    """Takes a weight that was not finite when this step began."""
    if step == 1:
        return "check its initialisation, or the checkpoint that was loaded"
    if weight.dtype == torch.float16:
        return "keep the weights in float32 and use autocast, since in float16 Adam's eps and squares round to 0"
    return "check the optimizer's settings, and any code that writes the weights"


def sentences(*parts: str) -> str:
    """Joins the parts of a message. The first goes on from a report's words about the place."""
    first, *rest = filter(None, parts)
    return " ".join([f"{first}.", *map(stated, rest)]).removesuffix(".")
