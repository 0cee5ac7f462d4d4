"""Names modules and weights alike in two runs, whichever of them is compiled, checkpointed or distributed."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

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
    """An outermost module goes by its class, with a number if another of that class was called earlier in the step."""

    def __init__(self) -> None:
        self._modules = WeakIdKeyDictionary()
        self._uses = Counter[str]()
        # A weight keeps its names for the steps on which no module is watched.
        self._tensors = WeakIdKeyDictionary()

    def begin_step(self) -> None:
        self._modules.clear()
        self._uses.clear()

    def knows(self, module: nn.Module) -> bool:
        return unwrapped(module) in self._modules

    def of_module(self, module: nn.Module) -> str:
        return str(self._modules[unwrapped(module)])

    def add(self, root: nn.Module, caller: str | None) -> list[Tensor]:
        """Names a module that no known one holds, with all that is in it, and returns its parameters and buffers."""
        name = ".".join(filter(None, (caller, _class_name(unwrapped(root)))))
        self._uses[name] += 1
        name = name if self._uses[name] == 1 else f"{name}({self._uses[name]})"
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
