"""Faults of released torch versions, each measured by a formula that uses neither gradlint nor the op's backward.

gradlint must fail a case exactly where the formula finds the installed torch wrong, so these hold on any version.
"""

import os
import shutil
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from gradlint.device.memory import NAN_BYTE, new_memory_holds
from gradlint.probes.registry import installed
from gradlint.scan.axes import ALL
from gradlint.scan.cases import configured, make_case
from gradlint.scan.config.file import profile
from gradlint.scan.plan import plan
from gradlint.scan.run_case import examine

pytestmark = pytest.mark.usefixtures("one_thread")
CPU = torch.device("cpu")
HALF, BF16 = torch.float16, torch.bfloat16
WRONG = 0.02


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def positive(*shape, dtype=torch.float32):
    return (torch.rand(shape) + 0.5).to(dtype)


def distance(got, want):
    return ((got.double() - want).norm() / want.norm()).nan_to_num(torch.inf).item()


def error(op, formula, *inputs, draw=normal):
    """The worst relative error of the output and the gradients, against autograd through `formula` in float64."""
    real, wide = [t.detach().requires_grad_() for t in inputs], [t.double().requires_grad_() for t in inputs]
    got, want = op(*real), formula(*wide)
    seed = draw(*got.shape, dtype=got.dtype)
    # Memory that a kernel leaves unwritten must not hold zeros by luck.
    with new_memory_holds(NAN_BYTE):
        gradients = torch.autograd.grad(got, real, seed)
    return max(map(distance, (got, *gradients), (want, *torch.autograd.grad(want, wide, seed.double()))))


def convolution(x, w, draw=normal, stride=1, padding=0, groups=1):
    dims, side = x.dim() - 2, w.shape[-1]

    def formula(x, w):
        x = F.pad(x, (padding,) * 2 * dims)
        for dim in range(2, 2 + dims):
            x = x.unfold(dim, side, stride)
        patches = x.flatten(-dims).flatten(2, -2).unflatten(1, (groups, -1))
        sums = torch.einsum("ngcpk,gock->ngop", patches, w.flatten(2).unflatten(0, (groups, -1)))
        return sums.reshape(len(x), len(w), *x.shape[2 : 2 + dims])

    op = partial(getattr(F, f"conv{dims}d"), stride=stride, padding=padding, groups=groups)
    return error(op, formula, x, w, draw=draw)


def long_convolution(dims, dtype):
    return convolution(positive(4611, 2, *(2,) * dims, dtype=dtype), normal(2, 2, *(1,) * dims, dtype=dtype), positive)


def long_transposed_convolution():
    x, w = positive(4611, 2, 2, 2, dtype=HALF), normal(2, 2, 1, 1, dtype=HALF)
    return error(F.conv_transpose2d, partial(torch.einsum, "nchw,coij->nohw"), x, w, draw=positive)


def attention(mask, dtype=torch.float32, draw=normal):
    def formula(q, k, v):
        scores = q @ k.mT / 8**0.5 + mask.double()
        weights = (scores - scores.detach().amax(-1, keepdim=True).clamp(min=-1e300)).exp()
        total = weights.sum(-1, keepdim=True)
        return weights / (total + (total == 0)) @ v

    tensors = [normal(1, 2, length, 8, dtype=dtype) for length in (len(mask), *mask.shape[1:] * 2)]
    return error(partial(F.scaled_dot_product_attention, attn_mask=mask.to(dtype)), formula, *tensors, draw=draw)


def masked_row(fill):
    return attention(torch.zeros(12, 14).index_fill(0, torch.tensor(5), fill))


def sliding_window():
    return attention(torch.ones(640, 640).tril().triu(-16).log())


def normalised(op, over, x, draw=positive):
    def formula(x, weight):
        centred = x - x.mean(over, keepdim=True)
        return centred / (centred.square().mean(over, keepdim=True) + 1e-5).sqrt() * weight[:, None, None]

    return error(op, formula, x, normal(x.shape[1], dtype=x.dtype), draw=draw)


def batch_norm(x, weight):
    return F.batch_norm(x, None, None, weight, training=True)


def sliced_weight():
    def formula(x, weights):
        centred = x - x.mean(0)
        return centred / (centred.square().mean(0) + 1e-5).sqrt() * weights[::2]

    return error(lambda x, weights: batch_norm(x, weights[::2]), formula, normal(12, 21), normal(42))


