"""The two steps of loss scaling."""

import torch
from torch import Tensor


def unscale(grads: list[Tensor], found_inf: Tensor, factor: Tensor) -> None:
    finite = []
    for grad in grads:
        finite.append(grad.isfinite().all())
        # Torch would round a factor of no dimensions to the gradient's dtype. With as many, the product is widened.
        grad.mul_(factor.reshape([1] * grad.dim()))
    found_inf.masked_fill_(~torch.stack(finite).all(), 1)


def update_scale(
    scale: Tensor,
    growth_tracker: Tensor,
    found_inf: Tensor,
    growth_factor: float,
    backoff_factor: float,
    growth_interval: int,
) -> None:
    overflowed, successes = found_inf.reshape(()) != 0, growth_tracker + 1
    is_due, grown = successes.reshape(()) == growth_interval, scale * growth_factor
    scale.copy_(torch.where(overflowed, scale * backoff_factor, torch.where(is_due & grown.isfinite(), grown, scale)))
    growth_tracker.copy_(successes.masked_fill_(overflowed | is_due, 0))
