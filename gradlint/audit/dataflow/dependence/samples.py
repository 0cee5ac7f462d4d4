"""Finds out whether a prediction depends on other samples, without being told which axis holds the samples.

The first and the last element of a prediction belong to different samples in any layout. In a sound model, the
gradient of each lies at one index of its own along some axis of the input.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from gradlint.audit.dataflow.dependence.links import (
    NO_GRADIENT,
    Inconclusive,
    Mixing,
    first_leaks,
    is_accident,
    share_of,
)
from gradlint.audit.dataflow.dependence.rerun import Activation, Footprint, Rerun, footprint
from gradlint.op_rules.dataflow import RESHAPES


def _one_element(output: Tensor, index: int) -> Tensor:
    grad_output = torch.zeros_like(output, memory_format=torch.contiguous_format)
    grad_output.view(-1)[index] = 1
    return grad_output


def _separating_axis(first: Footprint, last: Footprint, axes: Iterable[int]) -> int | None:
    """Returns one of these axes on which each footprint has a single index of its own, as on a batch axis."""
    return next((a for a in axes if len(first[a]) == len(last[a]) == 1 and first[a] != last[a]), None)


def find_mixing(rerun: Rerun) -> Mixing | None:
    """Takes the input of the loss, or if that has no gradient, the last layer's output. Raises Inconclusive."""
    outputs = [prediction.tensor for prediction in (*rerun.predictions[:1], rerun.last_layer) if prediction]
    sources = sorted((source.tensor for source in rerun.sources), key=Tensor.numel, reverse=True)
    if not (outputs and sources):
        raise Inconclusive("no batch of inputs was found that leads to several predictions")
    for output in outputs:
        ends = [_one_element(output, index) for index in (0, -1)]
        for source in sources:
            if (both := rerun.gradient(output, ends[0] + ends[1], source)).any():
                break
        else:
            continue
        if len(source) == 1:
            raise Inconclusive("its batches hold one sample")
        # In the usual case this one pass settles it.
        leading_axes = zip(source.shape[:2], footprint(both), strict=False)
        if any(size > 2 and found == {0, size - 1} for size, found in leading_axes):
            return None
        gradients = [rerun.gradient(output, end, source, trace_as=number) for number, end in enumerate(ends)]
        if all(gradient.any() for gradient in gradients):
            return _traced_mixing(rerun, len(output), gradients)
    raise Inconclusive(NO_GRADIENT)


def _traced_mixing(rerun: Rerun, predictions: int, gradients: list[Tensor]) -> Mixing | None:
    """`gradients` has those of the first and the last element, whose passes have left footprints on the way."""
    shape, (first, last) = gradients[0].shape, map(footprint, gradients)
    if _separating_axis(first, last, range(len(shape))) is not None:
        return None

    def sample_axis(activation: Activation) -> int | None:
        """The last axis is for features. If predictions and inputs agree on a batch size, the axis has that size."""
        axes = list(range(max(len(activation.shape) - 1, 1)))
        if predictions in shape[:2]:
            axes = [axis for axis in axes if activation.shape[axis] == predictions]
        return _separating_axis(activation.footprints[0], activation.footprints[1], axes)

    links = first_leaks(rerun, lambda each: sample_axis(each) is not None if len(each.footprints) == 2 else None)
    for link in links:
        made = next((each for each in link.outputs if len(each.footprints) == 2), None)
        if made is None or (axis := sample_axis(made)) is None:
            continue
        samples, given = made.shape[axis], link.inputs[0].shape
        if shape[0] != samples and first[0].isdisjoint(last[0]):
            return None  # Each sample has several rows of the input, as a video has frames.
        if not (is_accident(link, rerun) and samples in shape[:2]):
            continue
        # To split rows into samples is sound, unless nothing else has linked them and they still come out mixed.
        splits_rows = given[0] % math.prod(made.shape[: axis + 1]) == 0
        moves_samples = samples in given and not splits_rows
        if link.name not in RESHAPES or moves_samples or not (gradients[0] * gradients[1]).any():
            by_sample = gradients[1].movedim(shape.index(samples), 0)
            return Mixing(link, share_of(by_sample[:-1], by_sample))
    where = f" at {links[0].line} ({links[0].name})" if links else ""
    raise Inconclusive(
        f"the rows of a batch meet{where}, which is taken to be by design, as in a graph or one sequence"
    )
