"""The hooks that only the step rules need, on checked steps: on gathers, checkpoints and a GradScaler's unscaling."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from itertools import count
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.audit.dataflow.saved_tensors import Checkpoint
from gradlint.audit.step.context import AuditContext
from gradlint.call.source_location import own_line
from gradlint.call.tensors import tensors_among
from gradlint.torch_private import GATHER_METHODS, around_checkpoint_saves, current_node


@contextmanager
def noting_gathers(context: AuditContext) -> Iterator[None]:
    """Every form of `all_gather` ends in a method of the process group, however it was imported."""

    def hooked(method: Any) -> Any:
        def gather(group: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            if current_node() is None:
                given, gathered = tensors_among(inputs)[0], tensors_among(outputs)
                context.guarded(context.rules.tell)("after_gather", given, gathered, group)
            return method(group, outputs, inputs, *args, **kwargs)

        return gather

    with ExitStack() as stack:
        for name in GATHER_METHODS if dist.is_available() else ():
            if method := getattr(dist.ProcessGroup, name, None):
                stack.enter_context(patch.object(dist.ProcessGroup, name, hooked(method)))
        yield


def noting_unscale(context: AuditContext) -> AbstractContextManager[Any]:
    unscale = torch.amp.GradScaler.unscale_

    @wraps(unscale)
    def hooked_unscale(scaler: Any, optimizer: Any) -> Any:
        if scaler.is_enabled():
            context.guarded(context.rules.at_optimizer)("before_unscale", optimizer)
        return unscale(scaler, optimizer)

    return patch.object(torch.amp.GradScaler, "unscale_", hooked_unscale)


def comparing_checkpoints(context: AuditContext) -> AbstractContextManager[Any]:
    """A checkpoint that is not reentrant may stop early, so each tensor that it saves is compared, in order."""
    saved, checkpoints = context.rules.measured.saved_tensors, WeakIdKeyDictionary()

    def first_time(frame: Any) -> Callable[[Any], Any]:
        checkpoints[frame] = Checkpoint(own_line())
        note = context.guarded(partial(saved.first_computed, checkpoints[frame]))
        return lambda tensor: note([tensor])

    def second_time(frame: Any) -> Callable[[Any], Any]:
        checkpoint, positions, compare = checkpoints.get(frame), count(), context.guarded(saved.recomputed)
        return lambda tensor: checkpoint and compare(checkpoint, next(positions), [tensor])

    return around_checkpoint_saves(first_time, second_time)


def comparing_outputs(context: AuditContext, block: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the block of a reentrant checkpoint, so that its second outputs are compared with its first."""
    saved, checkpoint = context.rules.measured.saved_tensors, Checkpoint(own_line())

    def run_block(*args: Any, **kwargs: Any) -> Any:
        result = block(*args, **kwargs)
        if checkpoint.samples:
            context.guarded(saved.recomputed)(checkpoint, 0, tensors_among(result))
        else:
            context.guarded(saved.first_computed)(checkpoint, tensors_among(result))
        return result

    return run_block
