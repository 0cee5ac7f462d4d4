"""The hooks that the step rules need on checked steps: on gathers, checkpoints and a GradScaler."""

from __future__ import annotations

import threading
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
    thread = threading.get_ident()

    def tell_rules(group: Any, outputs: Any, inputs: Any) -> None:
        given, gathered = tensors_among(inputs)[0], tensors_among(outputs)
        context.rules.tell(lambda rule: rule.after_gather(given, gathered, group))

    def hooked(method: Any) -> Any:
        def gather(*args: Any, **kwargs: Any) -> Any:
            if len(args) >= 3 and threading.get_ident() == thread and current_node() is None:
                context.guarded(tell_rules)(*args[:3])
            return method(*args, **kwargs)

        return gather

    with ExitStack() as stack:
        for name in GATHER_METHODS if dist.is_available() else ():
            if method := getattr(dist.ProcessGroup, name, None):
                stack.enter_context(patch.object(dist.ProcessGroup, name, hooked(method)))
        yield


@contextmanager
def noting_scaler(context: AuditContext) -> Iterator[None]:
    scale, unscale, get_scale = (getattr(torch.amp.GradScaler, name) for name in ("scale", "unscale_", "get_scale"))

    def tell_rules(scaler: Any, scaled: Any) -> None:
        factor = context.tracer.places.loss_scale = get_scale(scaler)
        context.rules.tell(lambda rule: rule.after_scale(tensors_among(scaled), factor))

    @wraps(scale)
    def hooked_scale(scaler: Any, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        if scaler.is_enabled():
            context.nan_findings.scaler = scaler
            context.guarded(tell_rules)(scaler, scaled)
        return scaled

    @wraps(unscale)
    def hooked_unscale(scaler: Any, optimizer: Any) -> Any:
        if scaler.is_enabled():
            context.guarded(context.rules.before_unscale)(optimizer)
        return unscale(scaler, optimizer)

    @wraps(get_scale)
    def hooked_get_scale(scaler: Any) -> Any:
        context.rules.measured.program_knows_scale |= not context.in_own_code
        return get_scale(scaler)

    with patch.multiple(torch.amp.GradScaler, scale=hooked_scale, unscale_=hooked_unscale, get_scale=hooked_get_scale):
        yield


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
            context.guarded(saved.first_computed)(checkpoint, tensors_among(result), True)
        return result

    return run_block
