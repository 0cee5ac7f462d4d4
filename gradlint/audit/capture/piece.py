"""Turns what the audit captured, or a piece of it, into the Call and the Run that the oracle takes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from gradlint.audit.capture.copies import Capture, Values
from gradlint.call.call import Call, Run
from gradlint.op_rules.arithmetic import RECURRENT


@dataclass(frozen=True)
class Piece:
    """A smaller call whose results are some of those of a large one."""

    fn: Callable[..., Any]
    values: Values
    # It stands for this share of the elements of each tensor that it holds.
    share: float
    # This says where it lies in those tensors, for a message.
    place: str
    # A difference in its forward shows a fault, and not that the call does not split as it seemed to.
    is_certain: bool = True
    # It holds this share of the results of a product.
    result_share: float = 1.0
    # Its function returns gradients, which it sums over chunks that it has captured.
    is_sum: bool = False


def is_plain_rnn(capture: Capture) -> bool:
    """Returns whether it is an RNN with no dropout: thousands of small ops that cast and draw nothing."""
    call = capture.call
    has_dropout = any(type(value) is float and value for value in call.given.values())
    return call.kind == "torch" and call.name in RECURRENT and not has_dropout


def call_of(capture: Capture, piece: Piece | None = None) -> tuple[Call, Run]:
    """Returns the Call for all of a capture or for a piece of it, and what training made of that call."""
    invocation, values = capture.call, piece.values if piece else capture
    call = Call(
        piece.fn if piece else invocation,
        {name: tensor.detach().requires_grad_(name in values.gradients) for name, tensor in values.inputs.items()},
        lambda name, output: values.grad_outputs.get(name),
        invocation.device,
        placement=dict.fromkeys(values.inputs.keys() - invocation.on_host, invocation.device),
        autocast=invocation.autocast,
        generators=capture.generators,
        # A user's Function may keep state, and a piece is another call than the one that training made.
        may_rerun=invocation.kind == "torch" and not piece,
        stands_for_compiled=invocation.kind == "compiled",
        follows_input_dtype=is_plain_rnn(capture),
        # A `detach` between calls is no op's fault, and so neither is one that the compiler has put inside a graph.
        allows_cuts=True,
        reference_on_device=True,
        result_share=piece.result_share if piece else 1.0,
    )
    if piece and piece.is_sum:
        call = replace(call, forward_outputs=(), follows_input_dtype=False, only_reads_captured=True)
    # Each rank's part of a pending sum may hold any share of a bias.
    outputs = {} if invocation.gives_partial_sum and not (piece and piece.is_sum) else values.outputs
    return call, Run(outputs, values.gradients, values.grad_outputs)
