"""Judges Liger-Kernel's Triton kernels with no reference, as they are and with faults planted in their backward.

It needs `pip install liger-kernel triton`. On a CPU the kernels run in Triton's interpreter.

python benchmarks/closed_kernels.py [NAME ...] [--device D] [--dtype float32,float16,bfloat16]
"""

import argparse
import os
import sys
import time

import numpy
import torch

import gradlint

TOKENS, WIDTH, VOCABULARY, HEADS = 8, 128, 200, 2


def zeroed_tile(gradient):
    gradient[..., 2:4, 8:16] = 0
    return gradient


def halved_last_row(gradient):
    gradient[(-1,) * (gradient.dim() - 1)] *= 0.5
    return gradient


FAULTS = {"2% scale": lambda gradient: gradient * 1.02, "tile": zeroed_tile, "last row": halved_last_row}


def with_fault(function, fault):
    """Returns a subclass of a Function whose first gradient goes through `fault`."""

    def backward(ctx, *grad_outputs):
        first, *others = function.backward(ctx, *grad_outputs)
        return fault(first.clone()), *others

    return type(function.__name__, (function,), {"backward": staticmethod(backward)})


def use_interpreter():
    """Turns Triton's interpreter on, and gives it two things that a GPU has and that these kernels use."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    libdevice.rsqrt = lambda x: tl.math.rsqrt(x)
    converted = interpreter._implicit_cvt

    def with_floats_as_tensors(argument):
        if not isinstance(argument, float):
            return converted(argument)
        return tl.tensor(interpreter.TensorHandle(numpy.array([argument], numpy.float32), tl.float32), tl.float32)

    interpreter._implicit_cvt = with_floats_as_tensors


def kernels(device, dtype):
    """Returns each Function with its arguments, by name."""
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction
    from liger_kernel.ops.rope import LigerRopeFunction
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    def leaf(*shape, std=1.0):
        return (std * torch.randn(shape)).to(device, dtype).requires_grad_()

    def heads():
        return leaf(1, TOKENS, HEADS, WIDTH // HEADS).detach().transpose(1, 2).requires_grad_()

    torch.manual_seed(0)
    angles = (6 * torch.rand(1, TOKENS, WIDTH // HEADS // 2)).repeat(1, 1, 2).to(device, dtype)
    labels = torch.randint(VOCABULARY, (TOKENS,)).to(device)
    head = leaf(VOCABULARY, WIDTH, std=WIDTH**-0.5)
    return {
        "rms_norm": (LigerRMSNormFunction, [leaf(TOKENS, WIDTH), leaf(WIDTH), 1e-6]),
        "swiglu": (LigerSiLUMulFunction, [leaf(TOKENS, WIDTH), leaf(TOKENS, WIDTH)]),
        "rope": (LigerRopeFunction, [heads(), heads(), angles.cos(), angles.sin()]),
        "cross_entropy": (LigerCrossEntropyFunction, [leaf(TOKENS, VOCABULARY), labels, None]),
        "fused_linear_cross_entropy": (LigerFusedLinearCrossEntropyFunction, [leaf(TOKENS, WIDTH), head, labels]),
    }


def checked(function, arguments):
    return gradlint.check(function.apply, *arguments).results[0]


def watched(function, arguments):
    with gradlint.watch(save=False) as watcher:
        # These kernels overwrite their inputs.
        outputs = function.apply(*(each.clone() if torch.is_tensor(each) else each for each in arguments))
        outputs = [each for each in (outputs if isinstance(outputs, tuple) else [outputs]) if each is not None]
        torch.autograd.backward(outputs, [torch.rand_like(output) + 0.5 for output in outputs])
    return next(result for result in watcher.report.results if result.op == function.__name__)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    if options.device == "cpu":
        use_interpreter()
    print("| kernel | dtype | by | sound | resolution | seconds |", " | ".join(FAULTS), "|")
    print("|---" * (6 + len(FAULTS)) + "|")
    is_right = True
    for dtype in options.dtype.split(","):
        for name, (function, arguments) in kernels(options.device, getattr(torch, dtype)).items():
            for label, judge in {"check": checked, "watch": watched}.items():
                if options.names and name not in options.names:
                    continue
                started = time.perf_counter()
                sound = judge(function, arguments)
                seconds = time.perf_counter() - started
                resolution = max((gradient.resolution or 0 for gradient in sound.gradients), default=0)
                faulty = [judge(with_fault(function, fault), arguments).status for fault in FAULTS.values()]
                cells = [name, dtype, label, sound.status, f"{resolution:.2%}" if resolution else "-", f"{seconds:.1f}"]
                print("|", " | ".join([*cells, *faulty]), "|", sound.message, flush=True)
                is_right &= sound.status == "pass" and set(faulty) == {"fail"}
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
