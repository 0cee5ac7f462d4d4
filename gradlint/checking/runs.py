"""The runs of a user's function that the oracle asks for, and the verdict on them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradlint.call.replay import graph_nodes, named_tensors
from gradlint.checking.seeds import Seeds
from gradlint.checking.subject import Subject
from gradlint.errors import InputError, Unsupported
from gradlint.oracle import Experiments, Reference, Run, Verdict, judge, kinks, limits, run_once
from gradlint.oracle.narrowing import Narrowing, trace
from gradlint.oracle.randomness import record
from gradlint.oracle.run import strided_copy
from gradlint.torch_private import eagerly


def _leaf(tensor: Tensor) -> Tensor:
    """A leaf, given it or a copy of it."""
    return tensor if tensor.grad_fn is None else tensor.grad_fn.next_functions[0][0].variable  # type: ignore[union-attr]


class Check:
    def __init__(self, subject: Subject, seeds: Seeds, formula: Callable[..., Any] | None) -> None:
        self.subject, self.seeds, self.formula = subject, seeds, formula
        # The trainable tensors that each side's outputs depend on, by name. One that it captured has none.
        self.reached: dict[str, list[str | None]] = {}

    def _traced(self, side: str, call: Callable[..., Any], /, **tensors: Tensor) -> Any:
        names = {id(_leaf(tensor)): name for name, tensor in tensors.items()}
        result = call(**tensors)
        if side not in self.reached:
            nodes = graph_nodes(list(named_tensors(result).values()))
            self.reached[side] = [names.get(id(node.variable)) for node in nodes if hasattr(node, "variable")]
        return result

    def real(self, change: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Run:
        subject = self.subject
        inputs = {n: change(t.detach()).requires_grad_(t.requires_grad) for n, t in subject.tensors.items()}

        def grad_output(name: str, output: Tensor) -> Tensor | None:
            seed = self.seeds(name, output)
            return None if seed is None else strided_copy(change(seed), change(seed))

        return run_once(partial(self._traced, "real", partial(subject.call_on_copies, subject.fn)), inputs, grad_output)

    def eager(self) -> Run:
        with eagerly():
            return self.real()

    def narrowing(self) -> Narrowing:
        subject = self.subject
        with eagerly(), torch.enable_grad():
            found = trace(partial(subject.call_on_copies, subject.fn, **subject.tensors), subject.device.type)
        # Without a formula, the ideal run sees the function's own casts. Those of autocast it cannot all see.
        return found if self.formula or found.autocast else Narrowing()

    def experiments(self, run: Run) -> Experiments:
        tensors = self.subject.tensors.values()
        found: dict[str, Callable[[], Run]] = {"again": self.real, "eager": self.eager}
        if not all(tensor.is_contiguous() for tensor in (*tensors, *run.grad_outputs.values())):
            found["dense"] = partial(self.real, Tensor.contiguous)
        if any(tensor.dtype in limits.HALF for tensor in tensors):
            found["float32"] = partial(self.real, lambda t: t.float() if t.is_floating_point() else t)
        return found

    def verdict(self, derivative: bool) -> Verdict:
        subject, seeds = self.subject, self.seeds
        if subject.trains_sparse:
            raise Unsupported("a sparse or nested input requires a gradient; pass a dense one, and convert it in fn")
        if not any(tensor.requires_grad for tensor in subject.tensors.values()):
            raise Unsupported("no input or parameter requires a gradient")
        run = self.real()
        if not any(tensor.numel() for tensor in run.gradients.values()):
            raise Unsupported("every tensor that requires a gradient is empty")
        if seeds.single is None and (unknown := (seeds.given or {}).keys() - run.outputs.keys()):
            raise InputError(f"grad_output names {sorted(unknown)}, but the outputs are {list(run.outputs)}")
        if not seeds.drawn:
            raise Unsupported("no output depends on a tensor that requires a gradient")
        reference = Reference(
            partial(self._traced, "reference", partial(subject.call, self.formula or subject.fn)),
            subject.tensors,
            seeds.drawn,
            independent=self.formula is not None,
            derivative=derivative,
            record=partial(record, self.eager, run),
            narrowing=self.narrowing,
            record_sides=partial(kinks.record, self.real, run),
            device=subject.device,
        )
        try:
            verdict = judge(run, reference, self.experiments(run))
        except Unsupported as error:
            raise Unsupported(
                f"{error}{'' if self.formula else '; pass a plain-torch formula as reference='}"
            ) from error
        return self._qualified(verdict, run)

    def _qualified(self, verdict: Verdict, run: Run) -> Verdict:
        reached = self.reached["reference"]
        unused = [name for name, gradient in run.gradients.items() if name not in reached and gradient.any()]
        if self.formula and unused:
            raise Unsupported(f"the reference's result does not depend on {', '.join(unused)} through torch ops")
        if captured := self.reached["real"].count(None):
            note = f"fn captures {captured} more trainable tensors, which were not judged; pass them, or their module"
            return replace(verdict, note="; ".join(filter(None, (verdict.note, note))))
        return verdict
