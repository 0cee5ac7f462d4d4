"""Finds the worst block of each result of a large product, for the oracle to judge.

A result is linear in each operand. So a few random mixes of its columns can be computed exactly for a fraction of the
work, and an error in any one element shows in its row's mixes. The rows that stand out are then computed exactly, which
shows the worst columns. If the block of those rows and columns passes, there is no worse one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import ceil, isqrt, sqrt
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from gradlint.audit.capture.copies import BYTES_TO_JUDGE, REDISTRIBUTED, Capture, MemoryLimit, Values, to_host
from gradlint.audit.capture.piece import Piece
from gradlint.audit.capture.tensors import has_memory
from gradlint.audit.coverage.call_site import internal_failure
from gradlint.call.isolation import isolated
from gradlint.call.replay import Named
from gradlint.call.tensors import generator_for, widen
from gradlint.device.float64 import has_sound_float64
from gradlint.errors import Unsupported
from gradlint.op_rules.products import Dims, Index, Product
from gradlint.oracle.reference.float64 import WithFormulas
from gradlint.torch_private import eagerly, version

OUTPUT = "output"
MIXES = 2
# No more elements of one tensor than this are in float64 at once. A device needs more to be kept busy.
_CHUNK, _DEVICE_CHUNK = 1 << 20, 1 << 24
# A block's call has about this many elements. The block itself has at least that many, so that a factor shows.
_BLOCK_CALL_ELEMENTS, _LEAST_BLOCK_ELEMENTS, _MOST_BLOCK_INDICES = 1 << 16, 64, 32

# Takes a tensor and one of its dimensions, and returns the tensor with fewer indices along it.
Shrink = Callable[[Tensor, int], Tensor]


def _worst(errors: Tensor, sizes: Tensor, count: int) -> Tensor:
    """Returns the indices that are furthest off for their size, those furthest off, and the largest, in turn."""
    errors, sizes = errors.nan_to_num(torch.inf), sizes.nan_to_num(0.0, 0.0)
    relative = errors / (sizes + 1e-3 * sizes.square().mean().sqrt() + torch.finfo(sizes.dtype).tiny)
    count = min(count, len(errors))
    rankings = torch.stack([figures.topk(count).indices for figures in (relative, errors, sizes)], 1)
    return torch.tensor(sorted(list(dict.fromkeys(rankings.flatten().tolist()))[:count]), device="cpu")


def _selecting(indices: Tensor) -> Shrink:
    return lambda tensor, dim: tensor.index_select(dim, indices.to(tensor.device))


@dataclass
class _Result:
    """The output of a product, or the gradient of one input, with the tensors that it was computed from."""

    product: Product
    inputs: Named
    grad_output: Tensor | None
    name: str
    observed: Tensor
    # The float64 arithmetic runs here.
    device: torch.device
    # The block must be judged in this many bytes.
    memory: int

    @property
    def dims(self) -> Dims:
        return self.product.output if self.grad_output is None else self.product.inputs[self.name]

    @property
    def _chunk(self) -> int:
        return _CHUNK if self.device.type == "cpu" else _DEVICE_CHUNK

    def _tensors(self) -> dict[str, tuple[Tensor, Dims]]:
        tensors = {name: (tensor, self.product.inputs[name]) for name, tensor in self.inputs.items()}
        tensors["observed"] = self.observed, self.dims
        return tensors if self.grad_output is None else tensors | {"grad": (self.grad_output, self.product.output)}

    def _mixed(self, tensor: Tensor, dim: int) -> Tensor:
        """Returns a few random mixes of the indices along `dim`. No weight is near zero, so no index is left out."""
        uniform = torch.rand(
            tensor.shape[dim], MIXES, generator=generator_for("mixes"), dtype=torch.float64, device="cpu"
        )
        weights = uniform.where(uniform >= 0.5, uniform - 1).to(self.device)
        dim %= tensor.dim()

        def mix(part: Tensor, weights: Tensor) -> Tensor:
            wide = widen(part.to(self.device))
            if dim == wide.dim() - 1:
                return wide @ weights
            rows = wide.reshape(-1, *wide.shape[dim : dim + 1], wide.shape[dim + 1 :].numel())
            return (weights.T @ rows).view(*wide.shape[:dim], MIXES, *wide.shape[dim + 1 :])

        others = [other for other in range(tensor.dim()) if other != dim]
        if tensor.numel() <= self._chunk or not others:
            return mix(tensor, weights)
        longest = max(others, key=lambda other: (tensor.shape[other] >= tensor.numel() / self._chunk, -other))
        step = max(tensor.shape[longest] * self._chunk // tensor.numel(), 1)
        return torch.cat([mix(part, weights) for part in tensor.split(step, longest)], longest)

    def _exact(self, tensors: Named) -> Tensor:
        inputs = {name: tensors[name] for name in self.inputs}
        with eagerly(), WithFormulas():
            if self.grad_output is None:
                return self.product.fn(**inputs)
            with torch.enable_grad():
                leaf = inputs[self.name] = inputs[self.name].detach().requires_grad_()
                return torch.autograd.grad(self.product.fn(**inputs), leaf, tensors["grad"])[0]

    def _errors_along(self, index: Index, shrinks: dict[Index, Shrink]) -> tuple[Tensor, Tensor]:
        """Shrinks the other indices, and returns the norms of the error and the exact values along `index`."""
        whole, split = {}, {}
        for name, (tensor, dims) in self._tensors().items():
            if index in dims:
                split[name] = tensor, dims
            else:
                whole[name] = self._shrunk(tensor, dims, shrinks)
        length = self.observed.shape[self.dims[index]]
        sizes = [t.numel() for t, dims in split.values() if not dims.keys() & shrinks.keys()]
        step, found = max(length * self._chunk // max([*sizes, self._chunk]), 1), []
        for start in range(0, length, step):
            tensors = dict(whole)
            for name, (tensor, dims) in split.items():
                tensors[name] = self._shrunk(
                    tensor.narrow(dims[index], start, min(step, length - start)), dims, shrinks
                )
            exact = self._exact(tensors)
            error = (tensors["observed"] - exact).where(exact.isfinite(), 0.0)
            by_index = (each.movedim(self.dims[index], 0)[..., None].flatten(1) for each in (error, exact))
            found.append(torch.stack([vector_norm(each, dim=1) for each in by_index]))
        errors, sizes_along = torch.cat(found, 1).cpu()
        return errors, sizes_along

    def _shrunk(self, tensor: Tensor, dims: Dims, shrinks: dict[Index, Shrink]) -> Tensor:
        for index in dims.keys() & shrinks.keys():
            tensor = shrinks[index](tensor, dims[index])
        return widen(tensor.to(self.device))

    def _block_indices(self) -> int:
        """Returns how many values of each of its indices the block has."""
        own, per_index, riding = self.dims, 0, self.observed.numel()
        for dim in own.values():
            riding //= self.observed.shape[dim]
        for tensor, dims in self._tensors().values():
            if len(shared := dims.keys() & own.keys()) == 1:
                per_index += tensor.numel() // tensor.shape[dims[shared.pop()]]

        def most_within(elements: int) -> int:
            return min(elements // max(per_index, 1), isqrt(elements // (2 * riding)))

        least = max(ceil(sqrt(_LEAST_BLOCK_ELEMENTS / riding)), 2)
        wanted = max(min(most_within(_BLOCK_CALL_ELEMENTS), _MOST_BLOCK_INDICES), least)
        return max(min(wanted, most_within(self.memory // BYTES_TO_JUDGE // 2)), 1)

    def worst_block(self) -> Piece:
        """Raises Unsupported if the tensors are not those of one product, as the shards of DTensors may not be."""
        lengths = {(index, t.shape[dim]) for t, dims in self._tensors().values() for index, dim in dims.items()}
        if len(lengths) > len(dict(lengths)):
            raise Unsupported(REDISTRIBUTED)
        try:
            return self._worst_block()
        except torch.cuda.OutOfMemoryError:
            return replace(self, device=torch.device("cpu"))._worst_block()

    def _worst_block(self) -> Piece:
        count, chosen = self._block_indices(), dict[Index, Tensor]()
        # Rows are never mixed, since those of a grouped product belong to different weights.
        indices = sorted(self.dims, key=("row", "column", "inner").index)
        shrinks: dict[Index, Shrink] = {}
        if self.grad_output is not None and "inner" not in self.dims:  # A bias gets the same from any product.
            shrinks["inner"] = _selecting(torch.zeros(1, dtype=torch.int64, device="cpu"))
        for index in indices:
            mixes: dict[Index, Shrink] = {other: self._mixed for other in indices if other != index}
            chosen[index] = _worst(*self._errors_along(index, mixes | shrinks), count)
            shrinks[index] = _selecting(chosen[index])

        copies = {}
        for name, (tensor, dims) in self._tensors().items():
            for index in dims.keys() & shrinks.keys():
                tensor = shrinks[index](tensor, dims[index])
            copies[name] = to_host(tensor)
        values = Values({name: copies[name] for name in self.inputs})
        if self.grad_output is None:
            values.outputs = {self.name: copies["observed"]}
        else:
            values.grad_outputs, values.gradients = {OUTPUT: copies["grad"]}, {self.name: copies["observed"]}
        rank = self.observed.dim()
        spans = [f"{int(at[0])} to {int(at[-1])} of dimension {self.dims[i] % rank}" for i, at in chosen.items()]
        place = f"its worst block, within {' and '.join(spans)}" if spans else ""
        return Piece(
            self.product.fn, values, 1.0, place, result_share=copies["observed"].numel() / self.observed.numel()
        )


def _arithmetic_device(device: torch.device) -> torch.device:
    return device if device.type != "cpu" and has_sound_float64(device) else torch.device("cpu")


def blocks_of(capture: Capture, product: Product, memory: int) -> Iterator[Piece]:
    """Yields the worst block of the output and of each gradient of a whole capture."""
    inputs, device = product.prepare(capture.inputs), _arithmetic_device(capture.call.device)
    for name, output in capture.outputs.items():
        yield _Result(product, inputs, None, name, output, device, memory).worst_block()
    for name, gradient in capture.gradients.items():
        yield _Result(product, inputs, capture.grad_outputs[OUTPUT], name, gradient, device, memory).worst_block()


class SketchedCapture(Capture):
    """The worst blocks of a product that is too large to judge whole. They are found in the program's own tensors."""

    is_whole = False

    def __init__(self, *arguments: Any, product: Product) -> None:
        self._product = product
        self.output_block: Piece | None = None
        self.gradient_blocks: dict[str, Piece] = {}
        self._grad_output: Tensor | None = None
        super().__init__(*arguments)

    def _add_inputs(self, inputs: Named, like_outputs: Named, memory: MemoryLimit) -> None:
        self._memory = memory.limit
        # Autograd keeps the operands alive until the backward pass anyway. Under autocast it keeps their casts.
        kept = {name: tensor.detach() for name, tensor in inputs.items()}
        for name, tensor in inputs.items():
            if self.call.autocast and tensor.dtype == torch.float32 and not tensor.is_leaf:
                kept[name] = kept[name].to(self.call.autocast)
        self._live = self._product.prepare(kept)
        self._versions = {name: version(tensor) for name, tensor in self._live.items()}

    def _block(self, name: str, observed: Tensor, grad_output: Tensor | None) -> Piece | None:
        """Returns None, and notes the obstacle, if the result cannot be searched."""
        try:
            with isolated(self.call.device):
                device = _arithmetic_device(self.call.device)
                result = _Result(self._product, self._live, grad_output, name, observed.detach(), device, self._memory)
                return result.worst_block()
        except Exception as error:
            self.obstacle = str(error) if isinstance(error, Unsupported) else internal_failure(error)
            return None

    def add_outputs(self, outputs: Named) -> None:
        self.output_block = self._block(OUTPUT, outputs[OUTPUT], None)

    def add_grad_output(self, name: str, grad_output: Tensor) -> None:
        self._grad_output = grad_output.detach()

    def add_gradient(self, name: str, term: Tensor | None) -> None:
        if term is None or self._grad_output is None:
            return
        self.differentiated[name] = None
        # An operand's gradient does not depend on its own values.
        changed = [other for other, tensor in self._live.items() if version(tensor) != self._versions[other]]
        if set(changed) - {name} or not all(map(has_memory, self._live.values())):
            self.obstacle = "an operand was changed or freed before the backward pass"
        elif block := self._block(name, term, self._grad_output):
            self.gradient_blocks[name] = block

    def keep_gradients(self, names: set[str]) -> None:
        super().keep_gradients(names)
        self.gradient_blocks = {name: block for name, block in self.gradient_blocks.items() if name in names}

    def for_another_pass(self) -> Capture:
        other = super().for_another_pass()
        vars(other).update(gradient_blocks={}, _grad_output=None)
        return other

    def release_live_tensors(self) -> None:
        self._live, self._grad_output = {}, None

    def pieces(self) -> list[Piece]:
        return [*filter(None, [self.output_block]), *self.gradient_blocks.values()]
