"""Registers the fixed kernels as the ops torch.ops.gradlint.*."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from gradlint.torch_private import below_autograd, is_forward_mode, only_a_backend_follows

# torch.library.custom_op would do the same, but its first call imports the whole compiler stack.
_library = torch.library.Library("gradlint", "DEF")
_kernels: dict[Any, Callable[..., Any]] = {}


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """One op for every device. `fake` gives the results' shapes and dtypes, for tracing."""
    name = _library.define(schema)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gradlint::{name}", fake, lib=_library)
    op = getattr(torch.ops.gradlint, name).default
    _kernels[op] = kernel
    return op


def differentiate(op: Any, save: Callable[..., None], gradients: Callable[..., Any]) -> None:
    """Like `torch.library.register_autograd`, whose second trip through the dispatcher outlasts a small kernel."""
    kernel = _kernels[op]

    def forward(ctx: Any, *arguments: Any) -> Any:
        inputs, run = arguments[:-1], arguments[-1]
        output = run(*inputs)
        save(ctx, inputs, output)
        return output

    def backward(ctx: Any, *grads: Any) -> Any:
        return *gradients(ctx, *grads), None

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(op.name().replace("::", "_"), (torch.autograd.Function,), methods)

    def record(keys: Any, *inputs: Any) -> Any:
        run = kernel if only_a_backend_follows(keys) else partial(below_autograd, op, keys)
        if torch.is_grad_enabled():
            for input in inputs:
                if getattr(input, "requires_grad", False):
                    return function.apply(*inputs, run)
        # There is no formula for a tangent, and `apply` says so where the kernel would drop it.
        return function.apply(*inputs, run) if is_forward_mode() else run(*inputs)

    _library.impl(op, record, "Autograd", with_keyset=True)
