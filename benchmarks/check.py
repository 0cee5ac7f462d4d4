"""Times `gradlint.check` in multiples of one forward and backward pass, at two sizes, beside its floor and gradcheck.

The floor is what no check against float64 can do without: the real pass, one in float64, and one more float64 forward.

python benchmarks/check.py [NAME ...] [--device D]
"""

import argparse
import time
from copy import deepcopy
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import nn

import gradlint
from gradlint.device.discovery import resolve_device
from gradlint.device.runtime import select, supported_dtype, synchronize


class WrongVerdict(Exception):
    pass


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient if gradient.dtype == torch.float64 else gradient * 2


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def resnet18():
    import torchvision

    return torchvision.models.resnet18()


def pooled(rois):
    from torchvision.ops import roi_align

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
    "gelu, 100 x 1024": lambda n: (F.gelu, leaves((100 * n, 1024))),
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


def fastest(device, call, seconds=0.3):
    times, until = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < until:
        started = time.perf_counter()
        call()
        synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times)


def one_pass(fn, inputs, seeds):
    trained = [*inputs, *(fn.parameters() if isinstance(fn, nn.Module) else ())]
    return torch.autograd.grad(fn(*inputs), trained, seeds)


def widened(tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


def measure(fn, inputs):
    """Returns the cells of a row: a pass in milliseconds, four costs in passes, and gradcheck's time over check's."""
    outputs, is_module = fn(*inputs), isinstance(fn, nn.Module)
    seeds = [torch.randn_like(output) for output in (outputs if isinstance(outputs, tuple) else [outputs])]
    device = inputs[0].device
    timed, has_float64 = partial(fastest, device), supported_dtype(device, "float64")
    wide = deepcopy(fn).double() if is_module and has_float64 else fn

    def floor():
        one_pass(fn, inputs, seeds)
        one_pass(wide, widened(inputs), widened(seeds))
        wide(*widened(inputs))

    def faulty(first, *rest):
        return fn(Doubled.apply(first), *rest)

    def checked(function, status):
        (result,) = gradlint.check(function, *inputs).results
        if result.status != status:
            raise WrongVerdict(f"expected {status}, not {result.status}: {result.message}")

    def gradcheck():
        torch.autograd.gradcheck(fn, widened(inputs), fast_mode=True, nondet_tol=1e-6)

    plain = timed(partial(one_pass, fn, inputs, seeds))
    calls = [floor if has_float64 else None, partial(checked, fn, "pass"), partial(checked, faulty, "fail")]
    # It does not see a module's parameters, and after any mismatch it builds the whole Jacobian.
    calls.append(gradcheck if has_float64 and not is_module else None)
    passes = [timed(call) / plain if call else None for call in calls]
    _, of_check, _, of_gradcheck = passes
    speedup = of_gradcheck and of_gradcheck / of_check
    return [f"{plain * 1e3:.2f}", *(f"{figure:.1f}" if figure else "" for figure in (*passes, speedup))]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="part of a function's name; default: all")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    device, wrong = resolve_device(options.device), []
    select(device)
    chosen = [name for name in WORKLOADS if not options.names or any(word in name for word in options.names)]
    print("| function | batch | one pass, ms | floor | `check` | on a finding | `gradcheck` | times as fast |")
    print("|---" + "|--:" * 7 + "|")
    for name, times in product(chosen, (1, 10)):
        torch.manual_seed(0)
        try:
            with device:
                fn, inputs = WORKLOADS[name](times)
            cells = measure(fn, inputs)
        except ModuleNotFoundError as error:
            cells = [f"not run: {error}"]
        except WrongVerdict as error:
            wrong.append(name)
            cells = [str(error)]
        print(f"| {name} | {times} | {' | '.join(cells)} |", flush=True)
    if wrong:
        raise SystemExit(f"wrong verdicts: {'; '.join(dict.fromkeys(wrong))}")


if __name__ == "__main__":
    main()
