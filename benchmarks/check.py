"""Times `gradlint.check` against one forward and backward pass of the same function, sound and with a wrong backward.

python benchmarks/check.py [NAME ...]
"""

import sys
import time

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import resnet18
from torchvision.ops import roi_align

import gradlint


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient if gradient.dtype == torch.float64 else gradient * 2


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def pooled(rois):
    corners = torch.randint(0, 100, (rois, 2)).float()
    boxes = torch.cat([torch.zeros(rois, 1), corners, corners + 56], 1)
    return lambda x: roi_align(x, boxes, 7, 0.25, 2)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias)


WORKLOADS = {
    "gelu 1k": lambda: (F.gelu, leaves((32, 32))),
    "gelu 4M": lambda: (F.gelu, leaves((2048, 2048))),
    "layer_norm 4096x768": lambda: (layer_norm, leaves((4096, 768), (768,), (768,))),
    "linear 64": lambda: (F.linear, leaves((64, 64), (64, 64))),
    "linear 1024": lambda: (F.linear, leaves((1024, 1024), (1024, 1024))),
    "linear 1024 bfloat16": lambda: (F.linear, leaves((1024, 1024), (1024, 1024), dtype=torch.bfloat16)),
    "conv2d 16x64x32x32": lambda: (F.conv2d, leaves((16, 64, 32, 32), (64, 64, 3, 3))),
    "attention 8x512x64": lambda: (F.scaled_dot_product_attention, leaves(*[(1, 8, 512, 64)] * 3)),
    "roi_align 512 RoIs": lambda: (pooled(512), leaves((1, 64, 50, 50))),
    "transformer layer": lambda: (nn.TransformerEncoderLayer(256, 4, 1024, 0.0, "gelu"), leaves((128, 8, 256))),
    "resnet18": lambda: (resnet18(), leaves((4, 3, 64, 64))),
}


def fastest(call, seconds=1.0):
    times, until = [], time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < until:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return min(times)


def measure(name):
    torch.manual_seed(0)
    fn, inputs = WORKLOADS[name]()
    trained = [*inputs, *(fn.parameters() if isinstance(fn, nn.Module) else ())]
    seed = torch.randn_like(fn(*inputs))

    def faulty(first, *rest):
        return fn(Doubled.apply(first), *rest)

    plain = fastest(lambda: torch.autograd.grad(fn(*inputs), trained, seed), 0.3)
    row = f"{name:24}{plain * 1e3:9.2f} ms"
    for function in (fn, faulty):
        status = gradlint.check(function, *inputs).results[0].status
        spent = fastest(lambda function=function: gradlint.check(function, *inputs), 0.3)
        row += f"{spent * 1e3:9.1f} ms{spent / plain:6.1f}x {status:5}"
    print(row, flush=True)


if __name__ == "__main__":
    print(f"{'':24}{'one pass':>12}{'check':>12}{'':13}{'check, faulty':>14}")
    for name in WORKLOADS:
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            measure(name)
