"""Times each fixed kernel, forward and backward, through `gradlint.ops` and under `patch()`, beside torch's own.

    python -m benchmarks.fixed_kernels [--device cuda] [--select roi_align,..] [--sizes small,held-out,..]

Errors are relative, in the L2 norm, against torch in float64. The floor is the time to read the inputs and write the
results at the speed of a large copy; work that fits in the cache can beat it. The means leave out
float16 roi_align on a CPU. It prints a line for each figure, and then the tables of docs/benchmarks.md.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import gradlint
from benchmarks.kernel_pairs import DTYPES, SHAPES, Pair, roi_align
from gradlint import native

Call = Callable[[], object]

TITLES = {
    "training": "training sizes, tuned on",
    "held-out": "training sizes, held out",
    "tenth": "a tenth of those, likewise",
    "small": "tiny, tuned on",
}


@dataclass
class Figure:
    """One direction of one op, in one shape and dtype. `times` are in seconds, by side, with the floor among them."""

    op: str
    size: str
    shape: tuple[object, ...]
    dtype: torch.dtype
    direction: str
    times: dict[str, float]
    is_in_means: bool

    def gain(self, side: str) -> float:
        return self.times["torch"] / self.times[side]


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


def print_table(headings: list[str], rows: list[list[str]], alignment: str) -> None:
    print(f"\n| {' | '.join(headings)} |\n|---|{f'{alignment}|' * (len(headings) - 1)}")
    for row in rows:
        print(f"| {' | '.join(row)} |")


def rounded(value: float) -> str:
    return f"{value:,.{2 if value < 2 else 1 if value < 10 else 0}f}"


def print_summary(figures: list[Figure]) -> None:
    rows = []
    for size, title in TITLES.items():
        counted, row = [figure for figure in figures if figure.size == size and figure.is_in_means], [title]
        for side in ("ops", "patch"):
            if gains := [figure.gain(side) for figure in counted if side in figure.times]:
                slow = f"{sum(gain < 0.9 for gain in gains)} of {len(gains)}"
                row += [f"{statistics.geometric_mean(gains):.2f}", f"{min(gains):.2f}", slow]
            else:
                row += ["-"] * 3
        if counted:
            rows.append(row)
    columns = ["lowest", "below 0.9"]
    headings = ["shapes", "`gradlint.ops`: geometric mean", *columns, "`patch()`: geometric mean", *columns]
    print_table(headings, rows, "--:")


def print_shapes(figures: list[Figure]) -> None:
    rows = []
    for op, shape in dict.fromkeys((figure.op, figure.shape) for figure in figures):
        own = [figure for figure in figures if (figure.op, figure.shape) == (op, shape)]
        by_dtype = [[figure for figure in own if figure.dtype == dtype] for dtype in DTYPES]
        times = ", ".join(rounded(1e3 * by_dtype[0][-1].times[side]) for side in ("torch", "ops", "floor"))
        gains = [" / ".join(rounded(figure.gain("ops")) for figure in each) or "torch has none" for each in by_dtype]
        rows.append([f"`{op}`", ", ".join(map(str, shape)), times, *gains])
    headings = ["op", "shape", "float32 backward, ms: torch, fixed, floor", "float32", "float16", "bfloat16"]
    print_table(headings, rows, "---")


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

    figures: list[Figure] = []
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
                    # torchvision's float16 CPU kernel is so slow that it would flatter the mean.
                    is_in_means = (make, dtype, options.device.type) != (roi_align, torch.float16, "cpu")
                    times["floor"] = moved / bandwidth
                    figure = Figure(make.__name__, size, shape, dtype, direction, times, is_in_means)
                    figures.append(figure)
                    cells = [f"{1e3 * times[side]:.3f}" for side in ("torch", "ops", "floor")]
                    cells += [f"{figure.gain(side):.2f}" if side in times else "-" for side in ("ops", "patch")]
                    cells += [f"{e:.0e}" for e in errors]
                    if "deterministic" in times:
                        cells.append(f"  {times['deterministic'] / times['ops']:.2f}x deterministic mode")
                    print(f"{label:63}{direction:9}" + "".join(f"{cell:>10}" for cell in cells))
            except RuntimeError as failure:
                if "not implemented for" not in str(failure):
                    raise
                print(f"{label:63}torch has no kernel")
    print_summary(figures)
    for size in ("training", "held-out"):
        if of_size := [figure for figure in figures if figure.size == size]:
            print(f"\n{TITLES[size].capitalize()}:")
            print_shapes(of_size)


if __name__ == "__main__":
    main()
