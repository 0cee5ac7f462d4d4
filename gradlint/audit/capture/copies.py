"""Host copies of what went into one call and what came out of it, within the memory limit."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from math import prod

import torch
from torch import Tensor

from gradlint.audit.capture.invocation import RECURRENT, Invocation
from gradlint.audit.capture.slicing import Cut, cuts
from gradlint.call.replay import Named
from gradlint.errors import Unsupported
from gradlint.oracle.run import strided_copy

# What the oracle holds at its peak, for each element that goes into or comes out of a call.
BYTES_TO_JUDGE = 128
# A slice has about this many elements in its largest tensor.
SLICE_ELEMENTS = 1 << 14
TOO_BIG = "it is too big for the memory limit (--memory), and cannot be sliced to fit"


class Full(Exception):
    """There is no room until the copies that wait have been judged."""


class Allowance:
    """Bytes that are lent to an object until it is collected."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0

    def lend(self, owner: object, size: int) -> None:
        if self.used + size > self.limit:
            raise Full
        self.used += size
        weakref.finalize(owner, self._take_back, size)

    def _take_back(self, size: int) -> None:
        self.used -= size


def to_host(tensor: Tensor) -> Tensor:
    """Keeps the strides, unless they span far more memory than the values need."""
    tensor = tensor.detach().to_dense()
    span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if tensor.is_contiguous() or span > 4 * tensor.numel():
        return tensor.to("cpu", copy=True)
    return strided_copy(tensor.cpu(), tensor)


@dataclass(eq=False)
class Piece:
    """The whole of a call, or some indices along one cut."""

    cut: Cut | None = None
    indices: Tensor | None = None
    # The share of a mean loss that these indices make up.
    weight: float = 1.0
    inputs: Named = field(default_factory=dict)
    outputs: Named = field(default_factory=dict)
    seeds: Named = field(default_factory=dict)
    gradients: Named = field(default_factory=dict)

    def _along(self, tensor: Tensor, dim: int | None) -> Tensor:
        if dim is None or self.indices is None:
            return to_host(tensor)
        dense = tensor.detach().to_dense()
        dense = dense.reshape(-1) if self.cut and self.cut.flat else dense
        return dense.index_select(dim, self.indices.to(tensor.device)).cpu()

    def of_input(self, name: str, tensor: Tensor) -> Tensor:
        return self._along(tensor, self.cut.inputs.get(name) if self.cut else None)

    def of_output(self, tensor: Tensor) -> Tensor:
        return self._along(tensor, self.cut.output if self.cut else None)

    def judges(self, name: str) -> bool:
        """Whether it holds all that the gradient of this input depends on."""
        return self.cut is None or name in self.cut.inputs


def _indices(call: Invocation, cut: Cut, share: float, energy: Tensor | None) -> Tensor:
    """Both ends, where kernels have their edge cases, and an even spread. Where the gradient is known, the indices
    that carry most of it come first, since a slice of zeros would prove nothing."""
    length = cut.length(call)
    count = min(length, max(1, round(length * share)))
    points = count if energy is None else count // 2
    spread = length - 1 - torch.arange(points, device="cpu") * (length - 1) // max(points - 1, 1)
    return spread if energy is None else torch.cat([spread, energy.topk(count - len(spread)).indices]).unique()


def slices(call: Invocation, inputs: Named, outputs: Named, gradients: Named, elements: int) -> list[Piece]:
    """A piece for each cut, with no tensors in it yet."""
    pieces = []
    for cut in cuts(call):
        known = [(gradients[name], dim) for name, dim in cut.inputs.items() if name in gradients]
        energy = None
        if known and not cut.flat:
            gradient, dim = max(known, key=lambda pair: pair[0].numel())
            others = [other for other in range(gradient.dim()) if other != dim % gradient.dim()]
            energy = (gradient.abs().amax(others) if others else gradient.abs()).float()
        largest = max(t.numel() for t in (*(inputs[name] for name in cut.inputs), *outputs.values()))
        piece = Piece(cut, _indices(call, cut, elements / max(largest, 1), energy))
        if cut.output is None and call.given.get("reduction", "mean") == "mean":
            counted = (inputs["target"] != call.given.get("ignore_index", -100)).cpu()
            piece.weight = float(counted[piece.indices].sum() / counted.sum())
        if piece.weight > 0:
            pieces.append(piece)
    return pieces


