"""Times `gradlint.check` in multiples of one forward and backward pass, at two sizes, beside its floor and gradcheck.

The floor is what no check against float64 can do without: the real pass, one in float64, and one more float64 forward.

python benchmarks/check.py [NAME ...]
"""

import sys
import time
from copy import deepcopy
from functools import partial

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
    return lambda x: roi_align(x, boxes.to(x.dtype), 7, 0.25, 2)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias)


def swiglu(gate, up):
    return F.silu(gate) * up


# Each takes 1 or 10, by which it multiplies its batch. The last three were first timed after the tuning.
WORKLOADS = {
    "gelu, 32 x 32": lambda n: (F.gelu, leaves((32 * n, 32))),
    "gelu, 400 x 1024": lambda n: (F.gelu, leaves((400 * n, 1024))),
    "layer_norm, 400 x 768": lambda n: (layer_norm, leaves((400 * n, 768), (768,), (768,))),
    "linear, 100 x 1024": lambda n: (F.linear, leaves((100 * n, 1024), (1024, 1024))),
    "linear, bfloat16": lambda n: (F.linear, leaves((100 * n, 1024), (1024, 1024), dtype=torch.bfloat16)),
    "conv2d, 2 x 64 x 32 x 32": lambda n: (F.conv2d, leaves((2 * n, 64, 32, 32), (64, 64, 3, 3))),
    "attention, 1 x 512 x 64": lambda n: (F.scaled_dot_product_attention, leaves(*[(1, n, 512, 64)] * 3)),
    "roi_align, 51 RoIs": lambda n: (pooled(51 * n), leaves((1, 64, 50, 50))),
    "transformer layer": lambda n: (nn.TransformerEncoderLayer(256, 4, 1024, 0.0, "gelu"), leaves((128, n, 256))),
    "resnet18, 2 x 64 x 64": lambda n: (resnet18(), leaves((2 * n, 3, 64, 64))),
    "swiglu, 150 x 2816": lambda n: (swiglu, leaves(*[(150 * n, 2816)] * 2)),
    "log_softmax, 30 x 32000": lambda n: (partial(F.log_softmax, dim=1), leaves((30 * n, 32000))),
    "gru, 40 x 6 x 200": lambda n: (nn.GRU(200, 200), leaves((40, 6 * n, 200))),
}


def fastest(call, seconds=0.3):
    times, until = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < until:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return min(times)


def one_pass(fn, inputs, seeds):
    trained = [*inputs, *(fn.parameters() if isinstance(fn, nn.Module) else ())]
    return torch.autograd.grad(fn(*inputs), trained, seeds)


def widened(tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


def measure(fn, inputs):
    """Milliseconds for a pass, and then in passes: the floor, check, check of a wrong backward, and gradcheck."""
    outputs, is_module = fn(*inputs), isinstance(fn, nn.Module)
    seeds = [torch.randn_like(output) for output in (outputs if isinstance(outputs, tuple) else [outputs])]
    wide = deepcopy(fn).double() if is_module else fn

    def floor():
        one_pass(fn, inputs, seeds)
        one_pass(wide, widened(inputs), widened(seeds))
        wide(*widened(inputs))

    def faulty(first, *rest):
        return fn(Doubled.apply(first), *rest)

    def checked(function, status):
        (result,) = gradlint.check(function, *inputs).results
        if result.status != status:
            raise SystemExit(f"expected {status}, not {result.status}: {result.message}")

    plain = fastest(partial(one_pass, fn, inputs, seeds))
    calls = [floor, partial(checked, fn, "pass"), partial(checked, faulty, "fail")]
    # It does not see a module's parameters, and after any mismatch it builds the whole Jacobian.
    peer = "" if is_module else fastest(lambda: torch.autograd.gradcheck(fn, widened(inputs), fast_mode=True))
    return [f"{plain * 1e3:.2f}", *(f"{fastest(call) / plain:.1f}" for call in calls), peer and f"{peer / plain:.1f}"]


if __name__ == "__main__":
    print("| function | batch | one pass, ms | floor | `check` | on a finding | `gradcheck` |\n|---" + "|--:" * 6 + "|")
    for name, make in WORKLOADS.items():
        for times in (1, 10) if not sys.argv[1:] or any(word in name for word in sys.argv[1:]) else ():
            torch.manual_seed(0)
            print(f"| {name} | {times} | {' | '.join(measure(*make(times)))} |", flush=True)
