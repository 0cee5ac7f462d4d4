"""Plants a fault in one backward kernel, and finds out without gradlint where a model calls it."""

from __future__ import annotations

import re
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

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
