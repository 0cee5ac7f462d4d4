"""Compares a kernel with the float64 host reference on a small sample, before a GPU's results are trusted."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradlint.native.formats import accumulator
from gradlint.torch_private import tree_flatten, tree_map_only


def samples(name: str, dtype: torch.dtype) -> list[tuple[Any, ...]]:
    """Returns sets of host arguments for the kernel of that name, sized to reach each of its loops and branches."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32).to(dtype)

    def wide(*shape: int) -> Tensor:
        return draw(*shape).to(accumulator(dtype)).abs() + 0.5

    def counts(*values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32)

    columns, channels = 133, 131
    boxes = torch.tensor([[0, 1, 2, 20, 13], [1, -6, -3, 9.5, 30], [1, 4, 4, 4.5, 5], [0, 19, 11, 3, 2]]).float()
    indices = torch.randint(-12, 7, (300,), generator=generator).clamp(min=0)  # row 0 is hot, row 7 unused
    offsets, sizes = torch.tensor([0, 280, 280]), torch.tensor([280, 0, 20])
    bag_of, winners = torch.repeat_interleave(sizes), torch.randint(7, (3, columns), generator=generator)
    bags = [(0, wide(300)), (1, None), (2, None)]
    maps = [(35, channels), (3, 2, columns)]

    def per_channel(shape: tuple[int, ...], count: int) -> list[Tensor]:
        return [wide(shape[1]) for _ in range(count)]

    makers: dict[str, Callable[[], list[tuple[Any, ...]]]] = {
        "roi_align": lambda: [(draw(2, channels, 7, 11), boxes, 0.5, n, n, n // 2, n > 1) for n in (1, 4)],
        "roi_align_backward": lambda: [
            (draw(4, channels, 3, 4), boxes, 0.5, 3, 4, 2, channels, 7, 11, ratio, ratio > 0) for ratio in (0, 2)
        ],
        "embedding": lambda: [(draw(8, columns), indices)],
        "embedding_backward": lambda: [(draw(300, columns), indices, 8, 2, scaled) for scaled in (False, True)],
        "embedding_bag": lambda: [
            (draw(8, columns), indices, offsets, mode, factors, False, 2) for mode, factors in bags
        ],
        "embedding_bag_backward": lambda: [
            (draw(3, columns), indices, bag_of, sizes, winners, 8, False, mode, factors, 2) for mode, factors in bags
        ],
        "embedding_bag_factor_backward": lambda: [(draw(3, columns), draw(8, columns), indices, bag_of, 2)],
        "layer_norm": lambda: [(draw(5, columns) + 3, [columns], wide(columns), wide(columns), 1e-5)],
        "layer_norm_backward": lambda: [
            (
                draw(35, columns),
                draw(35, columns),
                [columns],
                wide(35, 1),
                wide(35, 1),
                wide(columns),
                wide(columns),
                [True] * 3,
            )
        ],
        "batch_norm_stats": lambda: [(draw(*shape) + 3, 1e-5) for shape in maps],
        "batch_norm_gather_stats_with_counts": lambda: [
            (draw(2, 35), wide(3, 35), wide(3, 35), wide(35), wide(35), 0.1, 1e-5, counts(2, 0, 14))
        ],
        "batch_norm_elemt": lambda: [(draw(*shape), *per_channel(shape, 4), 1e-5) for shape in maps],
        "batch_norm_backward_reduce": lambda: [
            (draw(*shape), draw(*shape), *per_channel(shape, 3), True, True, True) for shape in maps
        ],
        "batch_norm_backward_elemt": lambda: [
            (draw(*shape), draw(*shape), *per_channel(shape, 5), counts(35, 400)) for shape in maps
        ],
        "unscale": lambda: [
            ([draw(3), draw(9000), draw(columns) * last], wide(1) * 0, wide(1)) for last in (1.0, torch.inf)
        ],
        "update_scale": lambda: [
            (wide(1), counts(step), wide(1) * bad, 2.0, 0.5, 3) for step in (0, 2) for bad in (0, 1)
        ],
    }
    return makers[name]()


def check(function: Callable[..., Any], dtype: torch.dtype, device: torch.device) -> None:
    """Raises if a result, or an argument that the kernel writes to, is further from the reference than rounding."""
    with torch.device("cpu"), torch.no_grad():
        for sample in samples(function.__name__, dtype):
            exact = tree_map_only(Tensor, lambda t: t.double() if t.is_floating_point() else t, sample)
            actual, expected = _outcome(function, sample, device), _outcome(function, exact, torch.device("cpu"))
            if not all(_agree(*pair) for pair in zip(actual, expected, strict=True)):
                raise RuntimeError(f"{function.__name__} in {dtype} disagrees with the host reference")


def _outcome(function: Callable[..., Any], sample: tuple[Any, ...], device: torch.device) -> list[Tensor]:
    """Runs the kernel on copies on `device`. Returns its results, and its arguments as it left them, on the host."""
    copies = tree_map_only(Tensor, lambda t: t.to(device, copy=True), sample)
    leaves, _ = tree_flatten((function(*copies), copies))
    return [leaf.cpu() for leaf in leaves if isinstance(leaf, Tensor)]


def _agree(actual: Tensor, expected: Tensor) -> bool:
    if not actual.is_floating_point() or actual.numel() == 0:
        return torch.equal(actual, expected)
    largest = float(expected.nan_to_num(0, 0, 0).abs().max())
    summing = 64 * torch.finfo(accumulator(actual.dtype)).eps * largest
    return torch.allclose(actual.double(), expected, torch.finfo(actual.dtype).eps, summing, equal_nan=True)