def cost(call: Invocation, piece: Piece, output_elements: int) -> int:
    """The bytes that judging `piece` takes. An input that is not cut gets no gradient there, and costs far less."""
    share = 1.0 if piece.cut is None or piece.indices is None else len(piece.indices) / piece.cut.length(call)
    elements = share * output_elements
    elements += sum(prod(shape) * (share if piece.judges(name) else 0.25) for name, shape in call.shapes.items())
    if call.name == "scaled_dot_product_attention" and "key" in call.shapes:
        elements += share * prod(call.shapes["query"][:-1]) * call.shapes["key"][-2] / 2
    if call.name in RECURRENT:  # each layer keeps its gates, and has about four weights
        elements += output_elements * len(call.shapes) / 2
    return int(elements * BYTES_TO_JUDGE)


def choices(result: object) -> list[Tensor]:
    """The indices that an op such as topk returns beside its values."""
    indices = getattr(result, "indices", None) if isinstance(result, tuple) else None
    return [] if indices is None else [to_host(indices)]


def generator_states(device: torch.device) -> list[Tensor]:
    others = [] if device.type == "cpu" else [torch.get_device_module(device.type).get_rng_state(device)]
    return [torch.get_rng_state(), *others]


def set_generator_states(device: torch.device, states: list[Tensor]) -> None:
    torch.set_rng_state(states[0])
    if device.type != "cpu":
        torch.get_device_module(device.type).set_rng_state(states[1], device)


class Capture:
    """Raises Unsupported if the call can never fit, and Full if it does not fit now.

    `like` has the sizes of the outputs. It is a guess for a call that must be copied before it runs.
    """

    def __init__(
        self, call: Invocation, inputs: Named, like: Named, allowance: Allowance, generators: list[Tensor] | None
    ) -> None:
        self.call, self.output_elements = call, sum(tensor.numel() for tensor in like.values())
        # Their states before the call, if it was known then that the call would be judged.
        self.generators = generators
        self.differentiated: dict[str, None] = {}
        self.choices: list[Tensor] = []
        self.pieces = [Piece()]
        if cost(call, self.pieces[0], self.output_elements) > allowance.limit:
            sliced = slices(call, inputs, like, {}, SLICE_ELEMENTS)
            self.pieces = [p for p in sliced if cost(call, p, self.output_elements) <= allowance.limit]
        if not self.pieces:
            raise Unsupported(TOO_BIG)
        # Values and gradients, at 4 bytes each.
        allowance.lend(
            self, sum(cost(call, piece, self.output_elements) for piece in self.pieces) * 8 // BYTES_TO_JUDGE
        )
        for piece in self.pieces:
            piece.inputs = {name: piece.of_input(name, tensor) for name, tensor in inputs.items()}

    def add_outputs(self, outputs: Named) -> None:
        for piece in self.pieces:
            piece.outputs = {name: piece.of_output(tensor) for name, tensor in outputs.items()}

    def add_seed(self, name: str, seed: Tensor) -> None:
        for piece in self.pieces:
            piece.seeds[name] = piece.of_output(seed)

    def add_gradient(self, name: str, part: Tensor | None) -> None:
        """None is a gradient of zeros."""
        self.differentiated[name] = None
        for piece in self.pieces:
            if piece.judges(name):
                copy = torch.zeros_like(piece.inputs[name]) if part is None else piece.of_input(name, part)
                piece.gradients[name] = piece.gradients[name] + copy if name in piece.gradients else copy

    def keep(self, names: set[str]) -> None:
        """Drops the gradients of all other inputs."""
        self.differentiated = {name: None for name in self.differentiated if name in names}
        for piece in self.pieces:
            piece.gradients = {name: gradient for name, gradient in piece.gradients.items() if name in names}
