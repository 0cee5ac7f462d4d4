"""Registers the fixed kernels as the ops torch.ops.gradlint.*.

Torch's layers around a custom op take longer than many a kernel. So a plain call on a CPU goes from the dispatcher
straight to the kernel. A call that a mode, a subclass or a transform must see has other dispatch keys, and goes
through all the layers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from gradlint.device.backends import backend_of
from gradlint.torch_private import argument_names, is_forward_mode, torchs_autograd_kernel

# Torch exports these two classes, and its stubs leave them out.
_Key, _KeySet = vars(torch)["DispatchKey"], vars(torch)["DispatchKeySet"]
_PLAIN_KEYS = _KeySet(_Key.AutogradCPU) | _KeySet(_Key.ADInplaceOrView) | _KeySet(_Key.CPU)
_NO_KEY = _Key.Undefined
_INCREMENTS_LISTS = torch.__version__ >= "2.6"
_library = torch.library.Library("gradlint", "IMPL")


@dataclass
class _Definition:
    custom_op: Any
    kernel: Callable[..., Any]
    # This is the `apply` of the Function that records a plain call for autograd.
    record: Callable[..., Any]


_definitions: dict[Any, _Definition] = {}


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], mutates: tuple[str, ...] = ()) -> Any:
    """Returns a custom op for every device. `fake` gives the shapes and dtypes of its results, for tracing."""
    name = schema.partition("(")[0]

    def refusing_forward_mode(function: Callable[..., Any]) -> Callable[..., Any]:
        """A custom op has no formula for a tangent, and torch would drop one without a word."""

        def checked(*arguments: Any) -> Any:
            if is_forward_mode():
                raise NotImplementedError(f"gradlint's {name} has no jvp; for forward mode, use gradlint.patch()")
            return function(*arguments)

        return checked

    def no_gradients(*_: Any) -> None:
        raise RuntimeError(f"the derivative of gradlint's {name} is not implemented")

    custom_op = torch.library.custom_op(
        f"gradlint::{name}", refusing_forward_mode(kernel), mutates_args=mutates, schema=schema.removeprefix(name)
    )
    custom_op.register_fake(refusing_forward_mode(fake))
    op = getattr(torch.ops.gradlint, name).default
    definition = _definitions[op] = _Definition(custom_op, kernel, _recorder(op, kernel, no_gradients, None))
    written = [argument_names(op).index(argument) for argument in mutates]

    def on_cpu(keys: Any, *arguments: Any) -> Any:
        if (keys - _PLAIN_KEYS).highestPriorityTypeId() != _NO_KEY or is_forward_mode():
            return torchs_autograd_kernel(op, *arguments)
        for position in written:
            _note_change(arguments[position])
        return definition.record(*arguments) if torch.is_grad_enabled() else kernel(*arguments)

    _library.impl(name, on_cpu, "AutogradCPU", with_keyset=True)
    return op


def register_autograd(op: Any, gradients: Callable[..., Any], save: Callable[..., None] | None = None) -> None:
    """Gives an op its derivative. The two functions are a Function's `backward` and `setup_context`."""
    definition = _definitions[op]
    definition.custom_op.register_autograd(gradients, setup_context=save)
    definition.record = _recorder(op, definition.kernel, gradients, save)


def is_functionalized(tensor: Tensor) -> bool:
    """A lazy device rewrites each op as one that changes no input, and cannot do that to a custom op."""
    return backend_of(tensor.device.type).is_lazy


def _recorder(
    op: Any, kernel: Callable[..., Any], gradients: Callable[..., Any], save: Callable[..., None] | None
) -> Callable[..., Any]:
    # A Function with a `setup_context` of its own inspects its signature in every call.
    def forward(ctx: Any, *arguments: Any) -> Any:
        results = kernel(*arguments)
        if save is not None:
            save(ctx, arguments, results)
        return results

    methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
    function: Any = type(op.name().replace("::", "_"), (torch.autograd.Function,), methods)
    return function.apply


def _note_change(written: Tensor | list[Tensor] | None) -> None:
    """Counts a change in place, so that a backward pass which saved the old values refuses to run."""
    if isinstance(written, list) and not _INCREMENTS_LISTS:
        for tensor in written:
            increment_version(tensor)
    elif written is not None:
        increment_version(written)
