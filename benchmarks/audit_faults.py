"""Plants a fault in one backward kernel, and finds out without gradlint where a model calls it."""

from __future__ import annotations

import re
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from gradlint.call.replay import graph_nodes

# (module path, file name and line)
Site = tuple[str, str]


@contextmanager
def planted(op: Any, in_float64: bool, factor: float = 1.05) -> Iterator[None]:
    """Scales what `op` gives in a backward pass, in the dispatcher, just above the CPU kernel."""
    on_cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

    def scaled(result: Tensor) -> Tensor:
        wrong = result.is_floating_point() and (in_float64 or result.dtype != torch.float64)
        return result * factor if wrong and torch._C._current_autograd_node() is not None else result

    def kernel(*args: Any, **kwargs: Any) -> Any:
        return tree_map_only(Tensor, scaled, op.redispatch(on_cpu, *args, **kwargs))

    library = torch.library.Library(op.namespace, "IMPL")
    library.impl(op, kernel, "BackendSelect")
    try:
        yield
    finally:
        library._destroy()


def _matrix(gradient: Tensor) -> Tensor:
    """Returns a view of the last matrix in a tensor, which is its first two dimensions if the last ones are short."""
    if gradient.dim() > 2 and gradient.shape[-1] < 32:
        gradient = gradient.movedim((0, 1), (-2, -1))
    return torch.atleast_2d(gradient)


def zeroed_tile(gradient: Tensor) -> None:
    """Zeroes 32 × 32 elements around the largest one, so that the tile was not zeros before."""
    matrix = _matrix(gradient)
    *others, row, column = map(int, torch.unravel_index(matrix.abs().argmax(), matrix.shape))
    matrix[tuple(others)][row // 32 * 32 :][:32, column // 32 * 32 :][:, :32] = 0


def wrong_last_row(gradient: Tensor) -> None:
    """Gives the last row the values of the largest of the others, or in a vector, does so with the last element."""
    rows = gradient[:, None] if gradient.dim() == 1 else _matrix(gradient)
    rows[..., -1, :] = rows[..., :-1, :].abs().amax(-2) * 1.5


FAULTS: dict[str, Callable[[Tensor], object]] = {
    "tile": zeroed_tile,
    "last row": wrong_last_row,
    "scale": lambda gradient: gradient.mul_(1.02),
}


@contextmanager
def spoiling(change: Callable[[Tensor], object], chosen: Callable[[Tensor], bool]) -> Iterator[None]:
    """Changes in place each chosen gradient that a node passes to a leaf, as a fault in that node's kernel would."""
    backward = torch.autograd._engine_run_backward

    def spoil(indices: list[int], gradients: Any, grad_outputs: Any) -> Any:
        changed = list(gradients)
        for index in indices:
            if changed[index] is not None and changed[index].dtype != torch.float64 and chosen(changed[index]):
                changed[index] = changed[index].clone()
                change(changed[index])
        return tuple(changed)

    def hooked_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        for node in graph_nodes([root for root in roots if isinstance(root, Tensor)]):
            indices = [i for i, (to, _) in enumerate(node.next_functions) if hasattr(to, "variable")]
            if indices:
                first_of_its_hooks(node.register_hook(partial(spoil, indices)))
        return backward(roots, *args, **kwargs)

    with patch.object(torch.autograd, "_engine_run_backward", hooked_backward):
        yield


def first_of_its_hooks(handle: Any) -> None:
    """Makes a hook run before those that were registered earlier, so that they see what it returns."""
    hooks = handle.hooks_dict_ref()
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)


class _Sites(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.modules: list[str] = []
        self.of_node: dict[int, Site] = {}
        self.of_kernel: dict[Any, set[Site]] = defaultdict(set)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (node := torch._C._current_autograd_node()) is not None:
            if "backward" in op.name() and node._sequence_nr() in self.of_node:
                self.of_kernel[op].add(self.of_node[node._sequence_nr()])
        elif self.modules:
            frames = traceback.extract_stack()[:-1]
            last = [f for f in frames if not re.search(r"/torch/|/torchvision/(?!models)", f.filename)][-1]
            site = self.modules[-1], f"{Path(last.filename).name}:{last.lineno}"
            self.of_node.setdefault(torch._C._autograd._get_sequence_nr() - 1, site)
        return op(*args, **(kwargs or {}))


def backward_kernels(model: nn.Module, train: Callable[[], None]) -> dict[Any, set[Site]]:
    """Each backward kernel that `train()` runs, with the sites of the forward calls that lead to it."""
    sites = _Sites()
    for path, module in model.named_modules():
        name = path or type(model).__name__
        module.register_forward_pre_hook(lambda *_, name=name: sites.modules.append(name))
        module.register_forward_hook(lambda *_: sites.modules.pop() and None)
    with sites:
        train()
    return sites.of_kernel
