"""Recurrent layers."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from gradlint.probes import Input, Probe, Workload, draws, size
from gradlint.probes.availability import recurrent_weights_accepted

if TYPE_CHECKING:
    from torch import Tensor

    from gradlint.call.draws import Shape


def recurrent(
    input: Tensor,
    h_0: Tensor,
    c_0: Tensor | None = None,
    *,
    layers: int,
    bidirectional: bool,
    batch_first: bool,
    **weights: Tensor,
) -> dict[str, Tensor]:
    """Calls the op behind nn.LSTM or nn.GRU. The weights come in the order in which those modules hold them."""
    import torch

    settings = (list(weights.values()), "bias_ih_l0" in weights, layers, 0.0, True, bidirectional, batch_first)
    if c_0 is None:
        return dict(zip(("output", "h_n"), torch.gru(input, h_0, *settings), strict=True))
    return dict(zip(("output", "h_n", "c_n"), torch.lstm(input, (h_0, c_0), *settings), strict=True))


class Recurrent(Probe):
    gates: ClassVar[int]
    states: ClassVar[tuple[str, ...]]
    tf32_kind = "rnn"
    variants = ({"batch_first": True}, {"bidirectional": True, "bias": False}, {"layers": 2, "bias": False})

    steps: int = size(3, "Time steps.", most=33)
    batch: int = size(2, "Sequences in the batch.")
    input_size: int = size(5, "Features of the input.")
    hidden_size: int = size(6, "Features of the state.", most=256)
    layers: int = Field(1, ge=1, le=8, description="Layers.")
    bidirectional: bool = Field(False, description="Run in both directions.")
    batch_first: bool = Field(False, description="The batch is the first dimension of the input.")
    bias: bool = Field(True, description="Add biases.")

    def workload(self) -> Workload:
        directions = ("", "_reverse") if self.bidirectional else ("",)
        leading = (self.batch, self.steps) if self.batch_first else (self.steps, self.batch)
        state = Input((self.layers * len(directions), self.batch, self.hidden_size), partial(draws.normal, std=0.5))
        inputs = {"input": Input((*leading, self.input_size))} | dict.fromkeys(self.states, state)
        rows = self.gates * self.hidden_size
        for layer in range(self.layers):
            fan_in = len(directions) * self.hidden_size if layer else self.input_size
            shapes: dict[str, Shape] = {"weight_ih": (rows, fan_in), "weight_hh": (rows, self.hidden_size)}
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)} if self.bias else {}
            # Weights of unit variance would saturate the gates and make the recurrence chaotic.
            inputs |= {
                f"{name}_l{layer}{direction}": Input(shape, partial(draws.normal, std=shape[-1] ** -0.5), weight=True)
                for direction in directions
                for name, shape in shapes.items()
            }
        options = self.model_dump(include={"layers", "bidirectional", "batch_first"})
        return Workload(
            recurrent, inputs, options, scratch=4 * self.steps * self.batch * rows, prepare=recurrent_weights_accepted
        )


class Lstm(Recurrent):
    """LSTM, with gradients through its output and both final states. cuDNN, MIOpen and oneDNN each fuse it."""

    name = "lstm"
    gates = 4
    states = ("h_0", "c_0")


class Gru(Recurrent):
    """GRU, with gradients through its output and its final state."""

    name = "gru"
    gates = 3
    states = ("h_0",)
