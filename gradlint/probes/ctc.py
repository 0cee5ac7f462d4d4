"""Connectionist temporal classification."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from gradlint.probes import Input, Probe, Workload, draws, size

if TYPE_CHECKING:
    from torch import Tensor


def ctc_loss(input: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, **options: Any) -> Tensor:
    import torch.nn.functional as F

    # The gradient that ctc_loss returns is right only after it has passed through a log_softmax.
    return F.ctc_loss(input.log_softmax(-1), targets, input_lengths, target_lengths, **options)


class CtcLoss(Probe):
    """CTC loss over sequences of unequal length, after a log-softmax."""

    name = "ctc_loss"
    dtypes = ("float32",)
    variants = ({"reduction": "sum"}, {"reduction": "none"}, {"blank_last": True}, {"zero_infinity": True})

    # Every kernel sums log-probabilities in float32, and over more steps that rounding is all that is measured.
    steps: int = size(12, "Time steps.", least=2, most=65)
    batch: int = size(3, "Sequences in the batch.")
    classes: int = size(6, "Classes, with the blank.", least=2)
    reduction: Literal["mean", "sum", "none"] = Field("mean", description="How the sequences' losses are combined.")
    blank_last: bool = Field(False, description="The blank is the last class rather than the first.")
    zero_infinity: bool = Field(False, description="Let some targets be too long to align, and zero their loss.")

    def workload(self) -> Workload:
        # Repeated labels need a blank between them, so n labels always align with 2n - 1 steps.
        fitting = max(1, self.steps // 3)
        longest = self.steps if self.zero_infinity else fitting
        first = 0 if self.blank_last else 1

        def between(shape: tuple[int, ...], low: int, high: int) -> Input:
            return Input(shape, partial(draws.integers, low=low, high=high + 1), "int64")

        inputs = {
            "input": Input((self.steps, self.batch, self.classes)),
            "targets": between((self.batch, longest), first, first + self.classes - 2),
            "input_lengths": between((self.batch,), 2 * fitting, self.steps),
            "target_lengths": between((self.batch,), 1, longest),
        }
        blank = self.classes - 1 if self.blank_last else 0
        options = {"blank": blank, "reduction": self.reduction, "zero_infinity": self.zero_infinity}
        return Workload(ctc_loss, inputs, options)
