"""The trainable tensors that a run has used or given to an optimizer, with their names."""

from __future__ import annotations

import gc
import math
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.audit.capture.tensors import (
    has_memory,
    is_dtensor,
    is_plain,
    local_shard,
    parameters_of,
    plain,
)
from gradlint.call.source_location import Line, own_line, running_modules, variable_name
from gradlint.call.tensors import node_of
from gradlint.torch_private import tensor_slots, uncompiled

T = TypeVar("T")


class Weight:
    """One trainable tensor, which this does not keep alive. A set of weights is an int that has the `bit` of each."""

    def __init__(self, tensor: Tensor, number: int) -> None:
        self.bit, self.elements, self.reference = 1 << number, tensor.numel(), weakref.ref(tensor)
        self.name = f"a weight of shape {tuple(tensor.shape)}"
        # The program initialised it on this line, if that was seen.
        self.made_at: Line | None = None
        # The program used it on this line, and if that was inside a module, called the model on the second.
        self.used_at: Line | None = None
        self.model_called_at: Line | None = None
        # Its module was in training mode then.
        self.is_training = True
        # It was used by a module that it is no part of, as happens to a layer in a plain list.
        self.is_unregistered = False
        # It is part of a module that has run, whether or not it was used itself.
        self.is_in_model = False

    @property
    def tensor(self) -> Tensor | None:
        return self.reference()


# A weight that has no gradient, or one of zeros, has no entry.
Norms = dict[Weight, float]


def total_norm(norms: Norms, weights: Iterable[Weight]) -> float:
    return math.hypot(*(norms.get(weight, 0.0) for weight in weights))


def readable(tensor: Tensor | None) -> Tensor | None:
    """Returns the values that this rank holds of a tensor, or None if it holds none that can be read."""
    values = None if tensor is None else plain(tensor)
    return values.detach() if values is not None and is_plain(values) and has_memory(values) else None


def live_instances(kind: type[T]) -> list[T]:
    """Returns the objects of a class that exist now, including any that were made before the audit began."""
    kinds: list[type] = [kind]
    for each in kinds:
        kinds += each.__subclasses__()
    return [found for found in gc.get_referrers(*kinds) if issubclass(type(found), kind)]


class Weights:
    def __init__(self) -> None:
        self._by_tensor = WeakIdKeyDictionary()
        self._count = 0
        # This gives a parameter its module, and its name in that module.
        self._places = WeakIdKeyDictionary()
        # An outermost module goes by its variable or its class, with a number if another has that name.
        self._prefixes, self._name_uses = WeakIdKeyDictionary(), Counter[str]()
        # These are the parameters that were first used since the last backward pass, with their modules.
        self._owners: list[tuple[Any, Any, str]] = []

    def __iter__(self) -> Iterator[Weight]:
        """Yields the weights whose tensors still exist."""
        return iter(dict.fromkeys(self._by_tensor.values()))

    def among(self, mask: int) -> list[Weight]:
        return [weight for weight in self if weight.bit & mask]

    def of(self, tensor: Tensor) -> Weight:
        if (weight := self._by_tensor.get(tensor)) is None:
            weight = self._by_tensor[tensor] = Weight(tensor, self._count)
            self._count += 1
        return weight

    def find(self, tensor: Tensor) -> Weight | None:
        """Returns None unless this is a trainable Parameter, or another leaf that an optimizer holds."""
        if not tensor.requires_grad or is_lazy(tensor) or node_of(tensor) is not None:
            return None
        return self.of(tensor) if isinstance(tensor, nn.Parameter) else self._by_tensor.get(tensor)

    def note_use(self, tensor: Tensor, has_graph: bool) -> None:
        """Takes an input of an op. Outside a module and with no graph, an op only sets or inspects a weight."""
        weight = self.find(tensor)
        if weight is None or weight.model_called_at:
            return
        if (modules := running_modules()) or (has_graph and not weight.used_at):
            weight.used_at, weight.model_called_at = own_line(), own_line(outside_modules=True) if modules else None
            weight.name = variable_name(tensor) or weight.name
            self._place(tensor, weight, modules)

    def note_write(self, tensor: Tensor) -> None:
        if (weight := self.find(tensor)) and not (weight.made_at or weight.used_at):
            weight.made_at = own_line()

    def _place(self, tensor: Tensor, weight: Weight, modules: list[nn.Module]) -> None:
        """Names a weight by its path in the outermost module that holds it. `modules` has the innermost first."""
        for module in reversed(modules):
            if tensor not in self._places:
                self._name_parameters(module)
                weight.is_unregistered = module is not modules[-1]
        if tensor in self._places:
            owner, attribute = self._places[tensor]
            weight.is_training = owner().training
            self._owners.append((weakref.ref(tensor), owner, attribute))

    def _name_parameters(self, root: nn.Module) -> None:
        inner = uncompiled(root)
        if inner not in self._prefixes:
            name = variable_name(root) or variable_name(inner) or type(inner).__name__
            self._name_uses[name] += 1
            self._prefixes[inner] = name if self._name_uses[name] == 1 else f"{name}({self._name_uses[name]})"
        prefix = self._prefixes[inner]
        for path, module in inner.named_modules(prefix=prefix):
            for attribute, param in tensor_slots(module)[0].items():
                if param is not None and not is_lazy(param) and param not in self._places:
                    self._places[param] = weakref.ref(module), attribute
                    if weight := self.find(param):
                        weight.name, weight.is_in_model = f"{path}.{attribute}", True

    def held_by(self, optimizer: Optimizer) -> list[Weight]:
        trainable = (param for param in parameters_of(optimizer) if param.requires_grad or param.grad is not None)
        return [self.of(param) for param in trainable if not is_lazy(param)]

    def follow_shards(self) -> None:
        """FSDP2 lends a module whole parameters for its ops, and then puts back the shards that the optimizer holds."""
        owners, self._owners = self._owners, []
        for used, owner, attribute in owners:
            tensor, module = used(), owner()
            current = None if module is None else dict(tensor_slots(module)[0].items()).get(attribute)
            if tensor is not None and current is not tensor and is_dtensor(current):
                weight = self._by_tensor[current] = self._by_tensor[tensor]
                weight.reference = weakref.ref(current)

    @staticmethod
    def gradient_norms(weights: Iterable[Weight]) -> Norms:
        """Measures each weight's `.grad`, or this rank's shard of it, with one wait for each device."""
        by_device: dict[Any, dict[Weight, Tensor]] = defaultdict(dict)
        for weight in weights:
            tensor = weight.tensor
            if tensor is None or not tensor.is_leaf or tensor.grad is None:
                continue
            gradient = local_shard(tensor.grad).detach()
            values = readable(gradient.coalesce().values() if gradient.is_sparse else gradient)
            if values is not None:
                norm = torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))
                by_device[norm.device, norm.dtype][weight] = norm
        norms: Norms = {}
        for found in by_device.values():
            norms |= zip(found, torch.stack(list(found.values())).tolist(), strict=True)
        # A NaN equals nothing, not even itself, so it is given as Inf.
        return {weight: math.inf if math.isnan(norm) else norm for weight, norm in norms.items() if norm}
