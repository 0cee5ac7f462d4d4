"""Records each call from Python of a TorchScript function or method as one call."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial, reduce
from typing import Any
from unittest.mock import patch

import torch

from gradlint.audit.capture.invocation import Invocation
from gradlint.audit.hooks.torch_functions import RecordingMode
from gradlint.torch_private import SCRIPT_CALLABLES, script_module_tensors, unoptimized_copy


class _Rerun:
    """Runs the same graph on a copy of the module. The program's executor counts its runs to decide when to fuse."""

    def __init__(self, compiled: Any) -> None:
        self.compiled, self.owner = compiled, getattr(compiled, "owner", None)
        self.parameters = compiled.schema.arguments[self.owner is not None :]
        self._key = compiled.name, str(compiled.schema), getattr(self.owner, "training", None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Rerun) and other._key == self._key

    def __hash__(self) -> int:
        return hash(self._key)

    @cached_property
    def _function(self) -> Any:
        return unoptimized_copy(self.compiled)

    def __call__(self, /, **named: Any) -> Any:
        arguments = [named.pop(parameter.name) for parameter in self.parameters]
        if self.owner is not None:
            arguments.insert(0, module := copy.deepcopy(self.owner))
            for label, tensor in named.items():
                *path, name = label.removeprefix("self.").split(".")
                reduce(lambda part, child: part.getattr(child), path, module).setattr(name, tensor)
        with torch.jit.optimized_execution(False):
            return self._function(*arguments)


def _describe(compiled: Any, args: Any, kwargs: Any) -> Invocation:
    rerun = _Rerun(compiled)
    named = {parameter.name: parameter.default_value for parameter in rerun.parameters}
    named |= dict(zip(named, args, strict=False)) | kwargs
    if rerun.owner is None:
        return Invocation("script", compiled.name, rerun, (), named)
    own = {f"self.{name}" if name in named else name: t for name, t in script_module_tensors(rerun.owner).items()}
    kind = str(compiled.schema.arguments[0].type).rpartition(".")[2]
    return Invocation(
        "script", kind if compiled.name == "forward" else f"{kind}.{compiled.name}", rerun, (), named | own
    )


@contextmanager
def recording_scripts(mode: RecordingMode) -> Iterator[None]:
    def hooked(original: Any) -> Any:
        def call(compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
            run = partial(original, compiled, *args, **kwargs)
            if not mode.sees_calls:
                return run()
            with mode.suspended():
                return mode.recorder.record(partial(_describe, compiled, args, kwargs), run)

        return call

    with ExitStack() as stack:
        for kind in SCRIPT_CALLABLES:
            stack.enter_context(patch.object(kind, "__call__", hooked(kind.__call__)))
        yield
