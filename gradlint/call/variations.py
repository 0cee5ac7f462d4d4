"""Changes to a Call. Each returns a call that differs in one thing, or None where it would change nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from gradlint.call.call import Call, Run
from gradlint.call.replay import Named
from gradlint.call.tensors import generator_for, has_standard_strides, strided_copy, tiled_random, with_standard_strides
from gradlint.torch_private import eagerly


def _with_inputs(call: Call, changed: Named) -> Call:
    leaves = {name: new.detach().requires_grad_(call.inputs[name].requires_grad) for name, new in changed.items()}
    return replace(call, inputs=call.inputs | leaves)


def _with_tensors(call: Call, run: Run, change: Callable[[Tensor], Tensor]) -> Call:
    """Applies `change` to each input, and to each grad_output of `run`."""
    grad_outputs = {name: change(tensor) for name, tensor in run.grad_outputs.items()}
    changed = _with_inputs(call, {name: change(tensor.detach()) for name, tensor in call.inputs.items()})
    return replace(changed, grad_output=lambda name, output: grad_outputs.get(name))


def contiguous(call: Call, run: Run) -> Call | None:
    """Gives every tensor the standard strides, even along a dimension of length 1, and aligned memory."""
    if all(map(has_standard_strides, (*call.inputs.values(), *run.grad_outputs.values()))):
        return None
    return _with_tensors(call, run, with_standard_strides)


def in_float32(call: Call, run: Run) -> Call | None:
    """Gives the same values in float32, and turns autocast off."""

    def is_half(tensor: Tensor) -> bool:
        return tensor.dtype in (torch.float16, torch.bfloat16)

    if call.is_closed or not (call.autocast or any(map(is_half, call.inputs.values()))):
        return None
    widened = _with_tensors(call, run, lambda t: strided_copy(t.float(), t) if is_half(t) else t)
    return replace(widened, autocast=None, earlier=None)


def eager(call: Call) -> Call | None:
    """Runs compiled code as it was written."""

    @contextmanager
    def context() -> Iterator[None]:
        with call.context(), eagerly():
            yield

    return replace(call, compile=False, context=context) if call.compile or call.may_be_compiled else None


def without_history(call: Call) -> Call | None:
    return replace(call, earlier=None) if call.earlier else None


def on_zeroed_memory(call: Call) -> Call:
    return replace(call, new_memory=0)


def with_other_values(call: Call, names: list[str]) -> Call:
    """Redraws these constant inputs, as from half to all of their value, or from 1/8 to 1/4 where that is zero.

    The new values keep their sign and stay within [0, 1] if the old ones did, so they are in the same domain.
    """
    changed = {}
    for name in names:
        constant = call.inputs[name].detach()
        factors = tiled_random(constant, generator_for(name), lambda uniform: 0.5 + 0.4 * uniform)
        changed[name] = strided_copy(constant.where(constant != 0, 0.25) * factors.to(constant), constant)
    return _with_inputs(call, changed)
