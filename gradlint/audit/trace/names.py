"""Names modules and weights alike in two runs, whichever of them is compiled, checkpointed or distributed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import count

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.torch_private import WRAPPED_MODULE_ATTRIBUTES


def unwrapped(module: nn.Module) -> nn.Module:
    children = dict(module.named_children())
    if isinstance(module, DataParallel | DistributedDataParallel):
        return unwrapped(children["module"])
    return next((unwrapped(children[name]) for name in WRAPPED_MODULE_ATTRIBUTES if name in children), module)


def _class_name(module: nn.Module) -> str:
    """`fully_shard` gives a module a subclass of its own class."""
    return type(module).__name__.removeprefix("FSDP")


def _modules(module: nn.Module, name: str, parents: tuple[nn.Module, ...] = ()) -> Iterator[tuple[nn.Module, str]]:
    """Yields a module and all within it, each with its path. One that is used in two places comes twice."""
    module = unwrapped(module)
    if not any(module is parent for parent in parents):
        yield module, name
        for label, child in module.named_children():
            yield from _modules(child, f"{name}.{label}", (*parents, module))


class Names:
    """An outermost module goes by its class, with a number if another of that class was called earlier.

    It keeps that name on later steps, in whatever order they call it. A new module takes the name of one with the same
    shapes that the step has not called, so that a model is still itself once it has been rebuilt from a checkpoint.
    """

    def __init__(self) -> None:
        self._modules = WeakIdKeyDictionary()
        # These are the names of the outermost modules, the shapes that go with each, and those in use in this step.
        self._roots = WeakIdKeyDictionary()
        self._shapes: dict[str, list[tuple[int, ...]]] = {}
        self._in_use: set[str] = set()
        # A weight keeps its names for the steps on which no module is watched.
        self._tensors = WeakIdKeyDictionary()

    def begin_step(self) -> None:
        self._modules.clear()
        self._in_use.clear()

    def knows(self, module: nn.Module) -> bool:
        return unwrapped(module) in self._modules

    def of_module(self, module: nn.Module) -> str:
        return str(self._modules[unwrapped(module)])

    def _free_name(self, root: nn.Module, stem: str) -> str:
        shapes = [tuple(param.shape) for param in root.parameters() if not is_lazy(param)]
        candidates = (stem if number == 1 else f"{stem}({number})" for number in count(1))
        name = next(
            each for each in candidates if each not in self._in_use and self._shapes.get(each, shapes) == shapes
        )
        self._shapes[name] = shapes
        return name

    def add(self, root: nn.Module, prefix: str) -> list[Tensor]:
        """Names a module that no known one holds, with all that is in it, and returns its parameters and buffers."""
        root = unwrapped(root)
        if root not in self._roots or self._roots[root] in self._in_use:
            self._roots[root] = self._free_name(root, prefix + _class_name(root))
        self._in_use.add(name := self._roots[root])
        names: dict[Tensor, list[str]] = defaultdict(list)
        for module, path in _modules(root, name):
            path = self._modules.setdefault(module, path)
            for label, tensor in (
                *module.named_parameters(recurse=False, remove_duplicate=False),
                *module.named_buffers(recurse=False),
            ):
                if not is_lazy(tensor):
                    names[tensor].append(f"{path}.{label}")
        for tensor, paths in names.items():
            self._tensors[tensor] = tuple(dict.fromkeys(paths))
        return list(names)

    def of_tensor(self, tensor: Tensor) -> tuple[str, ...]:
        """Returns all the names of a weight: several if it is tied, and none if its model was not seen to be called."""
        return tuple(self._tensors.get(tensor, ()))
