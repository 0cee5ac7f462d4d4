"""What a planted fault does to one tensor of a run.

Each effect takes the sound tensor and its place, and returns the spoiled tensor. Some change the result directly, and
the others run the real kernel again on operands that were misread.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from benchmarks.planted_faults.planting import Planting
from benchmarks.planted_faults.traits import GRAD_OUTPUT
from gradlint.call.call import Call
from gradlint.call.tensors import generator_for, random_signs
from gradlint.errors import InputError
from gradlint.oracle.constants import roundoff
from gradlint.scan.cases import configured, probe_of


@dataclass(frozen=True)
class Place:
    planting: Planting
    part: str
    name: str

    @property
    def sound(self) -> Tensor:
        return getattr(self.planting.run, self.part)[self.name]

    def from_call(self, call: Call) -> Tensor:
        """Returns this tensor of another call, or the sound one where that call has none like it."""
        try:
            found = getattr(call.run(), self.part)[self.name]
        except Exception:  # The misread operands are outside the op's domain.
            return self.sound
        return found if (found.shape, found.dtype) == (self.sound.shape, self.sound.dtype) else self.sound

    def misreading(self, operand: str, change: Callable[[Tensor], Tensor]) -> Tensor:
        call = self.planting.call
        if operand in call.inputs:
            given = call.inputs[operand]
            changed = change(given.detach()).requires_grad_(given.requires_grad)
            return self.from_call(replace(call, inputs=call.inputs | {operand: changed}))
        if operand != GRAD_OUTPUT:
            return self.sound
        grad_outputs = {name: change(tensor) for name, tensor in self.planting.run.grad_outputs.items()}
        return self.from_call(replace(call, grad_output=lambda name, output: grad_outputs.get(name)))

    @property
    def terms(self) -> str:
        """The operand whose elements this tensor is made of: grad_output for a gradient, else the first input."""
        inputs = self.planting.call.inputs
        if self.part == "gradients" or GRAD_OUTPUT in inputs:
            return GRAD_OUTPUT
        return next(name for name, tensor in inputs.items() if tensor.is_floating_point())


def dense_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _tile(tensor: Tensor, width: int) -> Tensor:
    """Returns a view of `width` elements from the middle of a dense tensor."""
    start = tensor.numel() // 2 // width * width
    return tensor.view(-1)[start : start + width]


def scaled(tensor: Tensor, place: Place, factor: float) -> Tensor:
    return tensor * factor


def tile_scaled(tensor: Tensor, place: Place, width: int, factor: float) -> Tensor:
    """One tile is dropped (0), added twice (2), or loses a part of its updates."""
    tensor = dense_copy(tensor)
    _tile(tensor, width).mul_(factor)
    return tensor


def tile_unwritten(tensor: Tensor, place: Place, width: int) -> Tensor:
    """One tile keeps the NaN that a scan fills new memory with."""
    tensor = dense_copy(tensor)
    _tile(tensor, width).fill_(torch.nan)
    return tensor


def stale_tile(tensor: Tensor, place: Place, width: int) -> Tensor:
    """One tile is added to what an earlier call left there, which is as large as this call's values."""
    tensor = dense_copy(tensor)
    _tile(tensor, width).add_(tensor.float().square().mean().sqrt().to(tensor.dtype))
    return tensor


def _zeroed_from(tensor: Tensor, length: int, start: int) -> Tensor:
    tensor = dense_copy(tensor)
    tensor.narrow(tensor.shape.index(length), start, length - start).zero_()
    return tensor


