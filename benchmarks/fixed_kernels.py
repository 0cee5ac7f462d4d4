"""Times each fixed kernel, forward and backward, through its public call, beside torch's or torchvision's.

    python benchmarks/fixed_kernels.py [--device cuda] [--select roi_align,..] [--sizes small,training,held-out]

Errors are relative, in the L2 norm, against torch in float64. The floor is the time to read the inputs and write the
results at the speed of a large copy; work that fits in the cache can beat it. The means leave out
float16 roi_align on a CPU.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from gradlint import native, ops

SIZES = ("small", "training", "held-out")
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass
class Pair:
    """Two functions of the same inputs, which are given in float32 and are all differentiated."""

    stock: Callable[..., Tensor]
    fixed: Callable[..., Tensor]
    inputs: list[Tensor]
    # Elements that the forward must read, where that is not all of the inputs.
    read: int | None = None
    backward_reads_inputs: bool = False
    in_place: bool = False


def roi_align(rois: int, channels: int, height: int, width: int, bins: int, ratio: int) -> Pair:
    extent = torch.tensor([width, height])
    lengths = (4 + torch.rand(rois, 2) * 24).minimum(extent - 1)  # what a feature pyramid gives to one level
    starts = torch.rand(rois, 2) * (extent - lengths)
    boxes = torch.cat([torch.randint(2, (rois, 1)), starts, starts + lengths], 1).mul(4).round().div(4)
    call = {dtype: partial(torchvision.ops.roi_align, boxes=boxes.to(dtype)) for dtype in (*DTYPES, torch.float64)}
    options = {"output_size": bins, "sampling_ratio": ratio, "aligned": True}
    features = torch.randn(2, channels, height, width)
    read = min(features.numel(), int(lengths.prod(1).sum()) * channels)
    return Pair(lambda x: call[x.dtype](x, **options), partial(ops.roi_align, boxes=boxes, **options), [features], read)


def zipf(rows: int, count: int) -> Tensor:
    return torch.multinomial(1 / torch.arange(1.0, rows + 1), count, replacement=True)


def embedding(count: int, rows: int, columns: int) -> Pair:
    indices = zipf(rows, count)
    read = len(indices.unique()) * columns
    return Pair(partial(F.embedding, indices), partial(ops.embedding, indices), [torch.randn(rows, columns)], read)


def embedding_bag(bags: int, size: int, rows: int, columns: int, mode: str) -> Pair:
    indices, options = zipf(rows, bags * size), {"offsets": torch.arange(bags) * size, "mode": mode}
    stock, fixed = (partial(function, indices, **options) for function in (F.embedding_bag, ops.embedding_bag))
    return Pair(stock, fixed, [torch.randn(rows, columns)], len(indices.unique()) * columns)


def layer_norm(rows: int, columns: int) -> Pair:
    stock, fixed = (lambda x, w, b, f=f: f(x, (columns,), w, b) for f in (F.layer_norm, ops.layer_norm))
    inputs = [torch.randn(rows, columns), torch.randn(columns), torch.randn(columns)]
    return Pair(stock, fixed, inputs, backward_reads_inputs=True)


def sync_batch_norm(batch: int, channels: int, side: int, layout: str) -> Pair:
    """One process, beside torch's ordinary batch norm, because torch's synchronised one has no CPU kernels."""
    kinds = (torch.nn.BatchNorm2d, ops.SyncBatchNorm)
    stock, fixed = (kind(channels, affine=False, track_running_stats=False) for kind in kinds)
    memory_format = torch.channels_last if layout == "NHWC" else torch.contiguous_format
    input = torch.randn(batch, channels, side, side).contiguous(memory_format=memory_format)
    return Pair(stock, fixed, [input], backward_reads_inputs=True)


def grad_scaler(tensors: int, largest: int) -> Pair:
    found_inf, factor = torch.zeros(()), torch.tensor(-1.0)  # not a real scale: it keeps the values in range

    def through(unscale: Callable[..., None], *grads: Tensor) -> Tensor:
        unscale(list(grads), found_inf, factor)
        return grads[0]

    stock, fixed = torch._amp_foreach_non_finite_check_and_unscale_, ops.non_finite_check_and_unscale_
    grads = [torch.randn(largest if i % 2 == 0 else 768) for i in range(tensors)]
    return Pair(partial(through, stock), partial(through, fixed), grads, in_place=True)


# The held-out shapes were not timed until the tuning was over.
SHAPES = {
    roi_align: {
        "small": [(8, 16, 32, 32, 7, 2)],
        "training": [(64, 256, 50, 68, 7, 2), (512, 256, 50, 68, 7, 2), (64, 256, 200, 272, 7, 2)],
        "held-out": [(200, 96, 100, 84, 14, 0)],
    },
    embedding: {"small": [(64, 1000, 64)], "training": [(16384, 32000, 768)], "held-out": [(40000, 9000, 300)]},
    embedding_bag: {
        "small": [(16, 4, 1000, 32, "sum")],
        "training": [(4096, 32, 100000, 128, "sum"), (2048, 20, 50000, 256, "max")],
        "held-out": [(3000, 50, 200000, 96, "mean")],
    },
    layer_norm: {
        "small": [(32, 256)],
        "training": [(8192, 768), (4096, 4096)],
        "held-out": [(25000, 200), (3000, 1280)],
    },
    sync_batch_norm: {
        "small": [(4, 16, 8, "NCHW")],
        "training": [(32, 64, 56, "NCHW"), (32, 256, 28, "NHWC")],
        "held-out": [(48, 600, 14, "NCHW")],
    },
    grad_scaler: {"small": [(6, 1000)], "training": [(100, 590000)], "held-out": [(300, 100000)]},
}


def seconds(calls: list[Callable[[], object]], device: torch.device) -> list[float]:
    """The best time of each call, in 5 to 50 turns or as many as fit in two seconds. They take turns to be fair."""
    times: list[list[float]] = [[] for _ in calls]
    while len(times[0]) < 50 and sum(map(sum, times)) < (2 if len(times[0]) < 5 else 0.4):
        for call, samples in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            if device.type != "cpu":
                getattr(torch, device.type).synchronize()
            samples.append(time.perf_counter() - start)
    return [min(samples) for samples in times]


def error(actual: list[Tensor], exact: list[Tensor]) -> float:
    return max(float((a.double() - e).norm() / e.norm()) for a, e in zip(actual, exact, strict=True))


def deterministic(call: Callable[[], object]) -> None:
    torch.use_deterministic_algorithms(True, warn_only=True)
    call()
    torch.use_deterministic_algorithms(False)


def measure(pair: Pair, dtype: torch.dtype) -> Iterator[tuple[str, list[float], list[float], int]]:
    """For each direction: the times and errors of torch and of the fix, and the bytes that must move."""
    sides = [(pair.stock, dtype), (pair.fixed, dtype), (pair.stock, torch.float64)]
    functions = [function for function, _ in sides]
    inputs = [
        [t.to(dtype).to(kind, copy=True).requires_grad_(not pair.in_place) for t in pair.inputs] for _, kind in sides
    ]
    outputs = [function(*own) for function, own in zip(functions, inputs, strict=True)]
    device, held = outputs[0].device, sum(t.numel() for t in pair.inputs)
    errors = [error([output.detach()], [outputs[2].detach()]) for output in outputs[:2]]
    moved = 2 * held if pair.in_place else (pair.read or held) + outputs[0].numel()
    forwards = [partial(function, *own) for function, own in zip(functions[:2], inputs, strict=False)]
    yield "forward", seconds(forwards, device), errors, moved * dtype.itemsize
    if pair.in_place:
        return

    grad = torch.randn_like(outputs[1])
    calls = [
        partial(torch.autograd.grad, output, own, grad.to(output.dtype), retain_graph=True)
        for output, own in zip(outputs, inputs, strict=True)
    ]
    exact = calls.pop()()
    errors = [error(call(), exact) for call in calls]
    if device.type == "cuda":  # torchvision chooses its deterministic path in the forward
        deterministic(lambda: outputs.append(pair.stock(*inputs[0])))
        calls.append(partial(deterministic, partial(torch.autograd.grad, outputs[-1], inputs[0], grad, True)))
    moved = grad.numel() + held * (2 if pair.backward_reads_inputs else 1)
    yield "backward", seconds(calls, device), errors, moved * dtype.itemsize


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--select", default=",".join(make.__name__ for make in SHAPES))
    parser.add_argument("--sizes", default=",".join(SIZES))
    options = parser.parse_args()
    torch.manual_seed(0)
    with options.device:
        source, target = torch.ones(1 << 26), torch.ones(1 << 26)
    bandwidth = 2 * source.nbytes / seconds([partial(target.copy_, source)], options.device)[0]
    print(f"torch {torch.__version__} on {options.device}, {torch.get_num_threads()} threads, ", end="")
    print(f"{native.where(options.device)}; a copy moves {bandwidth / 1e9:.0f} GB/s\n")
    print(f"{'':70}{'torch ms':>9}{'fixed ms':>9}{'floor ms':>9}{'speed-up':>9}{'torch err':>10}{'fixed err':>10}")

    speedups: dict[str, list[float]] = {size: [] for size in options.sizes.split(",")}
    makers = [make for make in SHAPES if make.__name__ in options.select.split(",")]
    chosen = [(make, size, shape) for make in makers for size in speedups for shape in SHAPES[make][size]]
    for make, size, shape in chosen:
        with options.device:
            pair = make(*shape)
        for dtype in DTYPES:
            label = f"{make.__name__} {','.join(map(str, shape))} {size} {str(dtype).removeprefix('torch.')}"
            try:
                for direction, (stock, fixed, *strict), errors, moved in measure(pair, dtype):
                    # torchvision's float16 CPU kernel is so slow that it would flatter the mean.
                    if (make, dtype, options.device.type) != (roi_align, torch.float16, "cpu"):
                        speedups[size].append(stock / fixed)
                    times = "".join(f"{1e3 * t:9.3f}" for t in (stock, fixed, moved / bandwidth))
                    note = "".join(f"  {t / fixed:.2f}x deterministic mode" for t in strict)
                    print(f"{label:61}{direction:9}{times}{stock / fixed:9.2f}{errors[0]:10.0e}{errors[1]:10.0e}{note}")
            except RuntimeError as failure:
                if "not implemented for" not in str(failure):
                    raise
                print(f"{label:61}torch has no kernel")
    for size, ratios in speedups.items():
        print(f"{size}: geometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    main()
