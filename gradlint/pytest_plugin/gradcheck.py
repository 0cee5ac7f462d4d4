"""Audits a `gradcheck` by one pass of its function, in place of the hundreds that it makes itself.

Those passes are mostly for one element at a time, and so would show little for their cost.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradlint.call.tensors import device_of, drawn_grad_output, tensors_among
from gradlint.device.generators import generators_preserved
from gradlint.torch_private import unobserved


def _grad_output(name: str, output: Tensor) -> Tensor:
    if output.is_complex():
        return torch.complex(drawn_grad_output(name, output.real), drawn_grad_output(f"{name}.imag", output.imag))
    return drawn_grad_output(name, output)


def run_one_pass(func: Callable[..., Any], inputs: Any) -> None:
    """Takes the gradients that `gradcheck(func, inputs)` takes, with a drawn grad_output for every element."""
    arguments = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    leaves = [tensor for tensor in tensors_among(arguments) if tensor.requires_grad]
    with generators_preserved(device_of(leaves)):
        outputs = [tensor for tensor in tensors_among(func(*arguments)) if tensor.requires_grad]
        if not outputs:
            return
        with unobserved():
            grad_outputs = [_grad_output(f"output[{place}]", output.detach()) for place, output in enumerate(outputs)]
        # The function may have captured a part of a graph that the test still needs.
        torch.autograd.grad(outputs, leaves, grad_outputs, retain_graph=True, allow_unused=True)
