"""The noise of a noisy run, which shows how far roundoff could move a result."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from gradlint.oracle import limits
from gradlint.oracle.run import widen


@dataclass(frozen=True)
class Noise:
    """Noise of one rounding in place of each rounding. The two signs of a pair push every value opposite ways."""

    sign: float
    # Sums are off by a rounding of their rms, not only of themselves: enough to cross any nearby kink.
    rough: bool = False

    def of(self, values: Tensor) -> Tensor:
        """Of either sign and about 1 in size, and a function of the value, so that what was tied stays tied."""
        mantissas = values.double().view(torch.int64) & (2**52 - 1)
        # One step of a linear congruential generator spreads them evenly over int64.
        wave = mantissas.mul_(6364136223846793005).add_(1442695040888963407).double().mul_(torch.pi / 2**63).sin_()
        return wave.add_(wave.sign(), alpha=0.5).mul_(self.sign)

    def shaken(self, values: Tensor, always: bool) -> Tensor:
        """An input, a few float32 roundings off."""
        if not values.is_floating_point():
            return values
        tensor = widen(values)
        # A label of 1, or a constant that is short in binary such as a box corner, is meant exactly.
        inexact = tensor.abs() != 1 if always else tensor.half() != tensor
        return self.of(tensor).mul_(inexact).mul_(limits.INPUT_NOISE).add_(1).mul_(tensor).float()

    def shake_centring(self, output: Tensor, mean: Tensor, rstd: Tensor) -> None:
        """A float32 mean is a rounding off even where all values are equal, and `rstd` magnifies that."""
        if mean.numel() and mean.shape == rstd.shape:
            slip = mean * self.of(mean) * limits.SUM_NOISE
            output.add_(self.of(output + torch.pi), alpha=float((slip * rstd).nan_to_num(0.0, 0.0, 0.0).abs().max()))
            mean.add_(slip)
