"""Hands a captured call to the oracle: on slices first, and whole after a suspicion."""

from __future__ import annotations

import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy
import psutil
import torch
from torch import Tensor

from gradlint.audit.capture import (
    SLICE_ELEMENTS,
    TOO_BIG,
    Capture,
    Piece,
    choices,
    generator_states,
    set_generator_states,
    slices,
)
from gradlint.audit.latitude import is_derivative
from gradlint.errors import Unsupported
from gradlint.oracle import Experiments, Reference, Run, Verdict, judge, run_once
from gradlint.oracle.randomness import record
from gradlint.oracle.run import Scratch, strided_copy
from gradlint.results import FINDINGS, STATUSES
from gradlint.torch_private import TorchDispatchMode, unobserved

COLLECTIVE = "it communicates with other ranks, and a collective is never made twice"
# Torch functions that keep far more than their inputs and outputs.
_COMPOSITES = {"multi_head_attention_forward", "lstm", "gru", "rnn_tanh", "rnn_relu", "einsum", "cdist"}


class _Refused(BaseException):
    """Not an Exception, so that neither the user's function nor the oracle carries on without the op."""


class _Fence(TorchDispatchMode):
    """Around code that gradlint does not know: it may not reach other ranks, nor outgrow the memory limit."""

    def __init__(self, memory: int) -> None:
        super().__init__()
        self.process = psutil.Process()
        self.most, self.unmeasured = self.process.memory_info().rss + memory, 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace or "symm_mem" in op.namespace:
            raise _Refused(COLLECTIVE)
        result = op(*args, **(kwargs or {}))
        self.unmeasured += result.numel() if isinstance(result, Tensor) else 0
        if self.unmeasured > 1 << 18:
            self.unmeasured = 0
            if self.process.memory_info().rss > self.most:
                raise _Refused("its float64 run outgrows the memory limit")
        return result


@contextmanager
def apart(device: torch.device | None) -> Iterator[None]:
    """Outside the program's modes, autocast and anomaly detection, and leaving its generators as they were."""
    device = device or torch.device("cpu")
    with ExitStack() as stack:
        stack.enter_context(unobserved())
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.callback(set_generator_states, device, generator_states(device))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        for kind in {"cpu", device.type}:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def _rerun(capture: Capture, piece: Piece, change: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Run:
    """The call once more on its device, from the generator states that it had."""
    call = capture.call

    def moved(tensor: Tensor) -> Tensor:
        return change(strided_copy(tensor.detach().to(call.device), tensor))

    inputs = {n: t if n in call.on_host else moved(t) for n, t in piece.inputs.items()}
    inputs = {n: t.detach().requires_grad_(n in piece.gradients) for n, t in inputs.items()}
    if capture.generators:
        set_generator_states(call.device, capture.generators)
    return run_once(
        lambda **tensors: call(**{name: Scratch.apply(t, t.detach()) for name, t in tensors.items()}),
        inputs,
        lambda name, output: moved(piece.seeds[name]).to(output.dtype) if name in piece.seeds else None,
    )


def _same(first: Run, second: Run) -> bool:
    ours, theirs = first.outputs | first.gradients, second.outputs | second.gradients
    return all(
        torch.equal(t.cpu().double().nan_to_num(), theirs[n].cpu().double().nan_to_num()) for n, t in ours.items()
    )


def _experiments(capture: Capture, piece: Piece, run: Run) -> Experiments:
    """None where the call alone, run again, steadily gives something else: then they would say nothing about it."""
    again = partial(_rerun, capture, piece)
    first = again()
    if not _same(first, run) and _same(first, again()):
        return {}
    tensors = [*piece.inputs.values(), *piece.seeds.values()]
    found: dict[str, Callable[[], Run]] = {"again": again}
    if not all(tensor.is_contiguous() for tensor in tensors):
        found["dense"] = partial(again, Tensor.contiguous)
    if not capture.call.autocast and any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in tensors):
        found["float32"] = partial(again, lambda t: t.float() if t.is_floating_point() else t)
    return found


def reference_of(capture: Capture, piece: Piece) -> Reference:
    call, repeatable = capture.call, piece.cut is None and capture.generators is not None

    def formula(**tensors: Tensor) -> Any:
        if piece.cut and piece.cut.flat:
            return next(iter(tensors.values()))
        return call(**tensors) if piece.weight == 1 else call(**tensors) * piece.weight

    return Reference(
        formula,
        {name: tensor.detach().requires_grad_(name in piece.gradients) for name, tensor in piece.inputs.items()},
        piece.seeds,
        record=partial(record, partial(_rerun, capture, piece), Run(piece.outputs, {})) if repeatable else None,
        derivative=is_derivative(call),
        device=call.device,
    )


