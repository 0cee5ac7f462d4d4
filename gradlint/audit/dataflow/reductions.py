"""Measures what each element of a loss weighs, from the gradients at the sums and means that end it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradlint.audit.dataflow.events import Op
from gradlint.audit.dataflow.values import ValueFlow
from gradlint.audit.dataflow.weights import readable
from gradlint.call.source_location import Line, own_line, stack_digest
from gradlint.call.tensors import node_of, tensors_among
from gradlint.op_rules.dataflow import CLASS_LOSSES, DIVISIONS, DOT, MEANS, SUMS, WEIGHING_NODES, is_loss
from gradlint.torch_private import view_base

# Half precision rounds a gradient by up to this share.
ROUNDING = 0.02
# A reduction that gives less than this share of what the largest gives to the loss is an auxiliary term.
_MAIN_SHARE = 0.25
# Masks and factors are followed back for this many ops before a reduction.
_DEPTH = 4
# An autograd node has the first of these if it is a reduction's, and the second if it divides each sample by itself.
_REDUCTION, _PER_SAMPLE = "gradlint reduction", "gradlint per sample"


class Batch(NamedTuple):
    """One micro-batch at one reduction: it has `tokens` that count among its `elements`, each of this `weight`.

    In a loss over pixels, the token is the image, so that images of different sizes may weigh the same.
    """

    tokens: float
    elements: float
    weight: float


@dataclass(eq=False)
class Reduction:
    # Reductions have the same site if the same lines of the program make them, from the same weights.
    site: str
    # The site has made this many before it, in the same pass.
    use: int
    # Its tokens are class labels.
    has_classes: bool
    line: Line
    tokens: Tensor | int
    elements: int
    # A token weighs the gradient of the result, over this.
    divisor: Tensor | int
    result: Tensor
    # For the result, and for each op before it, this has the number of elements with a gradient and their one size.
    even_gradients: dict[int, tuple[int, float]] = field(default_factory=dict)
    # Its labels are of sequences, though they may have been flattened.
    has_sequences: bool = False
    # Its elements are the pixels of this many images.
    images: int = 0
    # It is a sum over each sample that is then divided by that sample's own count, so samples weigh the same by design.
    is_per_sample: bool = False

    def batch(self) -> Batch:
        """The earliest op whose gradient is even has all the factors in it."""
        depth = max(self.even_gradients)
        count, size = self.even_gradients[depth]
        tokens, weight = (count, size) if depth else (int(self.tokens), size / int(self.divisor))
        pixels = self.elements / self.images if self.images else 1
        return Batch(tokens / pixels, self.elements / pixels, weight * pixels)


def _tokens_and_divisor(op: Op) -> tuple[Tensor | int, Tensor | int] | None:
    values, result = op.inputs[0], op.outputs[0]
    if op.name in SUMS or op.name == DOT:  # A mask has made the other elements zeros.
        return values.count_nonzero(), 1
    if op.name in MEANS:
        is_per_sample = result.dim() and len(result) == len(values)
        return None if is_per_sample else (values.numel(), values.numel() // result.numel())
    if op.kwargs.get("reduction") == "none" or result.dim():
        return None
    tokens: Tensor | int = values.numel()
    if op.name in CLASS_LOSSES and not op.inputs[1].is_floating_point():
        tokens = (op.inputs[1] != op.kwargs.get("ignore_index", -100)).sum()
    return tokens, 1 if op.kwargs.get("reduction") == "sum" else tokens


def _unflattened(labels: Tensor) -> Tensor:
    base = view_base(labels)
    return base if base is not None and labels.dim() == 1 and base.numel() == labels.numel() else labels


def _weighing_nodes(node: Any) -> list[Any]:
    """Returns the nodes before a sum or a mean that only mask its elements or multiply them by constants."""
    found: list[Any] = []
    candidate = node if node.name().startswith(WEIGHING_NODES) else node.next_functions[0][0]
    while candidate is not None and candidate.name().startswith(WEIGHING_NODES) and len(found) < _DEPTH:
        following = [each for each, _ in candidate.next_functions if each is not None]
        if len(following) != 1 or _PER_SAMPLE in candidate.metadata:
            break
        found.append(candidate)
        candidate = following[0]
    return found


def _note_division(op: Op) -> None:
    """Marks a division that has a divisor for each sample, and the sum that it divides."""
    dividend, divisor, node = op.inputs[0], op.inputs[-1], node_of(op.outputs[0])
    if node is None or divisor.requires_grad or not (dividend.dim() and divisor.dim()):
        return
    if len(dividend) == len(divisor) == divisor.numel():
        last = (_weighing_nodes(node) or [node])[-1]
        node.metadata[_PER_SAMPLE] = True
        for earlier, _ in last.next_functions:
            if earlier is not None and _REDUCTION in earlier.metadata:
                earlier.metadata[_REDUCTION].is_per_sample = True


class Reductions:
    """`in_backward` wraps a hook for an autograd node."""

    def __init__(self, values: ValueFlow, in_backward: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        self._values, self._on_gradients = values, in_backward(self._note_gradients)
        self._uses: Counter[str] = Counter()
        # During a pass, this has the reductions that a gradient has reached.
        self._reached: dict[Reduction, None] | None = None

    def follow(self, op: Op) -> None:
        if op.name in DIVISIONS and not op.is_opaque:
            _note_division(op)
        if op.is_opaque or not (op.name in SUMS or op.name in MEANS or op.name == DOT or is_loss(op.name)):
            return
        node, result = node_of(op.outputs[0]), readable(op.outputs[0])
        if node is None or result is None or not result.numel() or readable(op.inputs[0]) is None:
            return
        # A loss has a value for each token at most, and so is no image or hidden state.
        if result.dim() > 2 or not (counts := _tokens_and_divisor(op)):
            return
        site = f"{op.name} {stack_digest()} {hash(self._values.flow_of(op.outputs[0]).connected)}"
        has_classes = op.name in CLASS_LOSSES and not op.inputs[1].is_floating_point()
        elements = op.inputs[1 if has_classes else 0].numel()
        reduction = Reduction(
            site, self._uses[site], has_classes, own_line(), counts[0], elements, counts[1], result.clone()
        )
        # Images are (N, C, H, W), and their labels (N, H, W).
        shape = _unflattened(op.inputs[1]).shape if has_classes else op.inputs[0].shape
        if len(shape) >= (3 if has_classes else 4):
            reduction.images = shape[0]
        elif has_classes:
            labels = op.inputs[1]
            reduction.has_sequences = any(each is not None and each.dim() > 1 for each in (labels, view_base(labels)))
        self._uses[site] += 1
        node.metadata[_REDUCTION] = reduction
        node.register_prehook(partial(self._on_gradients, reduction, 0))
        for depth, earlier in enumerate(() if is_loss(op.name) else _weighing_nodes(node), 1):
            earlier.register_hook(partial(self._on_gradients, reduction, depth))

    def _note_gradients(self, reduction: Reduction, depth: int, gradients: Any, *grad_outputs: Any) -> None:
        gradient = readable(next(iter(tensors_among(gradients)), None))
        if self._reached is None or gradient is None or not (count := int(gradient.count_nonzero())):
            return
        sizes = gradient.abs()
        largest, smallest = float(sizes.max()), float(torch.where(sizes > 0, sizes, math.inf).min())
        if largest <= (1 + ROUNDING) * smallest < math.inf:
            reduction.even_gradients[depth] = count, largest
            self._reached[reduction] = None

    def begin_pass(self) -> None:
        self._reached = {}

    def end_pass(self) -> list[Reduction]:
        """Returns the main reductions of the pass that weighed their elements evenly."""
        reached = [each for each in self._reached or () if 0 in each.even_gradients and int(each.tokens)]
        reached = [each for each in reached if not each.is_per_sample]
        self._reached = None
        self._uses.clear()
        parts = {each: each.even_gradients[0][1] * float(each.result.float().abs().sum()) for each in reached}
        return [each for each in reached if parts[each] >= _MAIN_SHARE * max(parts.values())]
