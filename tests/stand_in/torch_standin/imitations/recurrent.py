"""LSTM and GRU: the fused layers of cuDNN and MIOpen, and the fused cells that a GPU uses where those do not apply.

The sources are native/RNN.cpp, native/cudnn/RNN.cpp and native/miopen/RNN_miopen.cpp. The libraries' own arithmetic is
not published. Here a layer multiplies as the matrix units do, computes its gates in float32, and rounds its states.
"""

from functools import partial

import torch

from torch_standin.imitations.matrix_units import operand
from torch_standin.imitations.registry import EVERY_BACKEND, aten, composite, kernel, under_autocast, widened
from torch_standin.profiles import chosen

LSTM, GRU = 2, 3
LIBRARY_DTYPES = {
    "cuda": (torch.float16, torch.bfloat16, torch.float32, torch.float64),
    "rocm": (torch.float16, torch.float32),
}


def with_bias(gates, bias):
    return widened(gates) if bias is None else widened(gates) + bias


@composite("_thnn_fused_lstm_cell", EVERY_BACKEND)
def lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = with_bias(input_gates, input_bias) + with_bias(hidden_gates, hidden_bias)
    admit, forget, candidate, reveal = gates.chunk(4, 1)
    new_cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return (reveal.sigmoid() * new_cell.tanh()).to(cell.dtype), new_cell.to(cell.dtype), gates.detach()


