"""Each term of the loss that is made from trainable weights carries a gradient."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

from gradlint.audit.dataflow.added_constants import AddedConstant, AddedConstants
from gradlint.audit.dataflow.events import BackwardPass, Op, OptimizerStep
from gradlint.audit.dataflow.loss_terms import Term
from gradlint.audit.dataflow.measurements import Measurements
from gradlint.audit.dataflow.values import Flow, How, joined, leaves_torch
from gradlint.audit.rules.rule import Finding, Rule
from gradlint.call.source_location import Line, own_line
from gradlint.call.tensors import node_of
from gradlint.report.wording import percent
from gradlint.results import RuleName, Status

# A term under this share of the loss is too small to matter.
SMALLEST_SHARE = 1e-4
# These say in so many words that no gradient is wanted, or that there can be none.
_MAY_BE_MEANT = (How.DETACH, How.NO_GRAD, How.STEP_FUNCTION, How.SAMPLE)


class _Export(NamedTuple):
    """A value that left torch. `term` is None for a whole array."""

    flow: Flow
    term: Term | None


class _Constant(NamedTuple):
    how: How
    line: Line
    added_at: Line
    weights: int
    share: float


def _share(size: float, loss: float) -> float:
    return size / max(abs(loss), size) if size else 0.0


class ConstantLossTerm(Rule):
    """A Python number cannot be followed, so it is matched by value: it must change as a value that left torch did."""

    name = RuleName.CONSTANT_LOSS_TERM

    def __init__(self, measured: Measurements) -> None:
        super().__init__(measured)
        # For a number that is added on one line and the exports of another, this has both values in an earlier pass.
        self._earlier: dict[tuple[Line, int, Line], tuple[float, float]] = {}
        self._added = AddedConstants(measured.values, measured.in_backward)
        self.forget()

    def forget(self) -> None:
        self._added.forget()
        # The running pass measures these, each of which comes with the value of its loss.
        self._in_pass: list[tuple[AddedConstant, float]] = []
        self._exports: dict[Line, list[_Export]] = defaultdict(list)
        self._constants: list[_Constant] = []
        self._forward_has_begun = False

    def after_op(self, op: Op) -> None:
        self._added.follow(op)
        self._forward_has_begun |= any(node_of(tensor) is not None for tensor in op.outputs)
        if self._forward_has_begun and leaves_torch(op) and op.inputs[0].is_floating_point():
            flow = self.measured.values.flow_of(op.inputs[0])
            if flow.weights:
                self._exports[own_line()].append(_Export(flow, self.measured.terms.of(op.inputs[0])))

    def before_backward(self, backward: BackwardPass) -> None:
        self._in_pass = []
        for root in backward.roots if backward.is_followed else ():
            if (loss := self.measured.terms.of(root)) and loss.flow.connected:
                self.has_examined = True
                self._examine(loss)
                self._in_pass += [(constant, loss.number) for constant in self._added.watch(root)]
        self._exports.clear()
        self._forward_has_begun = False

    def after_backward(self, backward: BackwardPass) -> None:
        for added, loss in self._in_pass:
            if (share := _share(added.size, loss)) >= SMALLEST_SHARE:
                self._constants.append(_Constant(added.cut.how, added.cut.line, added.added_at, added.weights, share))

    def _examine(self, loss: Term) -> None:
        trained = loss.ancestry(connected_only=True)
        for term in trained:
            term.is_trained = True
        sums = [(term, factor) for term, factor in loss.linear_parts() if term.line]
        constants = [(part, term, factor) for term, factor in sums for part in term.operands if not part.flow.connected]
        # A straight-through sum cancels a term that has a gradient, to give the loss another value.
        if any(not trained.isdisjoint(part.ancestry()) for part, _, _ in constants):
            return
        for position, (part, term, factor) in enumerate(constants):
            assert term.line
            share = _share(abs(factor * part.number), loss.number)
            if not share >= SMALLEST_SHARE:
                continue
            if cuts := self.measured.values.cuts_in(part.flow):
                self._constants.append(_Constant(cuts[-1].how, cuts[-1].line, term.line, part.flow.weights, share))
            elif line := self._export_behind(part, term.line, position):
                weights = joined(export.flow for export in self._exports[line]).weights
                self._constants.append(_Constant(How.PYTHON, line, term.line, weights, share))

    def _export_behind(self, constant: Term, added_at: Line, position: int) -> Line | None:
        """Returns the line on which the value that this number was made from left torch, if there is one."""
        found, number = None, constant.number
        # It may be any function of an export, unless torch was seen to compute it from whole tensors.
        is_from_outside = not any(term.is_reduction for term in constant.ancestry())
        for line, exports in self._exports.items():
            terms = [export.term for export in exports if export.term]
            if any(each.is_trained for term in terms for each in (term, *term.operands[: term.op == "detach"])):
                continue  # It is in the loss with its gradient, and left torch only to be logged.
            exported = sum(term.number for term in terms)
            before, exported_before = self._earlier.get((added_at, position, line), (number, exported))
            self._earlier[added_at, position, line] = number, exported
            is_proportional = bool(exported) and math.isclose(number * exported_before, before * exported, rel_tol=1e-4)
            may_be_source = is_from_outside and (line == added_at or len(terms) < len(exports))
            if number != before and (is_proportional or may_be_source):
                found = line if is_proportional or not found else found
        return found

    def before_step(self, step: OptimizerStep) -> None:
        """A term that is made only from another optimizer's weights, as a critic's is, has nothing to give this one."""
        for constant in self._constants:
            if names := [weight.name for weight in step.weights if weight.bit & constant.weights]:
                added = "" if constant.added_at == constant.line else f" at {constant.added_at}"
                message = (
                    f"{constant.how.phrase}, and the result is added to the loss{added}. That term is "
                    f"{percent(constant.share)} of the loss, and gives no gradient"
                )
                fix = f"{constant.how.fix}; if it is only for the log, add it after backward()"
                status: Status = "warn" if constant.how in _MAY_BE_MEANT else "fail"
                self.report(Finding(status, "constant", constant.line, names, message, fix, self.measured.step))
        self.forget()
