"""An output depends only on its own sample, and a next-token logit only on earlier tokens.

On a step with no other checks, a taped forward pass is run again, and the gradient of a few predictions is taken at the
first activations. In a sound model it is zero elsewhere.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gradlint.audit.dataflow.dependence import (
    NextToken,
    corner,
    first_leaks,
    logits_of_labels,
    next_token_loss,
    separating_axis,
)
from gradlint.audit.dataflow.events import BackwardPass, Op
from gradlint.audit.dataflow.measurements import Measurements
from gradlint.audit.dataflow.rerun import NOISE, Activation, Link, Rerun, footprint, run_again
from gradlint.audit.dataflow.tape import Entry, Tape, copy_data
from gradlint.audit.rules.rule import Finding, Rule, percent
from gradlint.call.isolation import Refused
from gradlint.call.source_location import Line
from gradlint.errors import Unsupported, first_line
from gradlint.op_rules.dataflow import RESHAPES, SEQUENCE_LAYERS, SOFTMAXES
from gradlint.results import RuleName, Status

# A round examines the losses of this many backward passes, each from another line.
_PASSES_PER_ROUND = 4
_NO_GRADIENT = "no gradient of its predictions reached its inputs, as when a layer starts at zero"


class _TapedPass(NamedTuple):
    entries: list[Entry]
    weights: list[str]
    step: int
    stack: int


def _share(part: Tensor, whole: Tensor) -> float:
    return float(part.float().norm() / whole.float().norm())


def _is_accident(link: Link, rerun: Rerun) -> bool:
    """Samples meet by design in statistics, products and graphs. These ops mix them when an axis is mistaken."""
    shape = link.inputs[0].shape
    if link.name in SEQUENCE_LAYERS:
        # An axial model runs along both axes in turn.
        others = (other.inputs[0].shape[:2] for other in rerun.links if other.name in SEQUENCE_LAYERS)
        is_axial = shape[0] != shape[1] and shape[1::-1] in others
        return len(shape) == 3 and min(shape[:2]) > 1 and not is_axial
    return link.name in RESHAPES or (link.name in SOFTMAXES and len(shape) > 1)


class InformationLeak(Rule):
    name = RuleName.INFORMATION_LEAK

    def __init__(self, measured: Measurements) -> None:
        super().__init__(measured)
        self._has_model = False
        self._waiting: list[_TapedPass] = []
        # For the passes from each line, this says why they were not examined, and is empty if one was.
        self._why_not: dict[int, str] = {}
        self.forget()

    @property
    def _is_due(self) -> bool:
        """What a prediction depends on rarely changes, so later rounds only make up for one that showed nothing."""
        is_settled = bool(self._why_not) and _NO_GRADIENT not in self._why_not.values()
        is_wanted = self.measured.is_thorough or (self.measured.is_round and not is_settled)
        return is_wanted and max(len(self._stacks), len(self._waiting)) < _PASSES_PER_ROUND

    def forget(self) -> None:
        self._tape, self._stacks = Tape(), set[int]()

    def after_op(self, op: Op) -> None:
        if self._is_due:
            self._tape.follow(op)

    def after_backward(self, backward: BackwardPass) -> None:
        entries = self._tape.entries_behind(backward.roots) if self._is_due else []
        if entries and backward.after and backward.is_followed and backward.stack not in self._stacks:
            self._stacks.add(backward.stack)
            copy_data(entries)
            names = [weight.name for weight in backward.reached()]
            self._waiting.append(_TapedPass(entries, names, self.measured.step, backward.stack))
        self._has_model |= bool(backward.after)

    def when_idle(self) -> None:
        """The weights have moved on since the pass, which does no harm, and lifts layers that start at zero."""
        if not self._waiting:
            return
        taped = self._waiting.pop(0)
        self._names, self._step = taped.weights, taped.step
        try:
            with run_again(taped.entries, self.measured.memory) as rerun:
                loss = next_token_loss(rerun)
                why_not = self._examine_tokens(rerun, loss) if loss else self._examine_samples(rerun)
        except (Unsupported, Refused) as error:
            why_not = f"the forward pass could not be run again: {error}"
        except RuntimeError as error:
            why_not = f"the forward pass could not be run again ({first_line(error)})"
        self._why_not[taped.stack] = self._why_not.get(taped.stack, why_not) and why_not

    def finish(self, may_wait: bool) -> None:
        while self._waiting and may_wait:
            self.when_idle()
        self.has_examined, self.obstacle = bool(self._why_not), next(filter(None, self._why_not.values()), "")
        if self._has_model and not self._why_not:
            self.obstacle = "the run was cut short before its turn" if self._waiting else "no forward pass was seen"

    def _report(self, status: Status, kind: str, line: Line, message: str, fix: str) -> None:
        self.report(Finding(status, kind, line, self._names, message, fix, self._step))

    def _report_mixing(self, link: Link, share: float) -> None:
        if link.name in RESHAPES:
            shapes = ("x".join(map(str, tensors[0].shape)) for tensors in (link.inputs, link.outputs))
            what, fix = f"{link.name} from {' to '.join(shapes)}", "move axes with transpose or permute"
        elif link.name in SEQUENCE_LAYERS:
            what, fix = (
                f"{link.name}, which takes the batch for the sequence,",
                "check batch_first, or transpose its input",
            )
        else:
            what, fix = f"{link.name} over the batch", "check its dim"
        message = (
            f"{what} mixes the samples of a batch: {percent(share)} of one prediction's gradient lies in other samples"
        )
        self._report("warn" if link.name in SOFTMAXES else "fail", "samples", link.line, message, fix)

    def _examine_samples(self, rerun: Rerun) -> str:
        """Returns why nothing could be concluded, or an empty string."""
        why_not = "no batch of inputs was found that leads to several predictions"
        for prediction in (*rerun.predictions[:1], rerun.last_layer):
            if (
                prediction
                and rerun.sources
                and (why_not := self._examine_output(rerun, prediction.tensor)) != _NO_GRADIENT
            ):
                break
        return why_not

    def _examine_output(self, rerun: Rerun, output: Tensor) -> str:
        corners = [corner(output, index) for index in (0, -1)]
        for source in sorted((source.tensor for source in rerun.sources), key=Tensor.numel, reverse=True):
            if (both := rerun.gradient(output, corners[0] + corners[1], source)).any():
                break
        else:
            return _NO_GRADIENT
        if len(source) == 1:
            return "its batches hold one sample"
        # In the usual case one pass settles it.
        if any(
            size > 2 and found == {0, size - 1} for size, found in zip(source.shape[:2], footprint(both), strict=False)
        ):
            return ""
        gradients = [rerun.gradient(output, each, source, trace_as=number) for number, each in enumerate(corners)]
        if not all(gradient.any() for gradient in gradients):
            return _NO_GRADIENT
        first, last = map(footprint, gradients)
        if separating_axis(first, last, range(source.dim())) is not None:
            return ""

        def sample_axis(activation: Activation) -> int | None:
            """The last axis is for features. If predictions and inputs agree on a batch size, the axis has that."""
            axes = range(max(len(activation.shape) - 1, 1))
            axes_of_batch = [axis for axis in axes if activation.shape[axis] == len(output)]
            return separating_axis(
                activation.footprints[0],
                activation.footprints[1],
                axes_of_batch if len(output) in source.shape[:2] else axes,
            )

        links = first_leaks(rerun, lambda each: sample_axis(each) is not None if len(each.footprints) == 2 else None)
        for link in links:
            made = next((each for each in link.outputs if len(each.footprints) == 2), None)
            if made is None or (axis := sample_axis(made)) is None:
                continue
            samples = made.shape[axis]
            if len(source) != samples and first[0].isdisjoint(last[0]):
                return ""  # Each sample has several rows of the input, as a video has frames.
            if not (_is_accident(link, rerun) and samples in source.shape[:2]):
                continue
            # To split rows into samples is sound, unless nothing else has linked them and they still come out mixed.
            splits_rows = link.inputs[0].shape[0] % math.prod(made.shape[: axis + 1]) == 0
            moves_samples = samples in link.inputs[0].shape and not splits_rows
            if link.name not in RESHAPES or moves_samples or not (gradients[0] * gradients[1]).any():
                rows = gradients[1].movedim(source.shape.index(samples), 0)
                self._report_mixing(link, _share(rows[:-1], rows))
                return ""
        where = f" at {links[0].line} ({links[0].name})" if links else ""
        return f"the rows of a batch meet{where}, which is taken to be by design, as in a graph or a single sequence"

    def _examine_tokens(self, rerun: Rerun, loss: NextToken) -> str:
        """Takes the logits of the first half of one row's labels. Returns why nothing could be concluded, if so."""
        source, axis = loss.source.tensor, loss.time_axis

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
        grad_output = logits_of_labels(loss, chosen)
        gradient = by_row(rerun.gradient(loss.prediction.tensor, grad_output, source))
        if not gradient.any():
            return _NO_GRADIENT
        elsewhere = _share(torch.cat([gradient[:row], gradient[row + 1 :]]), gradient)
        later = _share(gradient[row, end + 1 :], gradient)
        if max(elsewhere, later) <= NOISE:
            return ""
        rerun.gradient(loss.prediction.tensor, grad_output, source, trace_as=0)
        if elsewhere > NOISE:
            links = first_leaks(rerun, _confined({len(gradient)}, lambda found: found == {row}))
            if accidents := [link for link in links if _is_accident(link, rerun)]:
                self._report_mixing(accidents[0], elsewhere)
                return ""
        if later <= NOISE:
            return "the rows of a batch meet in a way that is taken to be by design"
        is_confined = _confined({length, loss.labels.shape[axis]}, lambda found: max(found) <= end)
        links = first_leaks(rerun, is_confined)
        # A summary of the whole sequence, which has no axis of tokens, may be an autoencoder's code.
        is_summary = bool(links) and all(is_confined(each) is None for link in links for each in link.outputs)
        where = f" in {links[0].name}" if links else ""
        message = f"the model sees the tokens that it is to predict{where}: {percent(later)} of the gradient of "
        message += f"the logits up to position {end} lies in later tokens"
        fix = "make every mask, convolution and pooling over the sequence causal"
        line = links[0].line if links else loss.prediction.line
        self._report("warn" if is_summary else "fail", "later-tokens", line, message, fix)
        return ""


def _confined(sizes: set[int], is_allowed: Callable[[set[int]], bool]) -> Callable[[Activation], bool | None]:
    """An activation's axes have no names, so any axis of the right size may be the one."""

    def is_confined(activation: Activation) -> bool | None:
        axes = zip(activation.shape, activation.footprints.get(0, ()), strict=False)
        candidates = [found for size, found in axes if size in sizes and found]
        return any(map(is_allowed, candidates)) if candidates else None

    return is_confined
