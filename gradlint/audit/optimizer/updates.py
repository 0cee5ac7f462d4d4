"""What one step did to a sample of one parameter: whether that was right, and how much of it rounding took away."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from gradlint.audit.optimizer.lost_updates import Rounding
from gradlint.audit.optimizer.trace import ParamTrace, SampledOp
from gradlint.audit.optimizer.verdicts import judge_samples, worst_verdict
from gradlint.call.replay import Named
from gradlint.call.tensors import wide_copies
from gradlint.op_rules.optimizers import Formula, separate_decay
from gradlint.oracle.judge import Verdict

_OWN_STEP = "it was compared with this optimizer's own step in float64, op by op, which would repeat a wrong formula"
_OUT_OF_SIGHT = "the weights were written out of sight, as by native or compiled code, or by another rank"


def _change(new: Tensor, old: Tensor) -> Tensor:
    """This is exact in the dtype that it returns, as the difference of two nearby numbers."""
    return (new.double() - old.double()).to(torch.promote_types(new.dtype, torch.float32))


def _is_near(tensor: Tensor, other: Tensor) -> bool:
    """Returns whether two samples differ by less than half of the size of the second."""
    return tensor.shape == other.shape and bool(vector_norm(tensor.double() - other) < vector_norm(other.double()) / 2)


def _shrinkage(new: Tensor, old: Tensor) -> float:
    """Returns the share by which weights have moved towards zero."""
    old = old.double()
    return float(((old - new) * old).sum() / old.square().sum()) if old.any() else 0.0


def _identity(values: Tensor) -> tuple[torch.dtype, bytes]:
    """Samples that are equal in every bit are taken for the same tensor, whichever ops and views lie between them."""
    return values.dtype, values.reshape(-1).view(torch.uint8).numpy().tobytes()


@dataclass
class Update(ABC):
    """Samples from before and after a step, of "param" and of its state. `before` has "grad" too."""

    before: Named
    after: Named = field(default_factory=dict, init=False)

    @abstractmethod
    def verdict(self) -> Verdict: ...

    @abstractmethod
    def rounding(self) -> Rounding | None:
        """Returns None if the exact update is not known."""

    @property
    def unchanged_share(self) -> float:
        """The share of the weights that have a gradient and did not change."""
        has_gradient = self.before["grad"] != 0
        unchanged = has_gradient & (self.after["param"] == self.before["param"])
        return int(unchanged.sum()) / max(int(has_gradient.sum()), 1)

    def _rounding_of(self, exact_update: Tensor) -> Rounding:
        lost = exact_update.abs() * (self.after["param"] == self.before["param"])
        return Rounding(float(exact_update.abs().mean()), float(lost.mean()))


@dataclass
class FormulaUpdate(Update):
    formula: Formula
    options: dict[str, Any]
    numbers: dict[str, float]

    def _step(self, **tensors: Tensor) -> Named:
        new = self.formula(self.options, self.numbers, tensors)
        return {"update": new.pop("param") - tensors["param"], **new}

    def verdict(self) -> Verdict:
        observed = self.after | {"update": _change(self.after["param"], self.before["param"]).float()}
        return judge_samples(self._step, self.before, observed)

    def rounding(self) -> Rounding:
        exact = self._step(**{name: tensor.double() for name, tensor in self.before.items()})["update"]
        weights = self.before["param"]
        decay = separate_decay(self.formula, self.options) if weights.any() else 0.0
        return self._rounding_of(exact)._replace(decay=decay, kept_decay=_shrinkage(weights * (1 - decay), weights))


@dataclass
class TracedUpdate(Update):
    trace: ParamTrace

    def verdict(self) -> Verdict:
        """Judges each op on its real operands, so that a sign or a mask that rounding flips is not held against it."""
        trace = self.trace
        verdicts = [self._judge(op) for op in trace.ops if not self._is_exact_copy(op)]
        if obstacle := self._obstacle():
            verdicts.insert(0, Verdict("skip", message=obstacle))
        if trace.missed_ops:
            verdicts.append(Verdict("skip", message=f"{', '.join(sorted(trace.missed_ops))} could not be sampled"))
        verdict = worst_verdict(verdicts or [Verdict("skip", message="it was seen to make only copies")])
        verdict = replace(verdict.noting(_OWN_STEP), route="float64")
        if trace.other_ops:
            return verdict.noting(f"its calls of {', '.join(sorted(trace.other_ops))} have results of their own")
        return verdict

    @staticmethod
    def _is_exact_copy(op: SampledOp) -> bool:
        return op.is_copy and torch.equal(op.operands["source"].to(op.result.dtype), op.result)

    def _obstacle(self) -> str:
        """Returns why the sampled ops are not all that happened to the weights, or an empty string if they are."""
        start, end = _identity(self.before["param"]), _identity(self.after["param"])
        known = {start}
        for op in self.trace.ops:
            if op.overwritten is not None and _identity(op.overwritten) not in known:
                return _OUT_OF_SIGHT
            known.add(_identity(op.result))
        if end == start and all(op.overwritten is None for op in self.trace.ops):
            return "it was not seen to write to the weights"
        return "" if end in known else _OUT_OF_SIGHT

    def _acts_on_weights(self, op: SampledOp) -> bool:
        """Returns whether the op moves the parameter, or a copy of it, from its first operand to its result."""
        first = next(iter(op.operands.values()))
        if op.is_copy or first.dtype != op.result.dtype or first.shape != op.result.shape:
            return False
        if op.overwritten is not None and torch.equal(first, op.overwritten):
            return True
        return _is_near(first, self.before["param"]) and _is_near(op.result, first)

    def _is_decay(self, op: SampledOp) -> bool:
        """Returns whether the op moves the weights by nothing but themselves and numbers."""
        first, *others = op.operands.values()
        is_alone = all(other.dim() < first.dim() or torch.equal(other, first) for other in others)
        return is_alone and self._acts_on_weights(op)

    def _judge(self, op: SampledOp) -> Verdict:
        if self._acts_on_weights(op) and not self._is_decay(op):
            # An update is small beside the weights, so an error in it would not show in the result.
            first = next(iter(op.operands))

            def update(**operands: Tensor) -> Named:
                old = operands[first].clone()
                return {"update": op.run(**operands) - old}

            return judge_samples(update, op.operands, {"update": _change(op.result, op.operands[first])})
        name = f"the result of {op.name}"
        return judge_samples(lambda **operands: {name: op.run(**operands)}, op.operands, {name: op.result})

    @staticmethod
    def _run_exactly(op: SampledOp, exact: dict[Any, Tensor]) -> Tensor:
        """Runs an op in float64, on the `exact` values of those operands that have them."""
        return op.run(**wide_copies({name: exact.get(_identity(real), real) for name, real in op.operands.items()}))

    def rounding(self) -> Rounding | None:
        if self._obstacle():
            return None
        weights, ops = self.before["param"], self.trace.ops
        # This maps each value that derives from the weights to what it would be without rounding.
        exact = {_identity(weights): weights.double()}
        for op in ops:
            is_finer = any(operand.element_size() > weights.element_size() for operand in op.operands.values())
            derives = any(_identity(operand) in exact for operand in op.operands.values())
            if op.is_copy and op.overwritten is not None and is_finer and (self.trace.draws or not derives):
                # The weights are rounded at random, or are only a copy of finer ones.
                return Rounding(0.0, 0.0, compensates=True)
            if derives:
                exact[_identity(op.result)] = self._run_exactly(op, exact)
        if (exact_weights := exact.get(_identity(self.after["param"]))) is None:
            return None
        rounding = self._rounding_of(exact_weights - weights)
        if self._keeps_remainder(exact_weights - self.after["param"]):
            rounding = rounding._replace(lost=0.0)
        for op in ops:
            if op.overwritten is not None and self._is_decay(op):
                decay = _shrinkage(self._run_exactly(op, {}), op.overwritten)
                return rounding._replace(decay=decay, kept_decay=_shrinkage(op.result, op.overwritten))
        return rounding

    def _keeps_remainder(self, remainder: Tensor) -> bool:
        """Returns whether the state holds what rounding left out, as Kahan summation and master weights do."""
        weights = self.after["param"].double()
        state = [tensor.double() for name, tensor in self.after.items() if name != "param"]
        return any(_is_near(held, remainder) for tensor in state for held in (tensor, -tensor, tensor - weights))