def instance_norm(x, weight):
    return F.instance_norm(x, weight=weight)


def group_norm(x, weight):
    return F.group_norm(x, 1, weight)


def channels_last(*shape, dtype):
    return normal(*shape, dtype=dtype).contiguous(memory_format=torch.channels_last)


def small_rms_norm():
    op = partial(F.rms_norm, normalized_shape=(21,), eps=1e-6)
    return error(op, lambda x: x / (x.square().mean(1, True) + 1e-6).sqrt(), normal(6, 21, dtype=HALF) / 256)


def nearest():
    op, x = partial(F.interpolate, scale_factor=2.01), normal(1, 3, 70, 90)
    source = op(torch.arange(x.numel(), dtype=x.dtype).view_as(x)).long()
    return error(op, lambda x: x.flatten()[source], x)


def antialias_to_one_column():
    # A triangle filter of radius 2 around each output's centre, normalised.
    rows = (1 - ((torch.arange(8) + 0.5) / 2 - (torch.arange(4)[:, None] + 0.5)).abs()).clamp(min=0).double()
    op = partial(F.interpolate, scale_factor=0.5, mode="bilinear", antialias=True)
    return error(op, lambda x: rows / rows.sum(1, True) @ x.mean(-1, True), normal(2, 3, 8, 2))


def wide_grid_sample():
    x, grid = normal(1, 2, 1, 4611, dtype=HALF), torch.zeros(1, 1, 20, 2, dtype=HALF)
    grid[..., 0] = torch.rand(20) * 1.8 - 0.9
    pixel = ((grid[0, 0, :, 0].double() + 1) * 4611 - 1) / 2
    weights = (1 - (torch.arange(4611)[:, None] - pixel).abs()).clamp(min=0)
    return error(partial(F.grid_sample, grid=grid, align_corners=False), lambda x: x @ weights, x)


def long_adaptive_average():
    op = partial(F.adaptive_avg_pool3d, output_size=(1, 1, 2))
    return error(op, lambda x: x.mean((2, 3), True), positive(2, 2, 5, 1537, 2, dtype=BF16))


def wide_adaptive_maximum():
    x = torch.stack([torch.randperm(6 * 42) for _ in range(6)]).view(2, 3, 6, 42).repeat(1, 1, 3, 3).to(BF16)
    op = partial(F.adaptive_max_pool2d, output_size=3)
    return error(op, lambda x: x.view(2, 3, 3, 6, 3, 42).amax((3, 5)), x)


def repeated_index():
    index = torch.randint(3, (24000,))
    return error(lambda x: x[index], lambda x: F.one_hot(index).double() @ x, normal(3, 2, dtype=HALF), draw=positive)


def repeated_index_add():
    index = torch.randint(3, (4611,))
    op = partial(torch.zeros(3, 2, dtype=BF16).index_add, 0, index, alpha=0.5)
    return error(op, lambda x: F.one_hot(index).double().T @ x / 2, positive(4611, 2, dtype=BF16))


def short_index():
    index = torch.randint(6, (1, 5))
    hit = torch.arange(6)[:, None] == index
    op, formula = lambda x, src: x.scatter_reduce(0, index, src, "prod"), lambda x, src: x * src[:1].where(hit, 1)
    return error(op, formula, positive(6, 5), positive(14, 5))


def unread_tie():
    index, src = torch.zeros(1, 5, dtype=torch.int64), positive(1, 5).repeat(2, 1)
    op, formula = lambda x, src: x.scatter_reduce(0, index, src, "amax"), lambda x, src: src[:1].maximum(x)
    return error(op, formula, torch.zeros(1, 5), src)


def one_row_index():
    index = torch.randint(6, (129, 1)).T
    hit = torch.arange(6)[:, None] == index
    op, formula = lambda x, src: x.scatter_reduce(0, index, src, "amax"), lambda x, src: src.where(hit & (src > x), x)
    return error(op, formula, normal(6, 129), normal(1, 129))


def many_regions(name):
    op = getattr(pytest.importorskip("torchvision").ops, name)
    boxes = torch.tensor([0, 0, 0, 1, 1], dtype=HALF).repeat(8192, 1)
    # Every region covers the only pixel, so each output is that pixel.
    x = torch.ones(1, 1, 1, 1, dtype=HALF)
    return error(lambda x: op(x, boxes, 1), lambda x: x.expand(8192, 1, 1, 1), x, draw=positive)


