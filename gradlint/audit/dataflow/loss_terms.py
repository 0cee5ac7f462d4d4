"""Keeps the arithmetic on single numbers, so that a loss can be taken apart into its terms."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.audit.dataflow.events import Op
from gradlint.audit.dataflow.values import Flow, ValueFlow
from gradlint.audit.dataflow.weights import readable
from gradlint.call.source_location import Line, own_line
from gradlint.op_rules.dataflow import ADDITIONS, CASTS, DIVISIONS, MEANS, MULTIPLICATIONS, RESHAPES, SUMS

_PASSED_ON = CASTS | RESHAPES | SUMS | MEANS | {"neg"}


@dataclass(eq=False, repr=False)
class Term:
    """A single number, or a stack of them, with the op that made it from others."""

    value: Tensor | float
    flow: Flow
    op: str = ""
    operands: list[Term] = field(default_factory=list)
    # A sum has its line.
    line: Line | None = None
    # It was computed from a tensor of several elements.
    is_reduction: bool = False
    # A gradient has passed through it, from some loss.
    is_trained: bool = False

    @property
    def number(self) -> float:
        return float(self.value.sum()) if isinstance(self.value, Tensor) else self.value

    def ancestry(self, *, connected_only: bool = False) -> set[Term]:
        """Returns this term and those that it was made from."""
        found, waiting = {self}, [self]
        while waiting:
            new = {term for term in waiting.pop().operands if term.flow.connected or not connected_only} - found
            found |= new
            waiting += new
        return found

    def _factor_of(self, operand: Term) -> float | None:
        """Returns the size of this term's slope in an operand, or None if it is not linear in that operand."""
        others = [other for other in self.operands if other is not operand]
        if self.op in ADDITIONS or (self.op in _PASSED_ON and not others):
            return 1.0
        if len(others) != 1 or others[0].flow.connected:
            return None
        if self.op in MULTIPLICATIONS:
            return abs(others[0].number)
        is_dividend = self.op in DIVISIONS and operand is self.operands[0]
        return 1 / abs(others[0].number) if is_dividend and others[0].number else None

    def linear_parts(self) -> Iterator[tuple[Term, float]]:
        """Yields the terms that have a gradient and that this one is linear in, itself included, with their factors."""
        seen, waiting = {self}, [(self, 1.0)]
        while waiting:
            term, factor = waiting.pop()
            yield term, factor
            for operand in term.operands:
                if operand.flow.connected and operand not in seen and (slope := term._factor_of(operand)) is not None:
                    seen.add(operand)
                    waiting.append((operand, factor * slope))


class LossTerms:
    def __init__(self, values: ValueFlow) -> None:
        self._values = values
        self.forget()

    def forget(self) -> None:
        self._terms = WeakIdKeyDictionary()

    def of(self, value: Any) -> Term | None:
        """Returns None for anything but a single number, or a stack that was made of them."""
        if not isinstance(value, Tensor):
            return Term(float(value), Flow()) if isinstance(value, Real) else None
        if value not in self._terms and value.numel() == 1 and (number := readable(value)) is not None:
            self._terms[value] = Term(number.clone(), self._values.flow_of(value))
        return self._terms.get(value)

    def follow(self, op: Op) -> None:
        if len(op.outputs) != 1:
            return
        output = op.outputs[0]
        is_stack = op.name in ("stack", "cat") and all(tensor.numel() == 1 for tensor in op.inputs)
        if not (is_stack or output.numel() == 1) or (number := readable(output)) is None:
            return
        takes_numbers = op.name in ADDITIONS | MULTIPLICATIONS | DIVISIONS and not is_stack
        given = op.args[:2] if takes_numbers else op.inputs[:1] if op.name in _PASSED_ON else op.inputs
        operands = [term for term in map(self.of, given) if term]
        is_reduction = any(tensor.numel() > 1 for tensor in op.inputs)
        line = own_line() if op.name in ADDITIONS else None
        self._terms[output] = Term(number.clone(), self._values.flow_of(output), op.name, operands, line, is_reduction)
