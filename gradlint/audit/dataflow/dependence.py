"""Asks a rerun which of its first activations a prediction depends on, and at which op a dependence begins."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from gradlint.audit.dataflow.rerun import Activation, Footprint, Link, Prediction, Rerun, Source
from gradlint.op_rules.dataflow import ADDITIONS, CASTS, DIVISIONS, MULTIPLICATIONS

# Fewer labels than this might equal the next tokens by chance.
_LEAST_LABELS = 6
_ARITHMETIC = ADDITIONS | MULTIPLICATIONS | DIVISIONS | CASTS


class NextToken(NamedTuple):
    """A loss whose labels are the model's input, one token on."""

    source: Source
    prediction: Prediction
    time_axis: int
    # Both are laid out as the ids are, though they may be one token shorter.
    labels: Tensor
    is_counted: Tensor


def next_token_loss(rerun: Rerun) -> NextToken | None:
    """An encoder may be given the same tokens, so the last embedding that fits is taken, which is the decoder's."""
    for prediction in (*rerun.predictions, *rerun.gathers):
        for source in reversed(rerun.sources):
            if prediction.labels is None or source.ids is None or source.ids.dim() not in (1, 2):
                continue
            ids = source.ids.cpu()
            for axis in reversed(range(ids.dim())):
                for length in (ids.shape[axis], ids.shape[axis] - 1):
                    shape = (*ids.shape[:axis], length, *ids.shape[axis + 1 :])
                    if length < 2 or math.prod(shape) != prediction.labels.numel():
                        continue
                    labels = prediction.labels.cpu().reshape(shape)
                    is_counted = (labels != prediction.ignored_label) & (labels >= 0)
                    if _are_next_tokens(*(tensor.movedim(axis, -1) for tensor in (ids, labels, is_counted))):
                        return NextToken(source, prediction, axis, labels, is_counted)
    return None


def _are_next_tokens(ids: Tensor, labels: Tensor, is_counted: Tensor) -> bool:
    known = ids.shape[-1] - 1
    counted = is_counted[..., :known]
    wanted, following, same = (tensor[counted] for tensor in (labels[..., :known], ids[..., 1:], ids[..., :known]))
    return int((wanted != same).sum()) >= _LEAST_LABELS and bool((wanted == following).all())


def logits_of_labels(loss: NextToken, chosen: Tensor) -> Tensor:
    """Returns a grad_output for the prediction that is 1 at the label's logit of the chosen tokens."""
    logits, given = loss.prediction.tensor, loss.prediction.labels
    assert given is not None
    # `gather` takes an index with the class axis in it. A loss has the classes second, unless there is one token.
    is_gather = given.dim() == logits.dim()
    axis = logits.dim() - 1 if is_gather else 1
    index, ones = (tensor.reshape(given.shape).to(logits.device) for tensor in (loss.labels * chosen, chosen))
    if not is_gather:
        index, ones = index.unsqueeze(axis), ones.unsqueeze(axis)
    return torch.zeros_like(logits).scatter_(axis, index, ones.to(logits.dtype))


def corner(prediction: Tensor, index: int) -> Tensor:
    """Returns a grad_output for the first or the last element, which are of different samples in any layout."""
    grad_output = torch.zeros_like(prediction, memory_format=torch.contiguous_format)
    grad_output.view(-1)[index] = 1
    return grad_output


def separating_axis(first: Footprint, last: Footprint, axes: Iterable[int]) -> int | None:
    """Returns one of these axes on which each footprint has a single index of its own, as on a batch axis."""
    return next((a for a in axes if len(first[a]) == len(last[a]) == 1 and first[a] != last[a]), None)


def first_leaks(rerun: Rerun, is_confined: Callable[[Activation], bool | None]) -> list[Link]:
    """Returns the ops nearest the prediction that take an activation whose gradient has spread, and give none.

    `is_confined` returns None for an activation of which it cannot tell.
    """
    reached = [link for link in reversed(rerun.links) if any(output.footprints for output in link.outputs)]
    tight = [link for link in reached if not any(is_confined(output) is False for output in link.outputs)]
    made_at = {output: position for position, link in enumerate(rerun.links) for output in link.outputs}
    spread = [given for link in tight for given in link.inputs if is_confined(given) is False]
    latest = max(spread, key=lambda activation: made_at.get(activation, -1), default=None)
    # A residual connection takes the same activation, and mixes nothing.
    return sorted((link for link in tight if latest in link.inputs), key=lambda link: link.name in _ARITHMETIC)