def long_deformable_convolution():
    op = pytest.importorskip("torchvision").ops.deform_conv2d
    x, weight = torch.zeros(1, 4611, 1, 2, dtype=HALF), positive(1, 4611, 1, 1, dtype=HALF)
    x[..., 1] = 1
    offset = torch.tensor([0, 0.25], dtype=HALF).view(1, 2, 1, 1).requires_grad_()
    op(x, offset, weight, stride=2).backward()
    # The image rises by 1 from one column to the next, in every channel.
    return distance(offset.grad[0, 1], weight.double().sum())


def muon_momentum():
    param = torch.zeros(12, 40, dtype=BF16)
    param.grad = normal(12, 40, dtype=BF16)
    optimizer = torch.optim.Muon([param], momentum=0.75, nesterov=False)
    optimizer.step()
    return distance(optimizer.state[param]["momentum_buffer"], 0.25 * param.grad.double())


def first_step(optimizer, dtype=torch.float32, transposed=False, width=21):
    param, grad = torch.zeros(6, 21, dtype=dtype), normal(6, width, dtype=dtype)[:, :21]
    param.grad = grad.T.contiguous().T if transposed else grad
    getattr(torch.optim, optimizer)([param], lr=0.5, fused=True).step()
    return distance(param, -0.5 * (grad if optimizer == "SGD" else grad.sign()).double())


def hot_token(op, dtype, draw):
    tokens = torch.zeros(4096, 1, dtype=torch.int64)
    return error(
        lambda table: op(tokens, table).view(4096, 4),
        lambda table: table.expand(4096, 4),
        normal(1, 4, dtype=dtype),
        draw=draw,
    )


def cancelling(*shape, dtype):
    """Ten rows of 8,192 and ten of -8,192, whose sum fits float16 only at its end."""
    values = torch.zeros(shape, dtype=dtype)
    values[:10], values[10:20], values[20] = 8192, -8192, 1
    return values


def bag_frequencies():
    tokens, table, seed = torch.randint(9, (6, 5)) // 2 * 2, normal(9, 4).requires_grad_(), normal(6, 4)
    F.embedding_bag(tokens, table, mode="sum", scale_grad_by_freq=True).backward(seed)
    counts = F.one_hot(tokens, 9).sum(1).double()
    return distance(table.grad, (counts / counts.sum(0).clamp(min=1)).T @ seed.double())


def layer_norm(x, draw):
    def formula(x, weight, bias):
        centred = x - x.mean(1, True)
        return centred / (centred.square().mean(1, True) + 1e-5).sqrt() * weight + bias

    return error(
        lambda x, *affine: F.layer_norm(x, (48,), *affine), formula, x, *normal(2, 48, dtype=x.dtype), draw=draw
    )


def skipped_first_step():
    param, scaler = torch.zeros(67, requires_grad=True), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD([param], lr=1, momentum=0.875, dampening=0.5, fused=True)
    for slope in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(param.sum() * slope).backward()
        scaler.step(optimizer)
        scaler.update()
    return distance(param, -torch.ones(67).double())


