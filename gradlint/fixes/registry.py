"""Registers the fixed kernels as the ops torch.ops.gradlint.*."""

from collections.abc import Callable
from typing import Any

import torch

from gradlint.torch_private import is_forward_mode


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

    op = torch.library.custom_op(
        f"gradlint::{name}", refusing_forward_mode(kernel), mutates_args=mutates, schema=schema.removeprefix(name)
    )
    op.register_fake(refusing_forward_mode(fake))
    return op
