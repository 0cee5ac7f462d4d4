"""Sweeps Liger-Kernel's Triton kernels, and confirms each finding in plain torch, without gradlint.

    pip install liger-kernel==0.8.7
    TRITON_INTERPRET=1 OMP_NUM_THREADS=1 python benchmarks/liger_sweep.py [KERNEL ...]

It runs on the CPU, in float32, in Triton's interpreter, and takes about five minutes. `--confirm-only` leaves out the
sweeps. A confirmation gives the relative error of Liger against plain torch, beside that of a control which lacks
the trigger. Softmax and KL divergence are quick enough for `sweep=True`, which adds `long_sum` and `threshold`.
"""

from __future__ import annotations

import argparse
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton.language as tl
from liger_kernel.ops import cross_entropy, geglu, kl_div, layer_norm, rms_norm, rope, softmax, swiglu

import gradlint

EPS = 1e-6
QUICK = ("layout", "values", "special", "requires_grad", "history", "repeat", "forward_mode", "second_order")
TILED = (*QUICK, "tile")


class Scalar(float):
    """SwiGLU's kernel calls `.to` on a float argument, which the interpreter leaves as a Python float."""

    def to(self, dtype):
        return float(self)


swiglu.float = Scalar
# The interpreter has no libdevice.
rms_norm.rsqrt = layer_norm.rsqrt = lambda v: tl.rsqrt(v)
geglu.tanh = lambda v: 2 / (1 + tl.exp(-2 * v)) - 1


@dataclass
class Kernel:
    fn: Callable
    reference: Callable
    example: Callable
    confirmations: tuple[Callable, ...] = ()
    axes: tuple[str, ...] | bool = TILED


def normal(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def liger_rms_norm(x, weight, in_place):
    return rms_norm.LigerRMSNormFunction.apply(x, weight, EPS, 0.0, "llama", in_place)


def plain_rms_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight


def liger_rope(q, k, angles):
    return rope.LigerRopeFunction.apply(q, k, *tables(angles))


def plain_rope(q, k, angles):
    cos, sin = (table.unsqueeze(1) for table in tables(angles))
    return tuple(x * cos + torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1) * sin for x in (q, k))


def tables(angles):
    """Returns RoPE's cosines and sines, whose two halves must be equal."""
    half = angles.chunk(2, -1)[0]
    both = torch.cat([half, half], -1)
    return both.cos(), both.sin()


def error(kernel, program):
    """Returns the relative error of `program(fn, *inputs)` with Liger's function, against the same with torch's."""
    results = []
    for fn in (kernel.fn, kernel.reference):
        torch.manual_seed(0)
        results.append(program(fn, *kernel.example()).detach())
    return float((results[0] - results[1]).norm() / results[1].norm())


def first(result):
    return result[0] if isinstance(result, tuple) else result


def gradient(y, x, **options):
    """Returns the gradient of a random weighting of `y`."""
    return torch.autograd.grad((y * torch.rand(y.shape)).sum(), x, **options)[0]


def plain_gradient(fn, x, *rest):
    return gradient(first(fn(x, *rest)), x)


def shared_grad_output(kernel):
    """An addition hands one grad_output to both of its branches, and the kernel overwrites it."""

    def program(fn, x, *rest, hook=None):
        # Clones keep any overwrite of the inputs out of this. The older branch runs its backward later.
        branch = x.sin()
        y = first(fn(x.clone(), *rest))
        if hook:
            y.register_hook(hook)
        total = y + branch
        return torch.autograd.grad(total, x, torch.empty_like(x).copy_(torch.rand(x.shape)))[0]

    return error(kernel, program), error(kernel, lambda *args: program(*args, hook=torch.clone))


def reused_input(kernel):
    """An earlier op has saved the input for its own backward, and the kernel overwrites it."""

    def program(fn, x, *rest, protect=lambda x: x):
        penalty = x.square().mean()
        y = first(fn(protect(x), *rest))
        return torch.autograd.grad(penalty + y.mean(), x)[0]

    return error(kernel, program), error(kernel, lambda *args: program(*args, protect=torch.clone))


def strided_logits(kernel):
    """The logits are column-major, so the forward copies them, and the copy does not require a gradient."""

    def program(fn, x, target):
        return gradient(fn(x.T.contiguous().T, target), x)

    return error(kernel, program), error(kernel, plain_gradient)


def expanded_logits(kernel):
    """All rows of the logits share their memory, so each row's gradient overwrites the next row's logits."""

    def program(fn, x, target, protect=lambda x: x):
        return gradient(fn(protect(x[:1].expand_as(x)), target), x)

    return error(kernel, program), error(kernel, lambda *args: program(*args, protect=torch.Tensor.contiguous))


def gradient_penalty(kernel):
    """A loss that contains a gradient gets no second derivative from the kernel, and no error is raised."""

    def program(fn, x, *rest):
        y = first(fn(x.clone(), *rest))
        slope = gradient(y.square(), x, create_graph=True)
        # The first term is there so that the loss has a graph in any case.
        return torch.autograd.grad(1e-6 * x.sum() + slope.square().sum(), x)[0]

    return error(kernel, program), error(kernel, plain_gradient)


