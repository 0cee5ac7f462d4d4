"""Recognises a next-token loss, and finds out whether its logits depend on later tokens or on other rows."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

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
from gradlint.audit.dataflow.dependence.rerun import NOISE, Activation, Link, Prediction, Rerun, Source

# Fewer labels than this might equal the next tokens by chance.
_LEAST_LABELS = 6


class LookAhead(NamedTuple):
    """The logits up to `position` have this share of gradient in later tokens, through `link` if it is known."""

    position: int
    share: float
    link: Link | None
    # That op gives a summary of the whole sequence, with no axis of tokens.
    is_summary: bool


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


def _logits_of_labels(loss: NextToken, chosen: Tensor) -> Tensor:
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


def _confined(sizes: set[int], is_allowed: Callable[[set[int]], bool]) -> Callable[[Activation], bool | None]:
    """An activation's axes have no names, so any axis of the right size may be the one."""

    def is_confined(activation: Activation) -> bool | None:
        axes = zip(activation.shape, activation.footprints.get(0, ()), strict=False)
        candidates = [found for size, found in axes if size in sizes and found]
        return any(map(is_allowed, candidates)) if candidates else None

    return is_confined


def find_leak(rerun: Rerun, loss: NextToken) -> LookAhead | Mixing | None:
    """Takes the gradient of the logits of the first half of one row's labels. Raises Inconclusive."""
    source, logits, axis = loss.source.tensor, loss.prediction.tensor, loss.time_axis

    def by_row(tensor: Tensor) -> Tensor:
        """Returns a view with the rows first, and the tokens second."""
        return tensor[None] if loss.labels.dim() == 1 else tensor.movedim(axis, 1)

    length = by_row(source).shape[1]
    counted = by_row(loss.is_counted)[:, : length - 1]
    row = int(counted.any(1).nonzero()[-1])
    positions = counted[row].nonzero().flatten()
    # A mask that leaks only within a block would not show at the block's end, which is an odd position.
    middle = int(positions[(len(positions) - 1) // 2])
    end = middle - 1 if middle % 2 and middle > positions[0] else middle
    chosen = torch.zeros_like(loss.is_counted)
    by_row(chosen)[row, : end + 1] = counted[row, : end + 1]
    grad_output = _logits_of_labels(loss, chosen)
    gradient = by_row(rerun.gradient(logits, grad_output, source))
    if not gradient.any():
        raise Inconclusive(NO_GRADIENT)
    elsewhere = share_of(torch.cat([gradient[:row], gradient[row + 1 :]]), gradient)
    later = share_of(gradient[row, end + 1 :], gradient)
    if max(elsewhere, later) <= NOISE:
        return None

    rerun.gradient(logits, grad_output, source, trace_as=0)
    if elsewhere > NOISE:
        for link in first_leaks(rerun, _confined({len(gradient)}, lambda found: found == {row})):
            if is_accident(link, rerun):
                return Mixing(link, elsewhere)
    if later <= NOISE:
        raise Inconclusive("the rows of a batch meet in a way that is taken to be by design")
    is_confined = _confined({length, loss.labels.shape[axis]}, lambda found: max(found) <= end)
    links = first_leaks(rerun, is_confined)
    is_summary = bool(links) and all(is_confined(each) is None for link in links for each in link.outputs)
    return LookAhead(end, later, links[0] if links else None, is_summary)
