"""The float64 reference of a captured call, or of a slice of it, by the quickest way to the same numbers."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradlint.audit.capture.copies import Capture
from gradlint.audit.capture.invocation import Invocation
from gradlint.audit.capture.slicing import Slice
from gradlint.audit.latitude import is_derivative
from gradlint.audit.rerun import rerun
from gradlint.op_rules.slicing import CONVOLUTIONS, RECURRENT
from gradlint.oracle import Reference, Run
from gradlint.oracle.float64 import Float64
from gradlint.oracle.randomness import record


class _Absent(Float64):
    def __enter__(self) -> _Absent:
        return self

    def __exit__(self, *details: Any) -> None:
        pass


class _Direct(Reference):
    """For an RNN, which is thousands of small ops that cast nothing: promoting each costs more than the arithmetic."""

    def mode(self, *, derivative: bool = False) -> Float64:
        return _Absent(self.dtype, None)


def is_plain_rnn(call: Invocation) -> bool:
    """One without dropout, whose probability is its only float argument."""
    dropout = any(type(value) is float and value for value in call.given.values())
    return call.kind == "torch" and call.name in RECURRENT and not dropout


def _as_transposed(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    """A float64 convolution unfolds its input, and a transposed one its output. None unless that is smaller."""
    rank = weight.dim() - 2

    def each(option: Any) -> list[int]:
        return ([option] * rank if type(option) is int else list(option) * rank)[:rank]

    spans = [step * (size - 1) for step, size in zip(each(dilation), weight.shape[2:], strict=True)]
    pads = [span // 2 for span in spans] if padding == "same" else each(0 if padding == "valid" else padding)
    rest = [span - pad for span, pad in zip(spans, pads, strict=True)]
    lopsided = padding == "same" and rest != pads
    if len(weight) >= input.shape[1] or groups > 1 or max(each(stride)) > 1 or min(rest) < 0 or lopsided:
        return None
    mirrored = weight.transpose(0, 1).flip(list(range(2, weight.dim())))
    return torch.convolution(input, mirrored, bias, each(1), rest, each(dilation), True, each(0), 1)


def reference_of(capture: Capture, part: Slice) -> Reference:
    call, repeatable = capture.call, part.axis is None and capture.generators is not None
    if call.kind == "torch" and call.kwargs.get("sparse") is True:  # an embedding, whose gradient was copied as dense
        call = copy.copy(call)
        call.kwargs = call.kwargs | {"sparse": False}

    def formula(**tensors: Tensor) -> Any:
        if part.axis and part.axis.flat:
            return next(iter(tensors.values()))
        if part.axis and call.name in CONVOLUTIONS:
            args, kwargs = call.arguments(tensors)
            with call.precision():
                result = _as_transposed(*args, **kwargs)
            if result is not None:
                return result
        return call(**tensors) if part.weight == 1 else call(**tensors) * part.weight

    return (_Direct if is_plain_rnn(call) else Reference)(
        formula,
        {name: tensor.detach().requires_grad_(name in part.gradients) for name, tensor in part.inputs.items()},
        part.grad_outputs,
        record=partial(record, partial(rerun, capture, part), Run(part.outputs, {})) if repeatable else None,
        derivative=is_derivative(call),
        device=call.device,
    )
