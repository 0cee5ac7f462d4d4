"""Chooses the slices on which a large call is judged, and estimates the memory that judging one takes."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import prod

import torch
from torch import Tensor

from gradlint.audit.capture.invocation import Invocation
from gradlint.call.replay import Named
from gradlint.call.tensors import strided_copy
from gradlint.op_rules.slicing import SliceAxis, hidden_elements, loss_weight, slice_axes

# The oracle holds this much at its peak, for each element that goes into or comes out of a call.
BYTES_TO_JUDGE = 128
# A slice has about this many elements in its largest tensor.
SLICE_ELEMENTS = 1 << 14


def to_host(tensor: Tensor) -> Tensor:
    """Returns a copy on the host. It keeps the strides, unless they span far more memory than the values need."""
    tensor = tensor.detach().to_dense()
    span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if tensor.is_contiguous() or span > 4 * tensor.numel():
        return tensor.to("cpu", copy=True)
    return strided_copy(tensor.cpu(), tensor)


@dataclass(eq=False)
class Slice:
    """Host copies of a call's tensors at some indices along one axis. With no axis, it holds the whole call."""

    axis: SliceAxis | None = None
    indices: Tensor | None = None
    # These indices make up this share of a mean loss.
    weight: float = 1.0
    inputs: Named = field(default_factory=dict)
    outputs: Named = field(default_factory=dict)
    grad_outputs: Named = field(default_factory=dict)
    gradients: Named = field(default_factory=dict)

    def _along(self, tensor: Tensor, dim: int | None) -> Tensor:
        if dim is None or self.indices is None:
            return to_host(tensor)
        dense = tensor.detach().to_dense()
        dense = dense.reshape(-1) if self.axis and self.axis.flat else dense
        return dense.index_select(dim, self.indices.to(tensor.device)).cpu()

    def of_input(self, name: str, tensor: Tensor) -> Tensor:
        """Copies this slice of an input, or of its gradient."""
        return self._along(tensor, self.axis.inputs.get(name) if self.axis else None)

    def of_output(self, tensor: Tensor) -> Tensor:
        """Copies this slice of an output, or of its grad_output."""
        return self._along(tensor, self.axis.output if self.axis else None)

    def judges(self, name: str) -> bool:
        """Returns whether the slice holds everything that its part of this input's gradient depends on."""
        return self.axis is None or name in self.axis.inputs


def _indices(length: int, share: float, magnitudes: Tensor | None) -> Tensor:
    """Picks an even spread of indices that includes both ends, where kernels have their edge cases.

    Where the gradient's magnitudes are known, half are those of the largest, since a slice of zeros proves nothing.
    """
    count = min(length, max(1, round(length * share)))
    points = count if magnitudes is None else count // 2
    spread = length - 1 - torch.arange(points, device="cpu") * (length - 1) // max(points - 1, 1)
    if magnitudes is None:
        return spread
    return torch.cat([spread, magnitudes.topk(count - len(spread)).indices]).unique()


def slices(call: Invocation, inputs: Named, outputs: Named, gradients: Named, elements: int) -> list[Slice]:
    """Returns a slice of about `elements` elements for each axis that the call has. They hold no tensors yet."""
    if call.kind != "torch":
        return []
    parts = []
    for axis in slice_axes(call):
        known = [(gradients[name], dim) for name, dim in axis.inputs.items() if name in gradients]
        magnitudes = None
        if known and not axis.flat:
            gradient, dim = max(known, key=lambda pair: pair[0].numel())
            others = [other for other in range(gradient.dim()) if other != dim % gradient.dim()]
            magnitudes = (gradient.abs().amax(others) if others else gradient.abs()).float()
        largest = max(t.numel() for t in (*(inputs[name] for name in axis.inputs), *outputs.values()))
        indices = _indices(axis.length(call), elements / max(largest, 1), magnitudes)
        weight = loss_weight(call, inputs, indices) if axis.output is None else 1.0
        if weight > 0:
            parts.append(Slice(axis, indices, weight))
    return parts


def bytes_to_judge(call: Invocation, part: Slice, output_elements: int) -> int:
    """Estimates the memory that judging a slice takes. An input that stays whole gets no gradient, so it costs less."""
    share = 1.0 if part.axis is None or part.indices is None else len(part.indices) / part.axis.length(call)
    elements = share * output_elements + hidden_elements(call, share, output_elements)
    elements += sum(prod(shape) * (share if part.judges(name) else 0.25) for name, shape in call.shapes.items())
    return int(elements * BYTES_TO_JUDGE)
