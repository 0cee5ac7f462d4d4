"""What a finding needs beside its verdict: the call, for a reproducer, and the patch that cures it."""

from __future__ import annotations

from contextlib import suppress
from typing import Any
from uuid import uuid4

import torch

from gradlint.audit.capture.copies import Capture
from gradlint.audit.capture.description import describe
from gradlint.audit.capture.invocation import Invocation
from gradlint.audit.judging import passes_again
from gradlint.fixes.overrides import OVERRIDES
from gradlint.fixes.patch import patch
from gradlint.report import store


def _dotted(call: Invocation) -> str | None:
    if hasattr(call.fn, "overloads") or hasattr(call.fn, "tags"):
        return f"torch.ops.{call.fn}"
    return torch.overrides.resolve_name(call.fn)


def advice(capture: Capture, save_tensors: bool) -> dict[str, Any]:
    call, part, found = capture.call, capture.slices[0], dict[str, Any]()
    if call.kind != "torch" or part.axis:
        return found
    if call.name in OVERRIDES:
        # The cure is named only once it has been seen to work on these tensors.
        with suppress(Exception), patch(call.name):
            if passes_again(capture):
                found |= {"control": "pass", "cure": call.name}
    if dotted := _dotted(call):
        inputs = {name: t.detach().requires_grad_(name in part.gradients) for name, t in part.inputs.items()}
        if call.autocast and any(part.inputs[name].dtype != g.dtype for name, g in part.gradients.items()):
            # A reproducer has no autocast. Where a weight's gradient is narrow, so were the kernel's inputs.
            narrow = {name: t.detach().to(call.autocast) for name, t in inputs.items() if t.dtype == torch.float32}
            inputs |= {name: tensor.requires_grad_(name in part.gradients) for name, tensor in narrow.items()}
        path = store.FOLDER / f"tensors-{uuid4().hex[:12]}.pt" if save_tensors else None
        with suppress(OSError, RuntimeError):  # a disk that refuses must not cost the finding
            if path:
                store.FOLDER.mkdir(exist_ok=True)
            found["call"] = describe(dotted, *call.arguments(inputs), inputs, part.grad_outputs, path)
    return found
