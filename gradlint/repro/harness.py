"""The pieces of a reproducer that are the same for every probe. Each is printed only where it is needed."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gradlint.call.replay import Named, backward, named_tensors

if TYPE_CHECKING:
    from torch import Generator, Tensor

Seed = Callable[[str, "Tensor"], "Tensor"]


def differentiate(output: Tensor, inputs: Named, grad_output: Seed) -> Named:
    import torch

    output.backward(grad_output("output", output))
    leaves = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    grads = {f"{name}.grad": torch.zeros_like(x) if x.grad is None else x.grad for name, x in leaves.items()}
    return {"output": output, **grads}


def differentiate_all(result: Any, inputs: Named, grad_output: Callable[[str, Tensor], Tensor | None]) -> Named:
    outputs = named_tensors(result)
    return outputs | {f"{name}.grad": grad for name, grad in backward(inputs, outputs, grad_output).items()}


def in_float64(values: Named, differentiated: list[str]) -> Named:
    copies = {name: (x.double() if x.is_floating_point() else x).contiguous().clone() for name, x in values.items()}
    return {name: x.requires_grad_(name in differentiated) for name, x in copies.items()}


def norm(difference: Tensor, expected: Tensor) -> float:
    return float(difference.norm())


def peak(difference: Tensor, expected: Tensor) -> float:
    return float(difference.abs().max())


def row(difference: Tensor, expected: Tensor) -> float:
    """The largest error among the rows that are at least half wrong."""
    errors = difference.norm(dim=-1)
    return float((errors * (errors > expected.norm(dim=-1) / 2)).max())


def zero(difference: Tensor, expected: Tensor) -> float:
    """The largest expected value that came out as exactly zero."""
    return float((expected.abs() * (difference == -expected)).max())


def slope(difference: Tensor, expected: Tensor) -> float:
    """How far the least-squares factor between the two is from 1."""
    return abs(float((difference * expected).sum() / expected.square().sum()))


def relative(difference: Tensor, expected: Tensor) -> float:
    return float((difference.norm() / expected.norm()).nan_to_num(0.0))


def gross(difference: Tensor, expected: Tensor) -> float:
    return float(difference.norm() / (expected.norm() + 1))


def is_wrong(name: str, got: Tensor, expected: Tensor, test: Callable[[Tensor, Tensor], float], limit: float) -> bool:
    """Judges the elements whose exact value fits the dtype. `limit` is what rounding can explain."""
    import torch

    fits = expected.abs() <= torch.finfo(got.dtype).max
    got, expected = got.detach().cpu().double().where(fits, 0), expected.detach().double().where(fits, 0)
    worst = (got - expected).abs().nan_to_num(torch.inf).flatten().topk(min(4, got.numel())).indices
    error = test(got - expected, expected)
    wrong = not (bool(got.isfinite().all()) and error <= limit)
    print(f"{name}: {'WRONG' if wrong else 'ok'}, {test.__name__} error {error:.3g} against a limit of {limit:.3g}")
    for label, tensor in (("got", got), ("expected", expected)):
        print(
            f"  {label:9} norm {tensor.norm():<11.5g} worst elements", *(f"{x:11.5g}" for x in tensor.flatten()[worst])
        )
    return wrong


def slopes(run: Callable[[Named], Named], values: Named, name: str, seeds: Named) -> tuple[Tensor, Tensor]:
    """Along random directions: the slope that the float64 gradient gives, and the slope by central differences."""
    import torch

    generator = torch.Generator().manual_seed(0)
    start = values[name].double()
    scale = start.abs().where(start != 0, 1.0).where(start.abs() < 1e30, 0.0)
    nudge, *directions = scale * (2 * torch.rand(17, *start.shape, generator=generator, dtype=torch.float64) - 1)
    point = start + 1e-3 * nudge

    def loss(x: Tensor) -> Tensor:
        outputs = run({**values, name: x})
        return torch.stack([(outputs[key].detach() * seed).sum() for key, seed in seeds.items()]).sum()

    gradient = run({**values, name: point})[f"{name}.grad"]
    claimed = [(gradient * direction).sum() for direction in directions]
    measured = [(loss(point + 1e-7 * direction) - loss(point - 1e-7 * direction)) / 2e-7 for direction in directions]
    return torch.stack(claimed), torch.stack(measured)


def with_masks_of(real: Callable[[], Any], reference: Callable[..., Named]) -> Callable[..., Named]:
    """`reference`, with the dropout masks that `real` draws: they differ by dtype and device."""
    import torch
    import torch.nn.functional as F

    masks: list[Tensor] = []
    replayed: list[Tensor] = []

    class Masks(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function is not F.dropout:
                return function(*args, **kwargs or {})
            if args[0].dtype == torch.float64:
                while (mask := replayed.pop(0)).shape != args[0].shape:  # of an earlier call, at another shape
                    pass
                return args[0] * mask / (1 - kwargs["p"])
            with torch.random.fork_rng([] if args[0].is_cpu else [args[0].device], device_type=args[0].device.type):
                masks.append(F.dropout(torch.ones_like(args[0]), **kwargs).cpu() != 0)
            return F.dropout(*args, **kwargs)

    def run(*args: Any) -> Named:
        replayed[:] = masks
        with Masks():
            return reference(*args)

    with Masks():
        real()
    return run


def as_rank(rank: int, ranks: int, store: str, device: str, main: Callable[[int], int]) -> None:
    import os
    import sys

    import torch
    import torch.distributed as dist

    nccl = device == "cuda" and torch.cuda.device_count() >= ranks
    if nccl:
        torch.cuda.set_device(rank)
    loopback = {"darwin": "lo0", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo")
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    dist.init_process_group("nccl" if nccl else "gloo", store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)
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


def alike(
    shape: tuple[int, ...], generator: Generator, mean: float, std: float, column_std: float, low: float, high: float
) -> Tensor:
    import torch

    noise, columns = (torch.randn(size, generator=generator, dtype=torch.float64) for size in (shape, shape[-1:]))
    return (mean + columns * column_std + noise * max(std**2 - column_std**2, 0) ** 0.5).clamp(low, high)


def indices_alike(
    shape: tuple[int, ...], generator: Generator, low: int, high: int, commonest: float, ascending: bool
) -> Tensor:
    import torch

    values = torch.randint(low, high + 1, shape, generator=generator)
    beyond_chance = (commonest * (high - low + 1) - 1) / max(high - low, 1)
    values = values.masked_fill(torch.rand(shape, generator=generator) < beyond_chance, high).flatten()
    if ascending:
        values = values.sort().values
        values[-1:], values[:1] = high, low
    return values.view(shape)


def with_strides(values: Tensor, stride: tuple[int, ...], device: str) -> Tensor:
    """A copy of `values` on `device`. Where a stride is 0, it repeats the first slice."""
    import torch

    once = tuple(slice(0, 1) if step == 0 else slice(None) for step in stride)
    copy = torch.empty_strided(values.shape, stride, dtype=values.dtype, device=device)
    copy[once] = values[once]
    return copy