def overhanging_window():
    rows, columns = (F.one_hot(torch.arange(length) // 3).double() for length in (7, 10))
    op = torch.compile(lambda x: F.avg_pool2d(x, 3, 3, ceil_mode=True))
    return error(op, lambda x: (rows / rows.sum(0)).T @ x @ (columns / columns.sum(0)), normal(2, 3, 7, 10))


class Difference(torch.autograd.Function):
    @staticmethod
    def forward(ctx, left, right):
        return 4 * left - right

    @staticmethod
    def backward(ctx, grad):
        return 4 * grad, -grad


def shared_input():
    return error(torch.compile(lambda x: Difference.apply(x, x)), lambda x: 3 * x, normal(6, 21))


POSITIVE, DIRTY = {"values": "positive"}, {"history": "dirty"}
TRANSPOSED_GRAD, PADDED_GRAD = {"grad.layout": "transposed"}, {"grad.layout": "padded"}
NARROW = {"kernel_size": 7, "stride": 2, "padding": 3, "channels": 16, "width": 1, "dtype": "bfloat16"}
LONG_BATCH = {"batch": 4611, "channels": 2, "height": 2, "width": 2, "kernel_size": 1, "padding": 0, "dtype": "float16"}
LONG_ROWS = {"height": 4611, "width": 2, "dtype": "bfloat16"}
EMPTY_ROWS = {"mask": "empty-rows", "target": "flash"}
HOT_TOKEN = {"indices": 4096, "tokens": "hot", "gradient": "ones", "dtype": "bfloat16"}
REGIONS = {"rois": 8192, "batch": 1, "channels": 1, "height": 2, "width": 2, "dtype": "float16"}

# name: (probe, settings, axes, the independent measure). A default scan must hold each of these cases.
SCANNED = {
    "batch-norm-strides": ("batch_norm_1d", {}, {"weight.layout": "sliced"}, sliced_weight),
    "nearest": ("interpolate", {"scale": 2.01, "batch": 1, "height": 70, "width": 90}, {}, nearest),
    "antialias": (
        "interpolate",
        {"mode": "linear", "scale": 0.5, "antialias": True, "width": 2},
        {},
        antialias_to_one_column,
    ),
    "short-index": ("scatter_reduce", {"reduce": "prod", "short_index": True}, {}, short_index),
    "short-index-tie": ("scatter_reduce", {"reduce": "amax", "short_index": True}, {}, unread_tie),
    "least-finite-row": ("masked_attention", EMPTY_ROWS | {"fill": "min"}, {}, lambda: masked_row(torch.finfo().min)),
    "infinite-row": ("masked_attention", EMPTY_ROWS | {"fill": "inf"}, {}, lambda: masked_row(-torch.inf)),
    "sliding-window": (
        "masked_attention",
        {"mask": "window", "fill": "inf", "queries": 640, "keys": 640, "batch": 1, "heads": 1},
        {},
        sliding_window,
    ),
    "depthwise-24": (
        "depthwise_conv",
        {"stride": 2, "groups": 24, "bias": False},
        {},
        lambda: convolution(normal(2, 24, 7, 10), normal(24, 1, 3, 3), stride=2, padding=1, groups=24),
    ),
    "repeated-index": ("index", {"indices": 24000, "rows": 3, "columns": 2, "dtype": "float16"}, {}, repeated_index),
    "embedding-sum": ("embedding", HOT_TOKEN, {}, lambda: hot_token(F.embedding, BF16, positive)),
    "embedding-overflow": (
        "embedding",
        {"indices": 20, "tokens": "hot", "gradient": "cancelling", "dtype": "float16"},
        {},
        lambda: hot_token(F.embedding, HALF, cancelling),
    ),
    "bag-sum": ("embedding_bag", HOT_TOKEN | {"bags": 512}, {}, lambda: hot_token(F.embedding_bag, BF16, positive)),
    "bag-frequencies": ("embedding_bag", {"scale_grad_by_freq": True}, {}, bag_frequencies),
    "layer-norm-rows": (
        "layer_norm",
        {"rows": 4096, "grad_mean": 1, "dtype": "bfloat16"},
        {},
        lambda: layer_norm(normal(4096, 48, dtype=BF16), positive),
    ),
    "layer-norm-mean": (
        "layer_norm",
        {"rows": 1024, "mean": 300, "dtype": "bfloat16"},
        {},
        lambda: layer_norm((normal(1024, 48) + 300).to(BF16), normal),
    ),
    "skipped-first-step": ("grad_scaler", {"target": "fused", "skip_first": True}, {}, skipped_first_step),
    "fused-sgd-bfloat16": ("sgd", {"target": "fused", "dtype": "bfloat16"}, {}, lambda: first_step("SGD", BF16)),
    "muon-momentum": ("muon", {"nesterov": False, "dtype": "bfloat16"}, {}, muon_momentum),
    "fused-sgd-padded": ("sgd", {"target": "fused"}, PADDED_GRAD, lambda: first_step("SGD", width=42)),
    "fused-adam-padded": ("adam", {"target": "fused"}, PADDED_GRAD, lambda: first_step("Adam", width=42)),
    "fused-adamw-padded": ("adamw", {"target": "fused"}, PADDED_GRAD, lambda: first_step("AdamW", width=42)),
}
FURTHER = {
    "fused-sgd-strides": ("sgd", {"target": "fused"}, TRANSPOSED_GRAD, lambda: first_step("SGD", transposed=True)),
    "fused-adam-strides": ("adam", {"target": "fused"}, TRANSPOSED_GRAD, lambda: first_step("Adam", transposed=True)),
    "fused-adamw-strides": (
        "adamw",
        {"target": "fused"},
        TRANSPOSED_GRAD,
        lambda: first_step("AdamW", transposed=True),
    ),
    "taps-on-padding": (
        "conv2d",
        NARROW,
        DIRTY,
        lambda: convolution(normal(2, 16, 7, 1, dtype=BF16), normal(4, 16, 7, 7, dtype=BF16), stride=2, padding=3),
    ),
    "conv2d-batch": ("conv2d", LONG_BATCH, POSITIVE, lambda: long_convolution(2, HALF)),
    "conv3d-batch": (
        "conv3d",
        LONG_BATCH | {"depth": 2, "out_channels": 2},
        POSITIVE,
        lambda: long_convolution(3, HALF),
    ),
    "conv3d-shallow": (
        "conv3d",
        {"channels": 64, "depth": 2, "height": 4, "width": 4, "out_channels": 2, "dtype": "bfloat16"},
        DIRTY,
        lambda: convolution(normal(2, 64, 2, 4, 4, dtype=BF16), normal(2, 64, 3, 3, 3, dtype=BF16), padding=1),
    ),
    "conv-transpose-batch": ("conv_transpose", LONG_BATCH, POSITIVE, long_transposed_convolution),
    "attention-queries": (
        "attention",
        {"queries": 200_000, "keys": 2, "batch": 1, "heads": 1, "head_dim": 2, "dtype": "bfloat16"},
        {"values": "one-signed"},
        lambda: attention(torch.zeros(200_000, 2), BF16, positive),
    ),
    "replicated-border": (
        "pad",
        {"mode": "replicate", "dims": 1, "width": 1, "after": 2000, "dtype": "bfloat16"},
        {"values": "one-signed"},
        lambda: error(
            lambda x: F.pad(x, (0, 2000), "replicate"),
            lambda x: x.expand(2, 3, 2001),
            normal(2, 3, 1, dtype=BF16),
            draw=positive,
        ),
    ),
    "batch-norm-mean": (
        "batch_norm",
        LONG_ROWS,
        POSITIVE,
        lambda: normalised(batch_norm, (0, 2, 3), positive(2, 3, 4611, 2, dtype=BF16)),
    ),
    "group-norm-mean": (
        "group_norm",
        LONG_ROWS,
        POSITIVE,
        lambda: normalised(group_norm, (1, 2, 3), positive(2, 3, 4611, 2, dtype=BF16)),
    ),
    "instance-norm-mean": (
        "instance_norm",
        LONG_ROWS,
        POSITIVE,
        lambda: normalised(instance_norm, (2, 3), positive(2, 3, 4611, 2, dtype=BF16)),
    ),
    "instance-norm-strides": (
        "instance_norm",
        {"batch": 1},
        {"grad_output.layout": "channels_last"},
        lambda: normalised(instance_norm, (2, 3), normal(1, 3, 7, 10), channels_last),
    ),
    "batch-norm-overflow": (
        "batch_norm",
        {"dtype": "float16"},
        {"values": "large"},
        lambda: normalised(batch_norm, (0, 2, 3), 32 * normal(2, 3, 7, 10, dtype=HALF), normal),
    ),
    "rms-norm-overflow": ("rms_norm", {"dtype": "float16", "affine": False}, {"values": "small"}, small_rms_norm),
    "grid-coordinates": ("grid_sample", {"width": 4611, "dtype": "float16"}, {}, wide_grid_sample),
    "adaptive-average": ("adaptive_avg_pool", LONG_ROWS | {"dims": 3}, POSITIVE, long_adaptive_average),
    "adaptive-maximum": ("adaptive_max_pool", {"width": 129, "dtype": "bfloat16"}, {}, wide_adaptive_maximum),
    "index-strides": (
        "scatter_reduce",
        {"reduce": "amax", "indices": 1, "columns": 129},
        {"index.layout": "transposed"},
        one_row_index,
    ),
    "index-add": (
        "index_add",
        {"indices": 4611, "rows": 3, "columns": 2, "dtype": "bfloat16"},
        POSITIVE,
        repeated_index_add,
    ),
    **{
        name: (name, REGIONS, {"values": "one-signed"}, partial(many_regions, name))
        for name in ("roi_pool", "ps_roi_pool", "ps_roi_align")
    },
    "roi_align": (
        "roi_align",
        {"rois": 8192, "dtype": "float16"},
        {"values": "one-signed"},
        partial(many_regions, "roi_align"),
    ),
    "adaptive-upward": (
        "adaptive_max_pool",
        {"height": 1, "width": 1, "output_size": 40, "dtype": "bfloat16"},
        {"values": "one-signed"},
        lambda: error(
            partial(F.adaptive_max_pool2d, output_size=40),
            lambda x: x.expand(2, 3, 40, 40),
            normal(2, 3, 1, 1, dtype=BF16),
            draw=positive,
        ),
    ),
    "deform-channels": (
        "deform_conv2d",
        {"channels": 4611, "batch": 1, "height": 2, "width": 2, "dtype": "float16"},
        {"values": "one-signed"},
        long_deformable_convolution,
    ),
    "label-count": (
        "nll_loss",
        {"rows": 65_601, "classes": 3, "dtype": "float16"},
        {},
        lambda: error(
            partial(F.nll_loss, target=torch.zeros(65_601, dtype=torch.int64)),
            lambda x: -x[:, 0].mean(),
            normal(65_601, 3, dtype=HALF),
            draw=positive,
        ),
    ),
    "compiled-shared-input": ("custom_function", {"shared": True}, {"compile": "on"}, shared_input),
    "compiled-overhang": (
        "avg_pool",
        {"stride": 3, "padding": 0, "ceil_mode": True},
        {"compile": "on"},
        overhanging_window,
    ),
}


def tangent_of(fn, along):
    return lambda x: torch.func.jvp(fn, (x,), (along.to(x.dtype),))[1]


def tangent_error(fn, x):
    """The relative error of forward mode, against central differences in float64."""
    along, wide = normal(*x.shape).to(x.dtype), x.double()
    return distance(
        tangent_of(fn, along)(x), (fn(wide + 1e-6 * along.double()) - fn(wide - 1e-6 * along.double())) / 2e-6
    )


def norm_tangent(norm):
    return tangent_error(tangent_of(norm, normal(4, 3, 5)), normal(4, 3, 5).double())


def second_backward_error(gradient, x):
    """The relative error of the backward pass through `gradient`, against central differences of it."""
    x, along = x.double().requires_grad_(), normal(*x.shape).double()
    weights = torch.randn_like(first := gradient(x))
    slopes = (gradient(x + 1e-6 * along) - gradient(x - 1e-6 * along)) / 2e-6
    return distance((torch.autograd.grad(first, x, weights)[0] * along).sum(), (slopes * weights).sum())


def weight_norm_second():
    lengths, given = positive(4, 1).double(), normal(4, 3).double()

    def gradient(v):
        return torch.autograd.grad(torch._weight_norm(v, lengths, 0), v, given, create_graph=True)[0]

    return second_backward_error(gradient, normal(4, 3))


def frequency_second():
    table = normal(2, 3).double().requires_grad_()

    def gradient(given):
        rows = F.embedding(torch.tensor([0, 0, 0, 1]), table, scale_grad_by_freq=True)
        return torch.autograd.grad(rows, table, given, create_graph=True)[0]

    return second_backward_error(gradient, normal(4, 3))


def product_tangent():
    index = torch.tensor([0, 0, 1, 2])
    return tangent_error(lambda x: x.new_ones(3).scatter_reduce(0, index, x, "prod"), positive(4).double())


def label_tangent():
    """A sum that is rounded once is at most 0.4% off. These terms cancel, as tangents do."""
    labels = torch.zeros(10, dtype=torch.int64)
    return max(tangent_error(lambda x: F.nll_loss(x, labels), normal(10, 1, dtype=BF16)) for _ in range(100))


SECOND, FORWARD = {"second_order": "on"}, {"forward_mode": "on"}
HIGHER_ORDER = {
    "layer-norm-tangent": ("layer_norm", {}, SECOND, lambda: norm_tangent(lambda x: F.layer_norm(x, [5]))),
    "batch-norm-tangent": ("batch_norm_1d", {}, SECOND, lambda: norm_tangent(lambda x: batch_norm(x, None))),
    "instance-norm-tangent": ("instance_norm", {}, SECOND, lambda: norm_tangent(F.instance_norm)),
    "group-norm-tangent": ("group_norm", {}, SECOND, lambda: norm_tangent(lambda x: F.group_norm(x, 1))),
    "weight-norm-second": ("weight_norm", {}, SECOND, weight_norm_second),
    "frequency-second": ("embedding", {"scale_grad_by_freq": True}, SECOND, frequency_second),
    "product-tangent": ("scatter_reduce", {"reduce": "prod"}, FORWARD, product_tangent),
    "label-tangent": ("nll_loss", {"dtype": "bfloat16"}, FORWARD, label_tangent),
}
KINDS = SCANNED | FURTHER | HIGHER_ORDER


def case_of(kind):
    probe, settings, axes, _ = KINDS[kind]
    return make_case(configured(installed().find(probe), settings), axes)


def measured(kind):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return KINDS[kind][3]()


@pytest.mark.parametrize("kind", KINDS)
def test_a_case_is_a_finding_exactly_where_a_formula_shows_torch_wrong(kind):
    if "compile" in case_of(kind).axes and os.name == "nt" and not shutil.which("cl"):
        pytest.skip("Inductor needs MSVC on the path")
    result = examine(case_of(kind), CPU)
    if result.status == "skip" and ("not implemented" in result.message or "this torch has no" in result.message):
        pytest.skip(result.message)
    found = measured(kind)
    assert result.status in (("fail", "warn") if found > WRONG else ("pass",)), (found, result.message)


@pytest.mark.parametrize("kind", SCANNED)
def test_the_default_scan_holds_the_case(kind):
    case = case_of(kind)
    assert case in profile("default").narrowed([case.probe], []).planned()[0]


@pytest.mark.parametrize("kind", ["fused-sgd-strides", "fused-adam-strides", "instance-norm-strides"])
def test_the_default_scan_meets_a_fault_that_needs_two_conditions(kind):
    wanted = case_of(kind)
    cases, _ = profile("default").narrowed([wanted.probe], []).planned()
    meeting = [case for case in cases if case.target == wanted.target and wanted.axes.items() <= case.axes.items()]
    assert any(examine(case, CPU).status == "fail" for case in meeting) == (measured(kind) > WRONG)


@pytest.mark.parametrize("kind", ["compiled-overhang", "compiled-shared-input"])
def test_the_deep_scan_holds_the_case(kind):
    case = case_of(kind)
    assert case in plan(installed().find(case.probe), {}, axes=ALL)


def test_a_backward_that_raises_is_an_error():
    x = normal(10, 13, 5, 3).mT.requires_grad_()
    try:
        F.nll_loss(x, torch.zeros(10, 3, 5, dtype=torch.int64)).backward()
        expected = "pass"
    except RuntimeError:
        expected = "error"
    case = make_case(configured(installed().find("nll_loss"), {"pixels": 5}), {"input.layout": "transposed"})
    assert examine(case, CPU).status == expected


def test_group_norm_loses_float32_precision_on_a_channels_last_input_with_a_large_mean():
    x = torch.randn(1, 8, 32, 64, generator=torch.Generator().manual_seed(0)) + 16
    groups = x.double().view(1, 2, -1)
    exact = ((groups - groups.mean(-1, True)) / (groups.var(-1, False, True) + 1e-5).sqrt()).view_as(x)
    dense, channels_last = (distance(F.group_norm(t, 2), exact) for t in (x, x.to(memory_format=torch.channels_last)))
    probe = configured(installed().find("group_norm"), {"batch": 1, "channels": 4, "height": 128, "width": 64})
    result = examine(make_case(probe, {"input.layout": "channels_last", "values": "offset"}), CPU)
    assert result.is_finding == (channels_last > 10 * dense), (dense, channels_last, result.message)


def test_the_tail_of_tanh_is_no_finding():
    """Its slope comes from the rounded output, as in any kernel."""
    for dtype in ("float32", "float16", "bfloat16"):
        case = make_case(configured(installed().find("tanh"), {"dtype": dtype}), {"values": "large"})
        assert examine(case, CPU).status == "pass"