def _dropped_from(tensor: Tensor, place: Place, length: int, start: int) -> Tensor:
    """Leaves out the work from `start` on, along a dimension of `length`: in the result, or else in its terms."""
    if start >= length:
        return tensor
    if length in tensor.shape:
        return _zeroed_from(tensor, length, start)

    def shortened(terms: Tensor) -> Tensor:
        if length in terms.shape:
            return _zeroed_from(terms, length, start)
        # The dimension is folded into others, so the same share of the elements is left out.
        flat = terms.flatten()
        return _zeroed_from(flat, len(flat), len(flat) * start // length).view(terms.shape)

    return place.misreading(place.terms, shortened)


def tail_dropped(tensor: Tensor, place: Place, size: str, width: int) -> Tensor:
    """The last tile along a dimension is left out, whether it is whole or a remainder."""
    length = place.planting.case.params[size]
    return _dropped_from(tensor, place, length, (length - 1) // width * width)


def dropped_past(tensor: Tensor, place: Place, size: str, limit: int) -> Tensor:
    """A grid or an index stops at `limit`."""
    return _dropped_from(tensor, place, place.planting.case.params[size], limit)


def strides_ignored(tensor: Tensor, place: Place, operand: str) -> Tensor:
    """The operand is read as if it were dense and began at the start of its storage."""
    declared = place.planting.workload.inputs.get(operand)
    if declared and not declared.grad and place.planting.workload.differentiated:
        # An index or a box that is misread could crash the real kernel, so the result goes to the wrong places instead.
        return written_transposed(tensor, place)

    def misread(given: Tensor) -> Tensor:
        stored = given.as_strided((given.untyped_storage().nbytes() // given.itemsize,), (1,), 0)[: given.numel()]
        # The gaps hold NaN, which is easier to see than any number, and which a kernel may take for an address.
        stored = stored.nan_to_num(0.0, torch.inf, -torch.inf)
        return torch.cat([stored, stored.new_zeros(given.numel() - len(stored))]).view(given.shape)

    return place.misreading(operand, misread)


def written_transposed(tensor: Tensor, place: Place) -> Tensor:
    return tensor.mT.reshape(tensor.shape) if tensor.dim() >= 2 else tensor.flatten().flip(0).view(tensor.shape)


def option_ignored(tensor: Tensor, place: Place, option: str) -> Tensor:
    case = place.planting.case
    probe = type(probe_of(case))
    params = {**case.params, option: probe.model_fields[option].default, "target": case.target, "dtype": case.dtype}
    try:
        without = configured(probe, params).workload()
    except InputError:
        return tensor
    workload = place.planting.workload
    # An option that sets the operands' shapes cannot be ignored: the real kernel would read past their ends.
    if any(name in workload.inputs and workload.inputs[name].shape != d.shape for name, d in without.inputs.items()):
        return tensor
    return place.from_call(place.planting.call_of(replace(workload, options=without.options)))


def grad_output_ignored(tensor: Tensor, place: Place) -> Tensor:
    return place.misreading(GRAD_OUTPUT, torch.ones_like)


def half_precision_sum(tensor: Tensor, place: Place) -> Tensor:
    """Models a sum that is rounded after every term: its error grows as √terms, and it stalls at term / roundoff."""
    reference, unit = place.planting.reference, roundoff(getattr(torch, place.planting.case.dtype))
    count = reference.terms_per_element(tensor.numel())
    random_sum = getattr(reference.with_flipped_signs, place.part)[place.name]
    spread = float(random_sum.nan_to_num(0.0, 0.0, 0.0).square().mean().sqrt())
    stall = 2 * spread / math.sqrt(count) / unit
    total = tensor.double().clamp(-stall, stall)
    error = 0.3 * unit * math.sqrt(max(count - 1, 0)) * total.abs().clamp(min=spread)
    return (total + error * random_signs(total, generator_for("half sum"))).to(tensor.dtype)


def result_rounded(tensor: Tensor, place: Place, dtype: str) -> Tensor:
    return tensor.to(getattr(torch, dtype)).to(tensor.dtype)


def mean_rounded(tensor: Tensor, place: Place, operand: str) -> Tensor:
    """The operand is centred on a mean that was saved in half precision."""
    unit = roundoff(getattr(torch, place.planting.case.dtype))

    def shifted(given: Tensor) -> Tensor:
        error = 2 * unit * given.float().mean() * random_signs(given, generator_for("mean"))
        return (given + error).to(given.dtype)

    return place.misreading(operand, shifted)


def flushed(tensor: Tensor, place: Place, operand: str, least: float) -> Tensor:
    return place.misreading(operand, lambda given: given.masked_fill(given.abs() < least, 0))


def saturated(tensor: Tensor, place: Place, operand: str, most: float) -> Tensor:
    return place.misreading(operand, lambda given: given.float().clamp(-most, most).to(given.dtype))


def first_shard_weighted(tensor: Tensor, place: Place, factor: float) -> Tensor:
    """One rank's share of the terms has the wrong weight, as in a mean of means, or is left out."""

    def weighted(terms: Tensor) -> Tensor:
        terms = dense_copy(terms)
        terms[: max(len(terms) // place.planting.case.ranks, 1)] *= factor
        return terms

    return place.misreading(place.terms, weighted)