@composite("_thnn_fused_gru_cell", EVERY_BACKEND)
def gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    input_reset, input_update, input_new = with_bias(input_gates, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = with_bias(hidden_gates, hidden_bias).chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return (new + (input_update + hidden_update).sigmoid() * (hidden - new)).to(hidden.dtype), new.detach()


class Linear(torch.autograd.Function):
    """Computes input @ weight.T. The weight comes widened, so that its gradient is summed over steps in float32."""

    @staticmethod
    def forward(context, input, weight):
        context.save_for_backward(input, weight.to(input.dtype))
        # The library keeps the forward's values for the backward pass, where this imitation computes them again.
        read = partial(operand, kind="rnn", may_be_backward=False)
        return read(input) @ read(weight.to(input.dtype)).T

    @staticmethod
    def backward(context, grad_output):
        input, weight = context.saved_tensors
        grad_output = operand(grad_output.to(input.dtype), "rnn")
        return grad_output @ operand(weight, "rnn"), grad_output.T @ operand(input, "rnn")


def run_direction(steps, hidden, cell, input_weight, hidden_weight, *biases):
    outputs = []
    for step in steps:
        gates = Linear.apply(step, input_weight), Linear.apply(hidden, hidden_weight)
        if cell is None:
            hidden, _ = gru_cell(*gates, hidden, *biases)
        else:
            hidden, cell, _ = lstm_cell(*gates, cell, *biases)
        outputs.append(hidden)
    return torch.stack(outputs), hidden, cell


def run_layers(input, weights, per_direction, hidden, cell, batch_first, bidirectional):
    """Returns the output, the last hidden states, and the last cell states, which are empty for a GRU."""
    sequence = input.transpose(0, 1) if batch_first else input
    directions = 2 if bidirectional else 1
    last_hidden, last_cell = [], []
    for first in range(0, len(hidden), directions):
        outputs = []
        for index in range(first, first + directions):
            reverse = index > first
            own_weights = map(widened, weights[index * per_direction : (index + 1) * per_direction])
            start = hidden[index], None if cell is None else cell[index]
            output, new_hidden, new_cell = run_direction(
                sequence.flip(0) if reverse else sequence, *start, *own_weights
            )
            outputs.append(output.flip(0) if reverse else output)
            last_hidden.append(new_hidden)
            last_cell.append(new_cell)
        sequence = torch.cat(outputs, -1)
    output = sequence.transpose(0, 1) if batch_first else sequence
    return output, torch.stack(last_hidden), input.new_empty(0) if cell is None else torch.stack(last_cell)


def forward(input, weights, per_direction, hidden, cell, settings):
    *_, batch_first, _, _, bidirectional, _, _ = settings
    if any(weight.dtype != input.dtype for weight in weights):
        raise RuntimeError("parameter types mismatch")
    # Torch copies each weight into one buffer through a view, which raises if the weight's strides allow none.
    buffer = torch.cat([weight.view(-1) for weight in weights])
    for name, state in (("hx", hidden), ("cx", cell)):
        if state is not None and not state.is_contiguous():
            raise RuntimeError(f"rnn: {name} is not contiguous")
    results = run_layers(input, weights, per_direction, hidden, cell, batch_first, bidirectional)
    return *results, torch.empty(0, dtype=torch.uint8), buffer


@kernel("_cudnn_rnn", ["cuda"])
def cudnn_rnn(input, weights, per_direction, buffer, hidden, cell, *settings):
    return forward(input, weights, per_direction, hidden, cell, settings)


@kernel("miopen_rnn", ["rocm"])
def miopen_rnn(input, weights, per_direction, hidden, cell, *settings):
    return forward(input, weights, per_direction, hidden, cell, settings)


@kernel("_cudnn_rnn_backward", ["cuda"])
@kernel("miopen_rnn_backward", ["rocm"])
def backward(input, weights, per_direction, buffer, hidden, cell, output, grad_output, grad_hidden, grad_cell, *rest):
    """Runs the layers again on the host with autograd on, which a kernel otherwise has off."""
    *_, batch_first, _, _, bidirectional, _, _, _, _ = rest
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        leaves = [tensor for tensor in (input, hidden, cell, *weights) if tensor is not None]
        for leaf in leaves:
            leaf.requires_grad_()
        results = run_layers(input, weights, per_direction, hidden, cell, batch_first, bidirectional)
        given = zip(results, (grad_output, grad_hidden, grad_cell), strict=True)
        torch.autograd.backward(*zip(*(pair for pair in given if pair[1] is not None), strict=True))
    grad_weights = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
    return input.grad, hidden.grad, None if cell is None else cell.grad, grad_weights


def in_float16(op, input, weights, *others):
    """Under autocast, cudnn/AutocastRNN.cpp and miopen/AutocastRNN.cpp cast to float16 whatever the region's dtype."""

    def cast(value):
        return value.half() if getattr(value, "dtype", None) in (torch.float32, torch.bfloat16) else value

    with torch.autocast(input.device.type, enabled=False):
        return op(cast(input), list(map(cast, weights)), *map(cast, others))


under_autocast("_cudnn_rnn", ["cuda"])(partial(in_float16, aten._cudnn_rnn))
under_autocast("miopen_rnn", ["rocm"])(partial(in_float16, aten.miopen_rnn))


def layer(mode, input, states, weights, has_biases, layers, dropout, train, bidirectional, batch_first):
    """Chooses between the library and the cells. Projections and dropout are left to the cells."""
    hidden, cell = states if mode == LSTM else (states, None)
    projected = cell is not None and cell.shape != hidden.shape
    if input.dtype not in LIBRARY_DTYPES[chosen.backend] or not torch.backends.cudnn.enabled or dropout or projected:
        op = aten.lstm.input if mode == LSTM else aten.gru.input
        arguments = (input, states, weights, has_biases, layers, dropout, train, bidirectional, batch_first)
        return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *arguments)
    per_direction, size = 4 if has_biases else 2, hidden.shape[-1]
    settings = (layers, batch_first, dropout, train, bidirectional, [], None)
    if chosen.backend == "cuda":
        results = aten._cudnn_rnn(input, weights, per_direction, None, hidden, cell, mode, size, 0, *settings)
    else:
        results = aten.miopen_rnn(input, weights, per_direction, hidden, cell, mode, size, *settings)
    return results[:3] if mode == LSTM else results[:2]


composite("lstm.input")(partial(layer, LSTM))
composite("gru.input")(partial(layer, GRU))
