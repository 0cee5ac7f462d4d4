"""What fixed_kernels.py times: each op beside torch's own, and its shapes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from gradlint import ops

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
    # The directions in which `patch()` changes what `stock` runs.
    patched: tuple[str, ...] = ("forward", "backward")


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
    stock, fixed = partial(F.embedding, indices), partial(ops.embedding, indices)
    return Pair(stock, fixed, [torch.randn(rows, columns)], read, patched=("backward",))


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
    plain, fixed, exact = (
        torch.nn.BatchNorm2d(channels),
        ops.SyncBatchNorm(channels),
        torch.nn.BatchNorm2d(channels).double(),
    )
    memory_format = torch.channels_last if layout == "NHWC" else torch.contiguous_format
    input = torch.randn(batch, channels, side, side).contiguous(memory_format=memory_format)

    def stock(x: Tensor) -> Tensor:
        return (exact if x.dtype == torch.float64 else plain)(x)

    return Pair(stock, fixed, [input], backward_reads_inputs=True, patched=())


def grad_scaler(tensors: int, largest: int) -> Pair:
    found_inf, factor = torch.zeros(()), torch.tensor(-1.0)  # not a real scale: it keeps the values in range

    def through(unscale: Callable[..., None], *grads: Tensor) -> Tensor:
        unscale(list(grads), found_inf, factor)
        return grads[0]

    stock, fixed = torch._amp_foreach_non_finite_check_and_unscale_, ops.non_finite_check_and_unscale_
    grads = [torch.randn(largest if i % 2 == 0 else 768) for i in range(tensors)]
    return Pair(partial(through, stock), partial(through, fixed), grads, in_place=True)


# The small and training shapes were tuned on. The held-out ones were first timed after the tuning, at a training
# size and at a tenth of it.
SHAPES = {
    roi_align: {
        "small": [(8, 16, 32, 32, 7, 2)],
        "training": [(64, 256, 50, 68, 7, 2), (512, 256, 50, 68, 7, 2), (64, 256, 200, 272, 7, 2)],
        "held-out": [(300, 128, 76, 120, 7, 2)],
        "tenth": [(30, 128, 24, 38, 7, 2)],
    },
    embedding: {
        "small": [(64, 1000, 64)],
        "training": [(16384, 32000, 768), (65536, 20000, 32)],
        "held-out": [(24576, 50257, 512)],
        "tenth": [(2458, 5026, 512)],
    },
    embedding_bag: {
        "small": [(16, 4, 1000, 32, "sum")],
        "training": [(4096, 32, 100000, 128, "sum"), (8192, 10, 100000, 32, "sum"), (2048, 20, 50000, 256, "max")],
        "held-out": [(6000, 24, 400000, 80, "sum"), (2500, 60, 80000, 192, "mean")],
        "tenth": [(600, 24, 40000, 80, "sum"), (250, 60, 8000, 192, "mean")],
    },
    layer_norm: {
        "small": [(32, 256)],
        "training": [(8192, 768), (4096, 4096), (50000, 96)],
        "held-out": [(12608, 384), (2050, 2560)],
        "tenth": [(1261, 384), (205, 2560)],
    },
    sync_batch_norm: {
        "small": [(4, 16, 8, "NCHW")],
        "training": [(32, 64, 56, "NCHW"), (32, 2048, 7, "NCHW"), (32, 256, 28, "NHWC")],
        "held-out": [(40, 160, 35, "NCHW"), (20, 480, 19, "NHWC")],
        "tenth": [(4, 160, 35, "NCHW"), (2, 480, 19, "NHWC")],
    },
    grad_scaler: {
        "small": [(6, 1000)],
        "training": [(100, 590000), (1000, 3000)],
        "held-out": [(160, 250000)],
        "tenth": [(16, 250000)],
    },
}
