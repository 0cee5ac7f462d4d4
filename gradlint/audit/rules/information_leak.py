"""An output depends only on its own sample, and a next-token logit only on earlier tokens.

On a step with no other checks, a taped forward pass is run again, and the gradient of a few predictions is taken at the
first activations. In a sound model it is zero elsewhere. A broadcast inside the loss is found as it is made.
"""

from __future__ import annotations

from typing import NamedTuple

from gradlint.audit.dataflow.broadcasts import Broadcast, Broadcasts
from gradlint.audit.dataflow.dependence.links import NO_GRADIENT, Inconclusive, Mixing
from gradlint.audit.dataflow.dependence.rerun import run_again
from gradlint.audit.dataflow.dependence.samples import find_mixing
from gradlint.audit.dataflow.dependence.tape import Entry, Tape, copy_data
from gradlint.audit.dataflow.dependence.tokens import LookAhead, find_leak, next_token_loss
from gradlint.audit.dataflow.events import BackwardPass, Op
from gradlint.audit.dataflow.measurements import Measurements
from gradlint.audit.rules.rule import Finding, Rule
from gradlint.call.isolation import Refused
from gradlint.errors import Unsupported, first_line
from gradlint.op_rules.dataflow import RESHAPES, SEQUENCE_LAYERS
from gradlint.report.wording import percent
from gradlint.results import RuleName, Status

# A round examines the losses of this many backward passes, each from another line.
_PASSES_PER_ROUND = 4


class _TapedPass(NamedTuple):
    entries: list[Entry]
    weights: list[str]
    step: int
    stack: int


def _mixing_finding(mixing: Mixing, taped: _TapedPass) -> Finding:
    link = mixing.link
    status: Status = "fail"
    if link.name in RESHAPES:
        shapes = ("x".join(map(str, tensors[0].shape)) for tensors in (link.inputs, link.outputs))
        what, fix = f"{link.name} from {' to '.join(shapes)}", "move axes with transpose or permute"
    elif link.name in SEQUENCE_LAYERS:
        what, fix = f"{link.name}, which takes the batch for the sequence,", "check batch_first"
    else:
        what, fix, status = f"{link.name} over the batch", "check its dim", "warn"
    effect = f"{percent(mixing.share)} of one prediction's gradient lies in other samples"
    message = f"{what} mixes the samples of a batch: {effect}"
    return Finding(status, "samples", link.line, taped.weights, message, fix, taped.step)


def _broadcast_finding(broadcast: Broadcast, weights: list[str], step: int) -> Finding:
    samples = broadcast.samples
    message = (
        f"{broadcast.name} broadcasts a column of shape ({samples}, 1) against a vector of shape ({samples},), so "
        f"{percent(1 - 1 / samples)} of the loss's elements pair one sample with another"
    )
    fix = "give both the same shape, with squeeze(-1) or unsqueeze(-1)"
    return Finding("fail" if broadcast.is_certain else "warn", "broadcast", broadcast.line, weights, message, fix, step)


def _look_ahead_finding(leak: LookAhead, taped: _TapedPass) -> Finding:
    """A summary of the whole sequence may be an autoencoder's code."""
    line, where = (leak.link.line, f" in {leak.link.name}") if leak.link else (taped.entries[-1].line, "")
    message = (
        f"the model sees the tokens that it is to predict{where}: {percent(leak.share)} of the gradient of the logits "
        f"up to position {leak.position} lies in later tokens"
    )
    fix = "make every mask, convolution and pooling over the sequence causal"
    return Finding("warn" if leak.is_summary else "fail", "later-tokens", line, taped.weights, message, fix, taped.step)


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
        is_settled = bool(self._why_not) and NO_GRADIENT not in self._why_not.values()
        is_wanted = self.measured.is_thorough or (self.measured.is_round and not is_settled)
        return is_wanted and max(len(self._stacks), len(self._waiting)) < _PASSES_PER_ROUND

    def forget(self) -> None:
        self._tape, self._stacks = Tape(), set[int]()
        self._broadcasts = Broadcasts()

    def after_op(self, op: Op) -> None:
        self._broadcasts.follow(op)
        if self._is_due:
            self._tape.follow(op)

    def after_backward(self, backward: BackwardPass) -> None:
        names = [weight.name for weight in backward.reached()]
        for broadcast in self._broadcasts.in_loss(backward):
            self.report(_broadcast_finding(broadcast, names, self.measured.step))
        entries = self._tape.entries_behind(backward.roots) if self._is_due else []
        if entries and backward.after and backward.is_followed and backward.stack not in self._stacks:
            self._stacks.add(backward.stack)
            copy_data(entries)
            self._waiting.append(_TapedPass(entries, names, self.measured.step, backward.stack))
        self._has_model |= bool(backward.after)

    @property
    def has_work(self) -> bool:
        return bool(self._waiting)

    def when_idle(self) -> None:
        """The weights have moved on since the pass, which does no harm, and lifts layers that start at zero."""
        taped, why_not = self._waiting.pop(0), ""
        try:
            with run_again(taped.entries, self.measured.memory) as rerun:
                loss = next_token_loss(rerun)
                leak = find_leak(rerun, loss) if loss else find_mixing(rerun)
            if leak:
                self.report(
                    _mixing_finding(leak, taped) if isinstance(leak, Mixing) else _look_ahead_finding(leak, taped)
                )
        except Inconclusive as error:
            why_not = str(error)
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
