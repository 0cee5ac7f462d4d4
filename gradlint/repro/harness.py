"""The functions with which a reproducer makes its reference and judges against it.

A script prints only those that it uses, so each imports torch itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gradlint.call.replay import Named, replay

if TYPE_CHECKING:
    from torch import Tensor


def by_name(outputs: Named, gradients: Named) -> Named:
    return outputs | {f"{name}.grad": gradient for name, gradient in gradients.items()}


def in_float64(fn: Callable[..., Any], values: Named, requires_grad: dict[str, bool]) -> Named:
    """Runs `fn` in float64 on the CPU, with attention as the plain formula and not as a fused kernel."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    wide = {name: (x.double() if x.is_floating_point() else x).contiguous().clone() for name, x in values.items()}
    inputs = {name: wide[name].requires_grad_(required) for name, required in requires_grad.items()}
    with sdpa_kernel(SDPBackend.MATH):
        return by_name(*replay(fn, inputs, lambda name, output: wide.get(f"grad_{name}")))


def with_same_draws(real: Callable[[], Any], reference: Callable[[], Named]) -> Named:
    """Runs `reference`. If it draws random numbers, which differ by dtype and device, it gets those of `real`."""
    import torch

    state = torch.get_rng_state()
    result = reference()
    if torch.equal(state, torch.get_rng_state()):
        return result

    from gradlint.torch_private import TorchDispatchMode

    drawn: list[Tensor] = []

    class Draws(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if torch.Tag.nondeterministic_seeded not in op.tags:
                return op(*args, **kwargs or {})
            dropout, rrelu = "native_dropout" in op.name(), "rrelu" in op.name()
            x: Any = args[0].clone() if dropout or rrelu else None
            output = op(*args, **kwargs or {})
            numbers = output[1] if dropout else args[1] if rrelu else output
            if not isinstance(numbers, torch.Tensor):  # fused attention has the tag even without dropout
                return output
            if recording:
                drawn.append(numbers.to("cpu", copy=True))
                return output
            numbers.copy_(drawn.pop(0))
            if dropout:
                return x * numbers / (1 - args[1]), numbers
            return output.copy_(x * numbers) if rrelu else output

    with Draws():
        recording = True
        real()
        recording = False
        return reference()


def slopes(expected: Callable[[Named], Named], values: Named, name: str, limit: float) -> tuple[Tensor, Tensor]:
    """Returns the slopes along 16 directions that the float64 gradient gives, and those that differences give.

    They are taken at the given point. If the differences from its two sides disagree, it is a kink, and they are taken
    at a point nearby.
    """
    import torch

    generator, step = torch.Generator().manual_seed(0), 1e-7
    given = values[name].double()
    scale = given.abs().where(given != 0, 1.0).where(given.abs() < 1e30, 0.0)  # a mask stays as it is
    jitter, *directions = scale * (2 * torch.rand(17, *given.shape, generator=generator, dtype=torch.float64) - 1)

    def change(before: Named, moved: Tensor) -> Tensor:
        after = expected({**values, name: moved})
        terms = [(after[key] - before[key]) * values[f"grad_{key}"] for key in after if f"grad_{key}" in values]
        return torch.stack([term.sum() for term in terms]).sum()

    for point in (given, given + 1e-3 * jitter):
        here = expected({**values, name: point})
        claimed = torch.stack([(here[f"{name}.grad"] * direction).sum() for direction in directions])
        above = torch.stack([change(here, point + step * direction) / step for direction in directions])
        # The step down is twice as long, so that the two sides of a jump disagree too.
        below = torch.stack([change(here, point - 2 * step * direction) / (-2 * step) for direction in directions])
        central = (2 * above + below) / 3
        if (above - below).norm() <= limit * central.norm():
            break
    return claimed, central


def norm(difference: Tensor, expected: Tensor) -> float:
    return float(difference.norm())


def peak(difference: Tensor, expected: Tensor) -> float:
    return float(difference.abs().max())


def row(difference: Tensor, expected: Tensor) -> float:
    """Returns the largest error among the rows that are at least half wrong."""
    errors = difference.norm(dim=-1)
    return float((errors * (errors > expected.norm(dim=-1) / 2)).max())


def zero(difference: Tensor, expected: Tensor) -> float:
    """Returns the largest expected value that came out as exactly zero."""
    return float((expected.abs() * (difference == -expected)).max())


def slope(difference: Tensor, expected: Tensor) -> float:
    """Returns how far the least-squares factor between the two is from 1."""
    return abs(float((difference * expected).sum() / expected.square().sum()))


def relative(difference: Tensor, expected: Tensor) -> float:
    return float((difference.norm() / expected.norm()).nan_to_num(0.0))


def gross(difference: Tensor, expected: Tensor) -> float:
    return float(difference.norm() / (expected.norm() + 1))


def is_wrong(name: str, got: Tensor, expected: Tensor, test: Callable[[Tensor, Tensor], float], limit: float) -> bool:
    """Judges the elements whose exact value fits the dtype. `limit` is what rounding can explain."""
    import torch

    fits = expected.abs() <= torch.finfo(got.dtype).max
    got, expected = got.cpu().double().where(fits, 0), expected.double().where(fits, 0)
    worst = (got - expected).abs().nan_to_num(torch.inf).flatten().topk(min(4, got.numel())).indices
    error = test(got - expected, expected)
    wrong = not (bool(got.isfinite().all()) and error <= limit)
    print(f"{name}: {'WRONG' if wrong else 'ok'}, {test.__name__} error {error:.3g} against a limit of {limit:.3g}")
    for label, tensor in (("got", got), ("expected", expected)):
        print(
            f"  {label:9} norm {tensor.norm():<11.5g} worst elements", *(f"{x:11.5g}" for x in tensor.flatten()[worst])
        )
    return wrong


def as_rank(rank: int, ranks: int, store: str, device: str, main: Callable[[int], int]) -> None:
    import os
    import sys

    import torch
    import torch.distributed as dist

    backend, module = dist.Backend.default_device_backend_map.get(device, "gloo"), getattr(torch, device)
    # Only gloo lets ranks share a device.
    if dist.is_backend_available(backend) and module.device_count() >= ranks:
        module.set_device(rank)
    else:
        backend = "gloo"
    loopback = {"darwin": "lo0", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo")
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    dist.init_process_group(backend, store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)
    status = main(rank)
    dist.barrier()
    dist.destroy_process_group()
    sys.stdout.flush()
    os._exit(status)  # gloo's threads sometimes abort an interpreter that is shutting down


def on_ranks(main: Callable[[int], int], ranks: int, device: str) -> None:
    import tempfile

    import torch

    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.spawn(as_rank, (ranks, f"{folder}/store", device, main), ranks)
        except torch.multiprocessing.ProcessExitedException as error:
            raise SystemExit(str(error)) from None
