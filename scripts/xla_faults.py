"""Calls that torch_xla gets wrong, each shown with nothing but torch. `check_xla.py` runs them.

Each function returns a phrase for what it saw, or None if this torch_xla does not have the fault.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor


def results(fn: Callable[..., Tensor], inputs: list[Tensor], device: str) -> list[Tensor]:
    leaves = [tensor.detach().to(device).requires_grad_() for tensor in inputs]
    output = fn(*leaves)
    grad_output = torch.linspace(0.5, 1.5, output.numel()).view(output.shape).to(device, output.dtype)
    return [tensor.detach().cpu() for tensor in (output, *torch.autograd.grad(output, leaves, grad_output))]


def drawn(*shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def raises(fn: Callable[..., Tensor], *shapes: tuple[int, ...]) -> str | None:
    results(fn, drawn(*shapes), "cpu")
    try:
        results(fn, drawn(*shapes), "xla")
    except (RuntimeError, ValueError):
        return "the bare call raises, and runs on the CPU"
    return None


def is_off(fn: Callable[..., Tensor], *shapes: tuple[int, ...]) -> str | None:
    exact = results(fn, [tensor.double() for tensor in drawn(*shapes)], "cpu")
    pairs = zip(results(fn, drawn(*shapes), "xla"), exact, strict=True)
    error = max(float((got - want).norm() / want.norm()) for got, want in pairs)
    return f"the bare call is {error:.1%} off" if error > 1e-3 else None


def is_slow(fn: Callable[..., Tensor], *shapes: tuple[int, ...]) -> str | None:
    """A smaller call than the one that passed the time limit shows whether the backend is that slow at it."""
    seconds = []
    for device in ("cpu", "xla"):
        started = time.process_time()
        results(fn, [tensor.half() for tensor in drawn(*shapes)], device)
        seconds.append(time.process_time() - started)
    return (
        f"a smaller bare call takes {seconds[1] / seconds[0]:.0f} times the CPU's time"
        if seconds[1] > 10 * seconds[0]
        else None
    )


def frozen_batch_norm(x: Tensor) -> Tensor:
    return F.batch_norm(x, x.new_zeros(3), x.new_ones(3), training=False)


def scatter_without_self(x: Tensor, source: Tensor) -> Tensor:
    index = (torch.arange(14, device=x.device) % 6)[:, None].expand(14, 5)
    return x.scatter_reduce(0, index, source, "sum", include_self=False)


def unscale_in_half(x: Tensor) -> Tensor:
    gradient, found_inf = x.detach().half(), x.new_zeros(1)
    torch._amp_foreach_non_finite_check_and_unscale_([gradient], found_inf, x.new_full((1,), 0.5))
    return x * gradient


def stale_growth_factor() -> str | None:
    def grown(factor: float) -> float:
        scaler = torch.amp.GradScaler("xla", init_scale=1.0, growth_factor=factor, growth_interval=1)
        weight = torch.ones(3, device="xla", requires_grad=True)
        scaler.scale(weight.sum()).backward()
        scaler.step(torch.optim.SGD([weight]))
        scaler.update()
        return scaler.get_scale()

    return "the bare call reuses the growth factor of an earlier one" if grown(8.0) == grown(2.0) else None


# These are for the cases of each probe that end in an `error`.
ERRORS: dict[str, Callable[[], str | None]] = {
    "batch_norm": partial(raises, frozen_batch_norm, (2, 3, 4, 4)),
    "batch_norm_1d": partial(raises, frozen_batch_norm, (12, 3)),
    "max_pool": partial(raises, partial(F.max_pool2d, kernel_size=3, stride=2, dilation=2), (2, 3, 9, 11)),
    "pad": partial(raises, partial(F.pad, pad=(-1, 2), mode="reflect"), (2, 3, 9)),
    "scatter_reduce": partial(raises, scatter_without_self, (6, 5), (14, 5)),
    "grad_scaler": partial(raises, unscale_in_half, (5,)),
    "grouped_conv": partial(is_slow, partial(F.conv2d, padding=1, groups=512), (2, 1024, 2, 2), (1024, 2, 3, 3)),
    "instance_norm": partial(is_slow, F.instance_norm, (8192, 2, 2, 2)),
}
# These are wrong in float32. One that has the name of a probe confirms its findings in that dtype.
WRONG: dict[str, Callable[[], str | None]] = {
    "grad_scaler": stale_growth_factor,
    "elu": partial(is_off, F.elu, (6, 7)),
    "nearest interpolation": partial(is_off, partial(F.interpolate, scale_factor=0.617), (2, 3, 9, 11)),
    "layer norm with a large mean": partial(is_off, lambda x: F.layer_norm(x + 300, (48,)), (1024, 48)),
    "the tail of logsigmoid": partial(is_off, lambda x: F.logsigmoid(x + 16), (128, 7)),
}