def passes_again(capture: Capture) -> bool:
    whole = capture.pieces[0]
    return judge(_rerun(capture, whole), reference_of(capture, whole)).status == "pass"


def _chose_otherwise(capture: Capture, reference: Reference) -> bool:
    if not capture.choices:
        return False
    with reference.mode():
        exact = choices(capture.call(**{name: tensor.clone() for name, tensor in reference.wide_inputs.items()}))
    return not all(map(torch.equal, capture.choices, exact))


def _judged(capture: Capture, piece: Piece) -> Verdict:
    call, whole = capture.call, piece.cut is None
    run, reference = Run(piece.outputs, piece.gradients, piece.seeds), reference_of(capture, piece)
    # A loss is of all rows, so a slice has no output to judge. Nor was one kept for a gradient that held a NaN.
    if not piece.outputs or (piece.cut and piece.cut.output is None):
        if not piece.gradients:
            raise Unsupported(TOO_BIG)
        return replace(judge(replace(run, outputs=reference.exact.outputs), reference), outputs=())
    verdict = judge(run, reference)
    if verdict.status not in FINDINGS or verdict.route == "differences" or not whole:
        return verdict
    if all(output.status == "pass" for output in verdict.outputs) and _chose_otherwise(capture, reference):
        raise Unsupported("it broke a tie another way than the reference, so their gradients cannot be compared")
    if call.kind == "compiled":
        return judge(run, reference, {"eager": partial(_rerun, capture, piece)})
    # A user's Function may keep state, so it is not run on the device again just to name a cause.
    return judge(run, reference, _experiments(capture, piece, run)) if call.kind == "torch" else verdict


def _merged(verdicts: list[Verdict], note: str) -> Verdict:
    worst = min(verdicts, key=lambda verdict: STATUSES.index(verdict.status))
    gradients = {c.name: c for verdict in (*verdicts, worst) for c in verdict.gradients}
    return replace(worst, gradients=tuple(gradients.values()), note=worst.note or note)


def _screened(capture: Capture, whole: Piece) -> Verdict | None:
    """The verdict of slices, if the call is large, they cover every gradient, and they all pass."""
    if max(t.numel() for t in (*whole.inputs.values(), *whole.outputs.values())) <= 2 * SLICE_ELEMENTS:
        return None
    pieces = slices(capture.call, whole.inputs, whole.outputs, whole.gradients)
    pieces = [piece for piece in pieces if any(map(piece.judges, whole.gradients))] or pieces[:1]
    if not pieces or not all(any(piece.judges(name) for piece in pieces) for name in whole.gradients):
        return None
    verdicts = []
    for piece in pieces:
        piece.inputs = {n: piece.of_input(n, t) if piece.judges(n) else t for n, t in whole.inputs.items()}
        piece.gradients = {n: piece.of_input(n, t) for n, t in whole.gradients.items() if piece.judges(n)}
        piece.outputs = {name: piece.of_output(tensor) for name, tensor in whole.outputs.items()}
        piece.seeds = {name: piece.of_output(tensor) for name, tensor in whole.seeds.items()}
        try:
            verdicts.append(_judged(capture, piece))
        except Unsupported:  # random draws can be replayed only whole
            return None
        if verdicts[-1].status != "pass" or (piece.seeds and not any(seed.any() for seed in piece.seeds.values())):
            return None
    return _merged(verdicts, "")


def with_drawn_seeds(capture: Capture) -> Capture:
    """The same call on the same inputs, made again on its device with a gradient that is not zero."""
    whole, generator = capture.pieces[0], torch.Generator().manual_seed(0)
    draws = {name: torch.randn(seed.shape, generator=generator) for name, seed in whole.seeds.items()}
    whole.seeds = {name: draws[name].to(seed.dtype) for name, seed in whole.seeds.items()}
    gradients = _rerun(capture, whole).gradients
    whole.gradients = {name: gradients[name].to("cpu", real.dtype) for name, real in whole.gradients.items()}
    return capture


def verdict_on(capture: Capture, memory: int, *, screen: bool = True) -> Verdict:
    """Call it inside `apart`."""
    call, first = capture.call, capture.pieces[0]
    try:
        with _Fence(memory) if call.kind != "torch" or call.name in _COMPOSITES else nullcontext():
            if first.cut is None:
                return (_screened(capture, first) if screen else None) or _judged(capture, first)
            pieces = [piece for piece in capture.pieces if piece.gradients] or [first]
            left = [name for name in capture.differentiated if not any(piece.judges(name) for piece in pieces)]
            note = "too big for the memory limit, so judged on slices"
            note += f", which leave out the gradient of {', '.join(left)}" if left else ""
            return _merged([_judged(capture, piece) for piece in pieces], note)
    except (Unsupported, _Refused) as error:
        return Verdict("skip", message=str(error))
