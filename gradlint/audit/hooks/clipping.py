"""Records each call of one of torch's gradient clipping functions as one call, and hides the ops inside it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from typing import Any

import torch

from gradlint.audit.hooks.torch_functions import RecordingMode
from gradlint.audit.optimizer.clipping import record_clipping
from gradlint.torch_private import around_clipping, is_transforming

CLIPPING_FUNCTIONS = ("clip_grad_norm_", "clip_grad_value_", "get_total_norm", "clip_grads_with_norm_")


def recording_clipping(mode: RecordingMode, name: str) -> AbstractContextManager[Any]:
    """A function that this torch does not have yet needs no hook, since no program can call it."""
    # torch_xla puts a function of its own in `torch.nn.utils`, whose ops are then recorded one by one.
    module = torch.nn.utils.clip_grad if hasattr(torch.nn.utils.clip_grad, name) else torch.nn.utils
    if not hasattr(module, name):
        return nullcontext()
    return around_clipping(getattr(module, name), partial(_hooked, mode, name))


def _hooked(mode: RecordingMode, name: str, body: Callable[..., Any]) -> Callable[..., Any]:
    signature, context = inspect.signature(body), mode.recorder.context

    @wraps(body)
    def hooked_body(*args: Any, **kwargs: Any) -> Any:
        # The mode need not be `enabled`, which it no longer is after the many backward passes of a long accumulation.
        if torch.compiler.is_dynamo_compiling() or not mode.on_stack or is_transforming():
            return body(*args, **kwargs)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:
            return body(*args, **kwargs)  # It raises torch's own error.
        bound.apply_defaults()
        first, tensors = next(iter(bound.arguments.items()))
        if isinstance(tensors, Iterator):
            # It can be read only once. torch gets a generator again, since it warns of an empty one.
            tensors = list(tensors)
            bound.arguments[first] = (tensor for tensor in tensors)
        if (threshold := bound.arguments.get("max_norm", bound.arguments.get("clip_value"))) is not None:
            context.guarded(context.rules.measured.gradient_uses.note_clipping)(threshold)
        with mode.suspended():
            clipping = context.guarded(record_clipping)(context, name, tensors, bound.arguments)
            with clipping.watching() if clipping else nullcontext():
                result = body(*bound.args, **bound.kwargs)
            if clipping:
                context.guarded(clipping.finish)(result)
        return result

    return hooked_body
