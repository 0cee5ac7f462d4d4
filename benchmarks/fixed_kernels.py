"""Times each fixed kernel, forward and backward, through `gradlint.ops` and under `patch()`, beside torch's own.

    python -m benchmarks.fixed_kernels [--device cuda] [--select roi_align,..] [--sizes small,held-out,..]

Errors are relative, in the L2 norm, against torch in float64. The floor is the time to read the inputs and write the
results at the speed of a large copy; work that fits in the cache can beat it. The means leave out
float16 roi_align on a CPU.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor

import gradlint
from benchmarks.kernel_pairs import DTYPES, SHAPES, Pair, roi_align
from gradlint import native

Call = Callable[[], object]


@contextmanager
def deterministic() -> Iterator[None]:
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def setting(side: str, name: str) -> AbstractContextManager[None]:
    return gradlint.patch(name) if side == "patch" else deterministic() if side == "deterministic" else nullcontext()


def seconds(calls: dict[str, Call], name: str, device: torch.device) -> dict[str, float]:
    """The best time of each side. They take turns to be fair: 3 to 20 turns of about 10 ms."""
    best, began = dict.fromkeys(calls, float("inf")), time.perf_counter()
    for turn in range(20):
        for side, call in calls.items():
            with setting(side, name):
                marks = [time.perf_counter()]
                # A second call finds the caches as the side's own work leaves them, unless one call is very long.
                while marks[-1] - marks[0] < (0.2 if len(marks) < 3 else 0.01):
                    call()
                    if device.type != "cpu":
                        getattr(torch, device.type).synchronize()
                    marks.append(time.perf_counter())
                    best[side] = min(best[side], marks[-1] - marks[-2])
        if turn >= 2 and time.perf_counter() - began > 0.25:
            break
    return best


def error(actual: list[Tensor], exact: list[Tensor]) -> float:
    return max(
        float((a.detach().double() - e.detach()).norm() / e.detach().norm()) for a, e in zip(actual, exact, strict=True)
    )


def measure(pair: Pair, name: str, dtype: torch.dtype) -> Iterator[tuple[str, dict[str, float], list[float], int]]:
    """For each direction: the time of each side, the errors of torch and of the fix, and the bytes that must move."""
    device, held = pair.inputs[0].device, sum(t.numel() for t in pair.inputs)
    sides = ["exact", "torch", "ops", *["patch"] * bool(pair.patched), *["deterministic"] * (device.type == "cuda")]
    inputs, forwards, outputs = {}, {}, {}
    for side in sides:
        kind = torch.float64 if side == "exact" else dtype
        inputs[side] = [t.to(dtype).to(kind, copy=True).requires_grad_(not pair.in_place) for t in pair.inputs]
        forwards[side] = partial(pair.fixed if side == "ops" else pair.stock, *inputs[side])
        with setting(side, name):
            outputs[side] = forwards[side]()

    def timed(direction: str, calls: dict[str, Call]) -> dict[str, float]:
        left_out = ("exact",) if direction in pair.patched else ("exact", "patch")
        return seconds({side: call for side, call in calls.items() if side not in left_out}, name, device)

    errors = [error([outputs[side]], [outputs["exact"]]) for side in ("torch", "ops")]
    moved = 2 * held if pair.in_place else (pair.read or held) + outputs["ops"].numel()
    yield "forward", timed("forward", forwards), errors, moved * dtype.itemsize
    if pair.in_place:
        return

    grad = torch.randn_like(outputs["ops"])
    backwards = {
        side: partial(torch.autograd.grad, output, inputs[side], grad.to(output.dtype), retain_graph=True)
        for side, output in outputs.items()
    }
    exact = backwards["exact"]()
    errors = [error(backwards[side](), exact) for side in ("torch", "ops")]
    moved = grad.numel() + held * (2 if pair.backward_reads_inputs else 1)
    yield "backward", timed("backward", backwards), errors, moved * dtype.itemsize


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--select", default=",".join(make.__name__ for make in SHAPES))
    parser.add_argument("--sizes", default=",".join(SHAPES[roi_align]))
    options = parser.parse_args()
    with options.device:
        source, target = torch.ones(1 << 26), torch.ones(1 << 26)
    bandwidth = 2 * source.nbytes / seconds({"copy": partial(target.copy_, source)}, "", options.device)["copy"]
    print(f"torch {torch.__version__} on {options.device}, {torch.get_num_threads()} threads, ", end="")
    print(f"{native.where(options.device)}; a copy moves {bandwidth / 1e9:.0f} GB/s\n")
    headings = ("torch ms", "ops ms", "floor ms", "ops gain", "patched", "torch err", "fixed err")
    print(f"{'':72}" + "".join(f"{heading:>10}" for heading in headings))

    gains: dict[tuple[str, str], list[float]] = defaultdict(list)
    makers = [make for make in SHAPES if make.__name__ in options.select.split(",")]
    chosen = [
        (make, size, shape) for make in makers for size in options.sizes.split(",") for shape in SHAPES[make][size]
    ]
    for make, size, shape in chosen:
        torch.manual_seed(0)
        with options.device:
            pair = make(*shape)
        for dtype in DTYPES:
            label = f"{make.__name__} {','.join(map(str, shape))} {size} {str(dtype).removeprefix('torch.')}"
            try:
                for direction, times, errors, moved in measure(pair, make.__name__, dtype):
                    gain = {side: times["torch"] / times[side] for side in ("ops", "patch") if side in times}
                    # torchvision's float16 CPU kernel is so slow that it would flatter the mean.
                    if (make, dtype, options.device.type) != (roi_align, torch.float16, "cpu"):
                        for side, ratio in gain.items():
                            gains[size, side].append(ratio)
                    cells = [f"{1e3 * t:.3f}" for t in (times["torch"], times["ops"], moved / bandwidth)]
                    cells += [f"{gain[side]:.2f}" if side in gain else "-" for side in ("ops", "patch")]
                    cells += [f"{e:.0e}" for e in errors]
                    if "deterministic" in times:
                        cells.append(f"  {times['deterministic'] / times['ops']:.2f}x deterministic mode")
                    print(f"{label:63}{direction:9}" + "".join(f"{cell:>10}" for cell in cells))
            except RuntimeError as failure:
                if "not implemented for" not in str(failure):
                    raise
                print(f"{label:63}torch has no kernel")
    for (size, side), ratios in gains.items():
        mean, slow = statistics.geometric_mean(ratios), sum(ratio < 0.9 for ratio in ratios)
        print(f"{size}, {side}: geometric mean {mean:.2f}, lowest {min(ratios):.2f}, {slow} of {len(ratios)} below 0.9")


if __name__ == "__main__":
    main()
