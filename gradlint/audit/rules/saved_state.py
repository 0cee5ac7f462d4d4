"""The backward pass reads what the forward pass saved, and an optimizer reads only the state that it has written."""

from __future__ import annotations

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.audit.dataflow.measurements import Measurements
from gradlint.audit.dataflow.saved_tensors import Change
from gradlint.audit.dataflow.weights import readable
from gradlint.audit.rules.rule import Finding, Rule
from gradlint.call.source_location import own_line
from gradlint.report.wording import percent
from gradlint.results import RuleName

# A change under this share of a tensor's size is too small to matter.
SMALLEST_CHANGE = 0.01
# An optimizer's state is compared with that of the others on this many of its first steps.
_FIRST_STEPS = 3


def _state_by_address(optimizer: Optimizer) -> dict[int, Tensor]:
    """Returns the parameter for the address of each tensor of state that has a value for each of its elements."""
    found = {}
    for param, state in optimizer.state.items():
        for value in state.values() if isinstance(param, Tensor) and isinstance(state, dict) else ():
            if isinstance(value, Tensor) and value.shape == param.shape and (values := readable(value)) is not None:
                found[values.data_ptr()] = param
    return {address: param for address, param in found.items() if address}


class SavedState(Rule):
    name = RuleName.SAVED_STATE

    def __init__(self, measured: Measurements) -> None:
        super().__init__(measured)
        # Each optimizer has the number of its steps, and the place of its last among those of all optimizers.
        self._steps = WeakIdKeyDictionary()
        self._turn = 0

    def after_any_pass(self) -> None:
        saved = self.measured.saved_tensors
        self.has_examined |= saved.compared > 0
        for change in sorted(saved.changes, reverse=True, key=lambda change: change.size):
            if change.size >= SMALLEST_CHANGE:
                self._report_change(change)

    def _report_change(self, change: Change) -> None:
        names = [weight.name for weight in self.measured.weights.among(change.weights)]
        if change.is_recomputed:
            kind, line = "recomputed", change.line
            message = (
                "this checkpoint computes other values in the backward pass than it did in the forward pass, by "
                f"{percent(change.size)} of their size, so the gradient is that of another function"
            )
            fix = "keep preserve_rng_state=True, and pass all that the block reads as arguments, or bind it early"
        else:
            kind, line = "overwritten", change.written_at or change.line
            how = "is overwritten here" if change.written_at else "was overwritten by a kernel or through shared memory"
            where = f"at {change.line}" if change.written_at else "here"
            message = (
                f"a tensor that was saved {where} {how}, without autograd being told. The backward pass "
                f"reads values that differ by {percent(change.size)} of their size"
            )
            fix = "write to a copy, or write after the backward pass"
        self.report(Finding("fail", kind, line, names, message, fix, self.measured.step))

    def every_step(self, optimizer: Optimizer) -> None:
        """An optimizer may take over the state of one that steps no more, so only those that take turns count."""
        steps, last_turn = self._steps.get(optimizer, (0, 0))
        self._turn += 1
        self._steps[optimizer] = steps + 1, self._turn
        if not 0 < steps < _FIRST_STEPS:
            return
        for other in [other for other, (_, turn) in self._steps.items() if last_turn < turn < self._turn]:
            own, theirs = _state_by_address(optimizer), _state_by_address(other)
            if shared := dict.fromkeys(own[address] for address in own if address in theirs):
                message = (
                    f"this {type(optimizer).__name__} shares {percent(len(own.keys() & theirs) / len(own))} of its "
                    f"state tensors with another {type(other).__name__}, and each overwrites them in its step"
                )
                fix = "give load_state_dict() a copy.deepcopy() of the other optimizer's state_dict()"
                names = [self.measured.weights.of(param).name for param in shared]
                if not any(finding.kind == "shared" for finding in self.found.values()):
                    self.report(Finding("fail", "shared", own_line(), names, message, fix, self.measured.step))
