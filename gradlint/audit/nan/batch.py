"""Keeps one number for each sample of each floating-point input of a forward pass. The batch itself is not kept."""

from __future__ import annotations

import inspect
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from gradlint.audit.nan.readings import Readings, is_measurable, sample_norms
from gradlint.call.tensors import node_of
from gradlint.report.wording import listed
from gradlint.torch_private import current_node, is_compiling, is_transforming, keywords_of_module_call

# So many tensors of a batch are measured, among the first so many values that it holds.
MOST_INPUTS, _MOST_VALUES = 32, 256
# A transform of the data, a frozen encoder or a teacher may run first. After so many modules that are not being
# trained, the program is taken to be evaluating, and is left alone.
_MOST_OTHER_CALLS = 4096
_MOST_NAMED = 4


class Input(NamedTuple):
    """A tensor among the arguments of a module of the class `owner`, or else of a compiled graph."""

    owner: type[nn.Module] | None
    # This is its position or keyword, followed by the keys and indices that lead to it.
    path: tuple[Any, ...]

    def __str__(self) -> str:
        name, *keys = self.path
        if self.owner and isinstance(name, int):
            parameters = inspect.signature(self.owner.forward).parameters.values()
            names = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD][1:]
            name = names[name] if name < len(names) else f"args[{name}]"
        owner = self.owner.__name__ if self.owner else "the compiled graph"
        return f"the argument `{name}{''.join(f'[{key!r}]' for key in keys)}` of {owner}"


class Batch(Readings[Input]):
    """Each input's value is the largest norm of any of its samples."""

    def __init__(self, inputs: Mapping[Input, Tensor]) -> None:
        self.by_sample = {key: sample_norms(tensor) for key, tensor in inputs.items()}
        super().__init__(list(inputs), [each.amax() for each in self.by_sample.values()])


def bad_samples(by_sample: Tensor) -> str:
    """Takes the norms of a tensor's samples, and returns a phrase such as "NaN in sample 5 of 32"."""
    values = by_sample.tolist()
    with_nan = [str(index) for index, value in enumerate(values) if math.isnan(value)]
    found = with_nan or [str(index) for index, value in enumerate(values) if math.isinf(value)]
    kind = "NaN" if with_nan else "Inf, or a value too large to square,"
    if len(found) == len(values):
        return f"{kind} in all {len(values):,} samples" if len(values) > 1 else f"{kind} in its only sample"
    return f"{kind} in sample{'s' * (len(found) > 1)} {listed(found, _MOST_NAMED)} (of {len(values):,}, counted from 0)"


def _values(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yields a value and all that it holds, each with its path."""
    yield path, value
    if isinstance(value, Mapping | list | tuple) and len(path) < 4:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _values(item, (*path, key))


class BatchReader:
    """While it is armed, it measures the inputs of the first module with weights, or compiled graph, that trains.

    `guarded` wraps the measuring, as it does all of gradlint's code that runs inside the program.
    """

    def __init__(self, guarded: Callable[..., Callable[..., Any]]) -> None:
        self._thread = threading.get_ident()
        self._guarded = guarded
        self._hook: RemovableHandle | None = None
        self._calls_left = 0
        self._batch: Batch | None = None

    def arm(self, hook_modules: bool) -> None:
        self._calls_left = _MOST_OTHER_CALLS
        if hook_modules and not self._hook:
            self._hook = register_module_forward_pre_hook(self._before_module)

    def disarm(self) -> None:
        self._calls_left = 0
        if self._hook:
            self._hook.remove()
            self._hook = None

    def take(self) -> Batch | None:
        """Returns the batch that was measured since the last call, if one was."""
        batch, self._batch = self._batch, None
        return batch

    def _takes_call(self, module: nn.Module | None = None) -> bool:
        if not self._calls_left or threading.get_ident() != self._thread or current_node() is not None:
            return False
        self._calls_left -= 1
        is_training = torch.is_grad_enabled() and (module is None or next(module.parameters(), None) is not None)
        if is_training or not self._calls_left:
            self.disarm()
        return is_training and not is_transforming()

    def _before_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not is_compiling() and self._takes_call(module):
            owner = module.module if isinstance(module, DistributedDataParallel | DataParallel) else module
            self._guarded(self._measure)(type(owner), dict(enumerate(args)) | keywords_of_module_call())

    def before_graph(self, inputs: Mapping[str, int], arguments: tuple[Any, ...]) -> None:
        """`inputs` has the name and position of each argument of a compiled graph that is not a module's state."""
        if self._takes_call():
            self._guarded(self._measure)(None, {name: arguments[index] for name, index in inputs.items()})

    def _measure(self, owner: type[nn.Module] | None, arguments: dict[Any, Any]) -> None:
        values = (each for name, value in arguments.items() for each in islice(_values(value, (name,)), _MOST_VALUES))
        inputs = (
            (Input(owner, path), value)
            for path, value in values
            if type(value) is Tensor and value.dim() and is_measurable(value) and node_of(value) is None
        )
        self._batch = Batch(dict(islice(inputs, MOST_INPUTS)))
