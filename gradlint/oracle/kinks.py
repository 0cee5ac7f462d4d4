"""Tells whether a gradient differs from a user's formula only because the two take different sides of a kink."""

from __future__ import annotations

from torch import Tensor

from gradlint.call.tensors import generator_for, tiled_random, wide_copies
from gradlint.oracle.chunks import joint_norm
from gradlint.oracle.judge import Verdict
from gradlint.oracle.reference.differences import scale_of
from gradlint.oracle.reference.runs import Reference
from gradlint.results import FINDINGS, Comparison

# A smooth gradient hardly moves over this share of its input's scale, and one on a kink jumps.
_STEP = 1e-10


def _error(found: Comparison, exact: Tensor, reference: Reference) -> float:
    """A gradient that should be zero has no relative error, so a jump must then be far more than float64's roundoff."""
    return found.error * joint_norm([exact]) if found.error else _STEP**0.5 * reference.grad_output_norm


def is_at_kink(verdict: Verdict, reference: Reference) -> bool:
    """Returns whether each wrong gradient is finite, and the exact one jumps by about its error beside the point."""
    wrong = [found for found in verdict.gradients if found.status in FINDINGS]
    is_forward_wrong = any(output.status in FINDINGS for output in verdict.outputs)
    if not wrong or is_forward_wrong or any(found.nan or found.inf for found in wrong):
        return False
    exact, jumps = reference.exact.gradients, dict.fromkeys(reference.exact.gradients, 0.0)

    def step(name: str, tensor: Tensor) -> Tensor:
        return (
            tiled_random(tensor, generator_for(f"kink {name}"), lambda u: 0.5 + u).double() * _STEP * scale_of(tensor)
        )

    for side in (1, -1):
        inputs = wide_copies(reference.inputs)
        for name in exact:
            inputs[name].add_(step(name, inputs[name]), alpha=side)
        try:
            beside = reference.run(reference.mode(), inputs).gradients
        except Exception:  # That side is outside the formula's domain.
            continue
        jumps = {
            name: max(jump, joint_norm([(beside[name] - exact[name]).nan_to_num()])) for name, jump in jumps.items()
        }
    return all(jumps[found.name] > _error(found, exact[found.name], reference) / 4 for found in wrong)
