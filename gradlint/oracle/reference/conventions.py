"""The float64 forward that differences are taken of, with torch's conventions and any chosen cuts in the graph."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradlint.call.source_location import calling_code
from gradlint.op_rules.conventions import (
    ADDITIONS,
    CONVENTIONS,
    CUTS_BY_DESIGN,
    KINKS,
    ROUNDINGS,
    SOFTMAXES,
    is_step,
    on_own_side,
)
from gradlint.oracle import constants
from gradlint.oracle.reference.float64 import Float64
from gradlint.torch_private import by_name, in_function_forward, op_name, tree_map, written_arguments

_LEAVE_THE_GRAPH = ("detach", "_local_scalar_dense")


@dataclass
class BaseRun:
    """What the forward met at the point under test, before any input was moved."""

    values: list[Tensor] = field(default_factory=list)
    # The user's lines at which a value left the graph, and those that ran a step function, in order.
    cuts: dict[str, None] = field(default_factory=dict)
    steps: dict[str, None] = field(default_factory=dict)
    # A finite mask hid a whole row of scores, and what it absorbed could not be followed to the softmax.
    has_masked_row: bool = False
    # It hid a whole row, whether or not that could be followed.
    absorbs_row: bool = False


def _holds_finite_mask(value: Any) -> bool:
    is_float = isinstance(value, Tensor) and value.is_floating_point() and not value.is_meta
    return is_float and bool(((value <= constants.MASK) & value.isfinite()).any())


class WithConventions(Float64):
    """The first run on a BaseRun fills it in, and later runs, at moved inputs, read their fixed values from it.

    Values that leave the graph at the lines in `frozen` stay as they were in the base run, which is what autograd
    assumes. With `straight_through`, a rounding passes each change of its input on.
    """

    def __init__(
        self, *args: Any, base: BaseRun, is_base: bool, frozen: Collection[str] = (), straight_through: bool = False
    ) -> None:
        super().__init__(*args)
        self.base, self.frozen, self.straight_through = base, frozen, straight_through
        self._values: Iterator[Tensor] | None = None if is_base else iter(base.values)
        # These are the latest scores that a finite mask was added to, and what it absorbed of them.
        self._absorbed: tuple[Tensor, Tensor] | None = None

    def _fixed(self, tensor: Tensor) -> Tensor:
        if self._values is None:
            self.base.values.append(tensor.clone())
            return tensor.clone()
        return next(self._values).clone()

    def dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        name = op_name(op)
        is_untracked = name in _LEAVE_THE_GRAPH or not torch.is_grad_enabled()
        if is_untracked and not (in_function_forward() or self.has_returned):
            args = self._cut(op, args)
        # Only autograd is known to take each element's own side. A custom Function may solve for a smooth result.
        has_sides = name in KINKS and not is_untracked and args[0].requires_grad and args[0].is_floating_point()
        args, kwargs = self.promote(args), self.promote(kwargs)
        if is_step(name, kwargs) and isinstance(args[0], Tensor) and args[0].is_floating_point():
            self.base.steps[calling_code().source] = None
            if name in ROUNDINGS:
                change = args[0] - self._fixed(args[0])
                result = self.compute(op, args, kwargs)
                rounded = self._fixed(result)
                return result.copy_(rounded + change) if self.straight_through else result
        if name in CONVENTIONS or has_sides:
            formula = partial(on_own_side, name) if has_sides else CONVENTIONS[name]
            return formula(lambda given: self.compute(op, (), given), by_name(op, args, kwargs), self._fixed)
        if name in ADDITIONS and not kwargs and any(map(_holds_finite_mask, args)):
            return self._masked(op, args)
        if name in SOFTMAXES and args[0].numel():
            args = (self._unmasked(args[0], args[1]), *args[1:])
        return self.compute(op, args, kwargs)

    def _masked(self, op: Any, args: Any) -> Tensor:
        """Adds a mask to scores, and keeps the part of their change that the sum is too large to hold."""
        change = sum((term - self._fixed(term)).nan_to_num() for term in args if isinstance(term, Tensor))
        result = self.compute(op, args, {})
        self._absorbed = result.clone(), change - (result - self._fixed(result)).nan_to_num()
        return result

    def _unmasked(self, scores: Tensor, dim: int) -> Tensor:
        """Returns scores with the same softmax, and with the change that a mask absorbed, which autograd counts."""
        top = scores.amax(dim, keepdim=True)
        if not _holds_finite_mask(top):
            return scores
        self.base.absorbs_row = True
        if self._absorbed is None or not torch.equal(self._absorbed[0], scores):
            self.base.has_masked_row = True
            return scores
        return scores - top.nan_to_num(neginf=0.0) + self._absorbed[1]

    def _cut(self, op: Any, args: Any) -> Any:
        """Notes the line of an op that autograd does not track, and returns its arguments, frozen if it is to be."""
        written = [by_name(op, args, {}).get(name) for name in written_arguments(op)]

        def frozen(value: Any) -> Any:
            if not (isinstance(value, Tensor) and value.requires_grad) or any(value is other for other in written):
                return value
            code = calling_code()
            if not (by_design := not CUTS_BY_DESIGN.isdisjoint(code.torch_functions)):
                self.base.cuts[code.source] = None
            fixed = self._fixed(self.promote(value))
            return fixed if self._values is not None and (by_design or code.source in self.frozen) else value

        return tree_map(frozen, args)
