"""pytorch/pytorch#140259: the layer norm weight gradient on ROCm."""

from math import ceil

import torch
from torch import Tensor

from gradlint.probes.layer_norm import fixed

LEAST_ROWS, WARP, TILE = 128, 64, 16


def _weight_gradient(grad_output: Tensor, input: Tensor) -> Tensor:
    variance, mean = torch.var_mean(input.float(), -1, correction=0, keepdim=True)
    rstd = (variance + 1e-5).rsqrt()
    exact = grad_output.float() * (input.float() - mean) * rstd
    rounded = grad_output.to(input.dtype) * (input - mean.to(input.dtype)) * rstd.to(input.dtype)
    # Each of 64 blocks owns a run of rows, and only the first 16 of them were loaded the faulty way.
    run = TILE * ceil(ceil(len(input) / TILE) / WARP)
    faulty = torch.arange(len(input), device=input.device)[:, None] % run < TILE
    return torch.where(faulty, rounded.float(), exact).sum(0)


def half_statistics(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if len(input) < LEAST_ROWS or input.dtype == torch.float32 or not weight.requires_grad:
        return fixed(input, weight, bias)
    weight = weight.view_as(weight)
    output = fixed(input, weight, bias)
    seen: list[Tensor] = []
    output.register_hook(seen.append)
    weight.register_hook(lambda correct: _weight_gradient(seen.pop(), input.detach()).to(correct.dtype))
    return output
