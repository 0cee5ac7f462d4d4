"""The measurements that all step rules share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from gradlint.audit.dataflow.events import Op
from gradlint.audit.dataflow.gradient_uses import GradientUses
from gradlint.audit.dataflow.loss_terms import LossTerms
from gradlint.audit.dataflow.saved_tensors import SavedTensors
from gradlint.audit.dataflow.values import ValueFlow
from gradlint.audit.dataflow.weights import Weights


class Measurements:
    def __init__(self, guarded: Callable[[Callable[..., Any]], Callable[..., Any]], memory: int) -> None:
        # A rule may take this many bytes more than training does.
        self.memory, self._guarded = memory, guarded
        # This is the training step that is running, counted from 1.
        self.step = 1
        # It is one of the first steps, or one that every rank checks because a round begins.
        self.is_round = True
        # `--at` names it.
        self.is_thorough = False
        self.has_followed = False
        # The program has asked a GradScaler for its scale.
        self.program_knows_scale = False
        self.weights = Weights()
        self.values = ValueFlow(self.weights)
        self.terms = LossTerms(self.values)
        self.gradient_uses = GradientUses()
        self.saved_tensors = SavedTensors(self.values, self.in_backward)

    def in_backward(self, hook: Callable[..., None]) -> Callable[..., Any]:
        """Wraps a hook for an autograd node, so that the compiler does not trace it and its failure stops nothing."""
        wrapped: Callable[..., Any] = torch.compiler.disable(self._guarded(hook))
        return wrapped

    def follow(self, op: Op) -> None:
        self.has_followed = True
        self.values.follow(op)
        self.terms.follow(op)
        self.gradient_uses.follow(op)
        self.saved_tensors.follow(op)

    def forget(self) -> None:
        self.has_followed = False
        self.values.forget()
        self.terms.forget()
        self.gradient_uses.forget()
