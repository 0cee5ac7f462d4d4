"""Judges the backward of a call's backward, which a gradient penalty runs.

Autograd makes those nodes out of the hooks' sight. So the call and its backward are run again as one function, on the
same values and device, and that function's gradients are judged.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradlint.audit.capture.copies import TOO_BIG, Capture
from gradlint.audit.capture.piece import call_of
from gradlint.audit.large.route import fits_whole
from gradlint.audit.settings import Settings
from gradlint.call.isolation import isolated
from gradlint.call.replay import Named, named_tensors
from gradlint.call.tensors import drawn_grad_output
from gradlint.errors import Unsupported
from gradlint.oracle.judge import Verdict, judge

_RERUN = "it was run again on the same inputs, with a drawn gradient for its own gradients"


def check(capture: Capture, differentiated: Collection[str], settings: Settings) -> dict[str, Any]:
    """Returns the fields of a result. The first backward pass was for the inputs in `differentiated`."""
    invocation = capture.call
    grad_outputs = {f"grad_{name}": tensor for name, tensor in capture.grad_outputs.items()}

    def gradients(**tensors: Tensor) -> Named:
        outputs = named_tensors(invocation(**{name: tensors[name] for name in capture.inputs}))
        roots, given = [outputs[name] for name in capture.grad_outputs], [tensors[name] for name in grad_outputs]
        leaves = [tensors[name] for name in invocation.trainable]
        found = torch.autograd.grad(roots, leaves, given, create_graph=True, materialize_grads=True)
        return {f"first gradient of {name}": each for name, each in zip(invocation.trainable, found, strict=True)}

    def grad_output(name: str, output: Tensor) -> Tensor | None:
        return drawn_grad_output(name, output) if name.removeprefix("first gradient of ") in differentiated else None

    if not fits_whole(capture, settings.half_memory // 2):
        return Verdict("skip", message=TOO_BIG).fields()
    inputs = {
        name: tensor.detach().requires_grad_(name in invocation.trainable or name in grad_outputs)
        for name, tensor in (capture.inputs | grad_outputs).items()
    }
    placement = dict.fromkeys(inputs.keys() - invocation.on_host, invocation.device)
    call = replace(call_of(capture)[0], fn=gradients, inputs=inputs, grad_output=grad_output, placement=placement)
    with isolated(invocation.device):
        try:
            return judge(call, call.run()).noting(_RERUN).fields()
        except (Unsupported, NotImplementedError) as error:
            return Verdict("skip", message=str(error)).fields()