def rope_example(token_major):
    """Transformers' attention passes q and k with tokens before heads in memory, which Liger does not copy."""
    q, k = torch.randn(1, 4, 3, 16), torch.randn(1, 2, 3, 16)
    if token_major:
        q, k = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k))
    return [q.requires_grad_(), k.requires_grad_(), torch.randn(1, 3, 16)]


KERNELS = {
    "swiglu": Kernel(
        lambda a, b: swiglu.LigerSiLUMulFunction.apply(a, b),
        lambda a, b: F.silu(a) * b,
        lambda: normal((3, 20), (3, 20)),
        (reused_input,),
    ),
    "geglu": Kernel(
        lambda a, b: geglu.LigerGELUMulFunction.apply(a, b),
        lambda a, b: F.gelu(a, approximate="tanh") * b,
        lambda: normal((3, 20), (3, 20)),
        (reused_input,),
    ),
    "rope": Kernel(liger_rope, plain_rope, lambda: rope_example(False), axes=QUICK),
    "rope_token_major": Kernel(
        liger_rope, plain_rope, lambda: rope_example(True), (reused_input, shared_grad_output), ("requires_grad",)
    ),
    "rms_norm_in_place": Kernel(
        lambda x, weight: liger_rms_norm(x, weight, True),
        plain_rms_norm,
        lambda: normal((3, 20), 20),
        (shared_grad_output,),
        QUICK,
    ),
    "rms_norm": Kernel(lambda x, weight: liger_rms_norm(x, weight, False), plain_rms_norm, lambda: normal((3, 20), 20)),
    "cross_entropy": Kernel(
        lambda x, target: cross_entropy.LigerCrossEntropyFunction.apply(x, target, None)[0],
        lambda x, target: F.cross_entropy(x, target),
        lambda: [*normal((3, 20)), torch.tensor([1, 7, 19])],
        (reused_input, strided_logits, expanded_logits),
    ),
    "softmax": Kernel(
        lambda x: softmax.LigerSoftmaxFunction.apply(x), lambda x: x.softmax(-1), lambda: normal((3, 20)), axes=True
    ),
    "kl_div": Kernel(
        lambda x, target: kl_div.LigerKLDivLossFunction.apply(x, target),
        lambda x, target: F.kl_div(x, target, reduction="batchmean"),
        lambda: [torch.randn(3, 20).log_softmax(-1).requires_grad_(), torch.randn(3, 20).softmax(-1)],
        axes=True,
    ),
    "layer_norm": Kernel(
        lambda x, weight, bias: layer_norm.LigerLayerNormFunction.apply(x, weight, bias, EPS),
        lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias, EPS),
        lambda: normal((3, 20), 20, 20),
        axes=QUICK,
    ),
}


def sweep(kernel):
    torch.manual_seed(0)
    results = gradlint.check(kernel.fn, *kernel.example(), reference=kernel.reference, sweep=kernel.axes).results
    counts = Counter(result.status for result in results)
    print(f"  axes: {'sweep=True' if kernel.axes is True else ', '.join(kernel.axes)}")
    print(f"  {len(results)} cases: {', '.join(f'{count} {status}' for status, count in counts.items())}")
    groups = defaultdict(list)
    for result in results:
        if result.status != "pass":
            # An overwrite is the cause even of a case whose own gradient is wrong, so count those apart.
            is_wrong = any(tensor.status == "fail" for tensor in (*result.gradients, *result.outputs))
            cause = result.cause or re.split("[(:;]", result.message)[0].strip()
            groups[f"{result.status}, {cause}{', with wrong results' if is_wrong else ''}"].append(result)
    for title, group in groups.items():
        simplest = min(group, key=lambda result: len(result.conditions))
        print(f"  {title}: {len(group)} cases. With {', '.join(simplest.conditions) or 'the example'}:")
        print(f"      {simplest.message}")


def confirm(kernel):
    for confirmation in (*kernel.confirmations, gradient_penalty):
        try:
            wrong, control = confirmation(kernel)
        except RuntimeError as refusal:
            print(f"  {confirmation.__name__}: not confirmed, it raises: {refusal}")
        else:
            verdict = "inconclusive" if not control < 1e-5 else "no fault" if wrong < 1e-3 else "confirmed"
            print(f"  {confirmation.__name__}: {verdict}, error {wrong:.3g}, control {control:.1g}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernels", nargs="*", metavar="KERNEL", help=", ".join(KERNELS))
    parser.add_argument("--confirm-only", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.kernels) - set(KERNELS):
        parser.error(f"unknown kernel: {', '.join(sorted(unknown))}")
    # The interpreter computes in NumPy, which warns of an overflow or a log of zero even in a masked lane.
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton")
    for name in arguments.kernels or KERNELS:
        print(name, flush=True)
        if not arguments.confirm_only:
            sweep(KERNELS[name])
        confirm(KERNELS[name])


if __name__ == "__main__":
    main()
