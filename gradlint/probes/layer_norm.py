"""Layer norm."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from pydantic import Field

from gradlint.probes import Input, Probe, Workload, draws, size

if TYPE_CHECKING:
    from torch import Tensor


def layer_norm(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    import torch.nn.functional as F

    return F.layer_norm(input, weight.shape, weight, bias)


def formula(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    centred = input - input.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight + bias


def fixed(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    from gradlint import ops

    return ops.layer_norm(input, weight.shape, weight, bias)


class LayerNorm(Probe):
    """Layer norm, with the input, weight and bias gradients judged apart.

    Kernels switch algorithm at 128 rows. Statistics rounded to half precision show when the input has a large mean,
    and half-precision sums show over many rows.
    """

    name = "layer_norm"
    cure = "layer_norm"
    variants = ({"rows": 127}, {"rows": 128}, {"rows": 1024, "mean": 300.0}, {"rows": 4096, "grad_mean": 1.0})

    rows: int = size(32, "Rows that are normalised.")
    # Over fewer features the exact gradient all but vanishes, and only roundoff is left to judge.
    features: int = size(48, "Features in each row.", least=4)
    mean: float = Field(0.0, description="Mean of the input.")
    grad_mean: float = Field(0.0, description="Mean of the grad_output.")

    def workload(self) -> Workload:
        values, gradient = (partial(draws.normal, mean=m) if m else draws.normal for m in (self.mean, self.grad_mean))
        parameter = Input((self.features,), weight=True)
        inputs = {"input": Input((self.rows, self.features), values), "weight": parameter, "bias": parameter}
        return Workload(layer_norm, inputs, grad_output=Input(draw=gradient), reference=formula, fixed=fixed)
