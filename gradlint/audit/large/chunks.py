"""Splits a call that is bound by memory into chunks, each of which the oracle judges as a call of its own."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from math import ceil, log2, prod
from typing import Any

from torch import Tensor

from gradlint.audit.capture.copies import (
    REDISTRIBUTED,
    TOO_BIG,
    Capture,
    MemoryLimit,
    Values,
    bytes_to_copy,
    element_count,
    to_host,
)
from gradlint.audit.capture.invocation import Invocation
from gradlint.audit.capture.piece import Piece
from gradlint.audit.large.axes import found_axes, narrowed
from gradlint.audit.large.shared import summed_piece
from gradlint.call.isolation import isolated
from gradlint.call.replay import Named
from gradlint.device.generators import GeneratorStates
from gradlint.errors import Unsupported
from gradlint.op_rules.splitting import Axis, Form, forms_of, hidden_elements


@dataclass(frozen=True)
class Split:
    """One form of a call, with axes along which all of these gradients split."""

    form: Form
    fn: Callable[..., Any]
    axes: list[Axis]
    gradients: list[str]
    judges_outputs: bool
    # These are the call's inputs, as `fn` takes them.
    inputs: Named
    # The number of elements that a chunk would have if it were the whole call.
    elements: int

    def laid_out(self, tensors: Named) -> Named:
        return _laid_out(self.form, tensors)


def elements_of(call: Invocation, inputs: Named, outputs: Named) -> int:
    """Returns how many elements go into a call, come out of it, and are kept inside it."""
    output_elements = element_count(outputs.values())
    return element_count(inputs.values()) + output_elements + hidden_elements(call, output_elements)


def _laid_out(form: Form, tensors: Named) -> Named:
    return {name: tensor.reshape(-1) for name, tensor in tensors.items()} if form.is_flat else tensors


def _reduced(form: Form, inputs: Named, outputs: Named) -> Callable[..., Any]:
    if form.reduction is None:
        return form.fn
    factor, shape = form.reduction(inputs), outputs["output"].shape
    return lambda **tensors: form.fn(**tensors).sum().view(shape) * factor


def _enough_axes(form: Form, inputs: Named, outputs: Named, target: str, count: float) -> list[Axis]:
    """Returns axes that split the target, until they give `count` chunks or there are no more."""
    candidates = found_axes(form.fn, inputs, outputs, target) if form.axes is None else form.axes
    axes = []
    for axis in candidates:
        if target in axis.inputs:
            axes.append(axis if form.reduction is None else replace(axis, outputs={}))
            if prod(each.length for each in axes) >= count:
                break
    return axes


def splits_of(
    call: Invocation,
    inputs: Named,
    outputs: Named,
    names: Collection[str],
    generators: GeneratorStates | None,
    size: int,
) -> list[Split]:
    """Returns splits into chunks of about `size` elements, for the gradients of the named inputs.

    An input that no axis splits is left out. It raises Unsupported if all are. Call it inside `isolated`.
    """
    elements = elements_of(call, inputs, outputs)
    largest = max(inputs, key=lambda name: inputs[name].numel())
    # An axis that splits a small input, such as a bias, also splits the large ones that it is broadcast against.
    left = sorted(names, key=lambda name: inputs[name].numel()) or [largest]
    splits: list[Split] = []
    for form in forms_of(call):
        if not (targets := [name for name in left if form.only_for is None or name in form.only_for]):
            continue
        if generators:
            generators.restore()
        prepared = _laid_out(form, form.prepare(inputs))
        unreduced = {} if form.reduction else _laid_out(form, outputs)
        # The first form must give chunks even if no gradient splits, so that the others can be summed over them.
        for target in dict.fromkeys([*targets, largest]):
            if (target in left or not splits) and (
                axes := _enough_axes(form, prepared, unreduced, target, elements / size)
            ):
                covered = [name for name in targets if name in left and all(name in axis.inputs for axis in axes)]
                left = [name for name in left if name not in covered]
                judges_outputs = not (splits or form.reduction or form.only_for)
                gradients = [name for name in covered if name in names]
                splits.append(
                    Split(form, _reduced(form, inputs, outputs), axes, gradients, judges_outputs, prepared, elements)
                )
    if not splits:
        raise Unsupported(TOO_BIG)
    return splits


def _part(values: Values, axis: Axis, start: int, stop: int) -> Values:
    def of(tensors: Named, dims: dict[str, int]) -> Named:
        return narrowed(tensors, dims, axis.length, start, stop)

    ins, outs = axis.inputs, axis.outputs
    return Values(
        of(values.inputs, ins), of(values.outputs, outs), of(values.grad_outputs, outs), of(values.gradients, ins)
    )


def _chunks(whole: Piece, axes: list[Axis], count: float, first_index: int = 0) -> Iterator[Piece]:
    """Yields about `count` pieces. It goes on to the next axis only where one index of this one is too much."""
    if count <= 1 or not axes:
        yield whole
        return
    axis, *rest = axes
    # An input that stays whole is read again for each chunk, so no chunk is smaller than that.
    unsplit = element_count(tensor for name, tensor in whole.values.inputs.items() if name not in axis.inputs)
    if not rest and unsplit:
        count = min(
            count, element_count((*whole.values.inputs.values(), *whole.values.grad_outputs.values())) / unsplit
        )
    step = ceil(axis.length / count)
    name, dim = max(axis.inputs.items(), key=lambda item: whole.values.inputs[item[0]].numel())
    width, dim = whole.values.inputs[name].shape[dim] // axis.length, dim % whole.values.inputs[name].dim()
    for start in range(0, axis.length, step):
        stop = min(start + step, axis.length)
        span = f"{(first_index + start) * width}:{(first_index + stop) * width} of dimension {dim}"
        place = f"{whole.place} and {span}" if whole.place else f"{name} at {span}"
        share = whole.share * (stop - start) / axis.length
        part = replace(whole, values=_part(whole.values, axis, start, stop), share=share, place=place)
        yield from _chunks(part, rest, count / axis.length)


def _as_piece(split: Split, values: Values, share: float) -> Piece:
    gradients = {name: values.gradients[name] for name in split.gradients if name in values.gradients}
    judged = Values(values.inputs, values.outputs if split.judges_outputs else {}, values.grad_outputs, gradients)
    return Piece(split.fn, judged, share, "", split.form.is_certain)


def chunks_of(capture: Capture, size: int) -> Iterator[Piece]:
    """Yields chunks of about `size` elements that together hold all of a whole capture."""
    splits = splits_of(capture.call, capture.inputs, capture.outputs, capture.gradients, capture.generators, size)
    shared = [name for name in capture.gradients if not any(name in split.gradients for split in splits)]
    for split in splits:
        results = map(split.laid_out, (capture.outputs, capture.grad_outputs, capture.gradients))
        chunks = list(_chunks(_as_piece(split, Values(split.inputs, *results), 1.0), split.axes, split.elements / size))
        yield from chunks
        if shared and split is splits[0]:
            yield summed_piece(capture, chunks, shared)


class ShareCapture(Capture):
    """The copies of one share of a call that is too large to copy whole. Shares take turns, by the number `turn`."""

    is_whole = False

    def __init__(self, *arguments: Any, turn: int, size: int) -> None:
        self._turn, self._size = turn, size
        super().__init__(*arguments)

    def _add_inputs(self, inputs: Named, like_outputs: Named, memory: MemoryLimit) -> None:
        # A share takes about half of the room, so that smaller calls need not wait for it.
        # Their number is a power of 2, which stays the same for batches of about the same size.
        count = 2 ** ceil(log2(bytes_to_copy(self.call, inputs, like_outputs) / (memory.limit / 2)))
        if memory.used > memory.limit / 2:
            memory.reserve(self, memory.limit)
        inputs = {name: tensor.detach() for name, tensor in inputs.items()}
        with isolated(self.call.device):
            splits = splits_of(self.call, inputs, like_outputs, self.call.trainable, self.generators, self._size)
        if set(self.call.trainable) - {name for split in splits for name in split.gradients}:
            raise Unsupported(TOO_BIG)
        self._shapes = {name: tensor.shape for name, tensor in (inputs | like_outputs).items()}
        shares = []
        for found in splits:
            # The first axis is the one that is shared out, so it must be long enough.
            split = replace(found, axes=sorted(found.axes, key=lambda axis: axis.length < count))
            ends = sorted({split.axes[0].length * part // count for part in range(count + 1)})
            shares += [(split, start, stop) for start, stop in pairwise(ends)]
        self.shares, self.share = len(shares), self._turn % len(shares)
        split, self._start, self._stop = shares[self.share]
        self._axis = axis = split.axes[0]
        self._split = replace(split, inputs={})

        parts = self._narrowed(split.inputs, axis.inputs)
        size = bytes_to_copy(self.call, parts, self._narrowed(split.laid_out(like_outputs), axis.outputs))
        if size > memory.limit:
            raise Unsupported(TOO_BIG)
        memory.reserve(self, size)
        self.inputs = {name: to_host(part) for name, part in parts.items()}

    def _narrowed(self, tensors: Named, dims: dict[str, int]) -> Named:
        return narrowed(self._split.laid_out(tensors), dims, self._axis.length, self._start, self._stop)

    def add_outputs(self, outputs: Named) -> None:
        super().add_outputs(self._narrowed(outputs, self._axis.outputs))

    def add_grad_output(self, name: str, grad_output: Tensor) -> None:
        if self._has_its_shape(name, grad_output):
            super().add_grad_output(name, self._narrowed({name: grad_output}, self._axis.outputs)[name])

    def _has_its_shape(self, name: str, gradient: Tensor | None) -> bool:
        if gradient is not None and gradient.shape != self._shapes[name]:
            self.obstacle = REDISTRIBUTED
        return not self.obstacle

    def add_gradient(self, name: str, term: Tensor | None) -> None:
        self.differentiated[name] = None
        if name in self._split.gradients and self._has_its_shape(name, term):
            part = None if term is None else self._narrowed({name: term.to_dense()}, self._axis.inputs)[name]
            super().add_gradient(name, part)

    def pieces(self) -> Iterator[Piece]:
        axis, *rest = self._split.axes
        length = self._stop - self._start
        whole = _as_piece(self._split, self, length / axis.length)
        count = self._split.elements * whole.share / self._size
        return _chunks(whole, [replace(axis, length=length), *rest], max(count, 1.01), self._start)
