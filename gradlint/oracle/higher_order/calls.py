"""The Calls that compute the tangents or the gradients of another, and the choice of what to hold them against."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradlint.call.call import Call, Run
from gradlint.call.derivatives import gradients_of, nestable_tangents_of, tangents_of
from gradlint.call.replay import Named, named_tensors
from gradlint.call.tensors import drawn_grad_output, generator_for, overlaps, random_signs, tiled_random, writable
from gradlint.device.refusals import is_fault
from gradlint.errors import Unsupported, first_line
from gradlint.op_rules.conventions import READ_ONE_TRIANGLE
from gradlint.oracle.judge import Verdict, judge
from gradlint.oracle.reference.differences import scale_of
from gradlint.oracle.reference.runs import reference_for
from gradlint.oracle.tracing import trace
from gradlint.results import FINDINGS


def _shaped_like_matrix(direction: Tensor, matrix: Tensor) -> Tensor:
    """Keeps a symmetric matrix symmetric, and a triangular one triangular."""
    if matrix.dim() < 2 or matrix.shape[-1] != matrix.shape[-2]:
        return direction
    if (matrix - matrix.mT).norm() <= 8 * torch.finfo(matrix.dtype).eps * matrix.norm():
        return direction.tril() + direction.tril(-1).mT
    if not matrix.triu(1).any():
        return direction.tril()
    return direction if matrix.tril(-1).any() else direction.triu()


def drawn_directions(call: Call, names: Collection[str], purpose: str, ops: Collection[str] = ()) -> Named:
    """Draws a tangent for each of these inputs, in which every element moves by about its own scale.

    `ops` are those that the call runs. Some assume that a matrix keeps its form.
    """
    directions = {}
    for name in names:
        values, generator = call.inputs[name].detach(), generator_for(f"{purpose} {name}")
        if not values.numel():
            continue
        lengths = tiled_random(values, generator, lambda uniform: 0.5 + uniform / 2) * random_signs(values, generator)
        direction = (scale_of(values.contiguous()) * lengths).to(values.dtype)
        directions[name] = direction if READ_ONE_TRIANGLE.isdisjoint(ops) else _shaped_like_matrix(direction, values)
    return directions


def _derived(call: Call, change: Callable[[Any], Any], more: Named, placed_like: dict[str, str | None]) -> Call:
    """Returns the call with `change` applied to its function and its formula, and with `more` inputs.

    Each of those goes to the device of the input that `placed_like` names, or else to the call's.
    """
    devices = {new: call.placement.get(old) if old else call.device for new, old in placed_like.items()}
    return replace(
        call,
        fn=change(call.fn),
        formula=call.formula and change(call.formula),
        inputs=call.inputs | more,
        placement={**call.placement, **{name: device for name, device in devices.items() if device}},
        grad_output=lambda name, output: None,
        forward_outputs=(),
        gradient_name="the {}",
        compile=False,
        earlier=None,
    )


def with_tangents(call: Call, directions: Named, *, label: str = "tangent", nestable: bool = False) -> Call:
    """Returns the call whose outputs are the tangents of this one's, along `directions`. It has no backward pass."""
    arguments = {name: f"{label} of {name}" for name in directions}

    def change(fn: Callable[..., Any]) -> Callable[..., Named]:
        if nestable:
            return nestable_tangents_of(fn, arguments)
        tangents = tangents_of(fn, arguments)
        # A dual tensor is a view, and a function may not change the view of a leaf.
        return lambda **tensors: tangents(**tensors | {name: writable(tensors[name]) for name in arguments})

    # Elements that share their memory cannot each have a tangent.
    shared = [name for name in directions if overlaps(call.inputs[name])]
    more = {name: call.inputs[name].detach().contiguous().requires_grad_() for name in shared}
    more |= {arguments[name]: direction for name, direction in directions.items()}
    derived = _derived(call, change, more, {argument: name for name, argument in arguments.items()})
    return replace(derived, derivative=False)


def with_gradients(call: Call, grad_outputs: Named, *, trains_grad_outputs: bool = True) -> Call:
    """Returns the call whose outputs are the gradients of this one, and whose backward pass is the second."""
    arguments = {name: f"grad_{name}" for name in grad_outputs}
    more = {arguments[name]: t.detach().requires_grad_(trains_grad_outputs) for name, t in grad_outputs.items()}
    derived = _derived(call, lambda fn: gradients_of(fn, trained(call), arguments), more, dict.fromkeys(more))
    return with_second_backward(derived)


def with_second_backward(derived: Call) -> Call:
    return replace(derived, grad_output=drawn_grad_output, gradient_name="the second derivative by {}")


def trained(call: Call) -> list[str]:
    return [name for name, tensor in call.inputs.items() if tensor.requires_grad]


def outputs_run(call: Call, mode: str) -> Run:
    """Runs a call that has no backward pass, and keeps only its outputs."""
    return replace(attempted(call, mode), gradients={})


def attempted(call: Call, mode: str) -> Run:
    """Runs a derived call. Its first-order call ran, so any error but a fault of torch is a refusal of `mode`."""
    try:
        with warnings.catch_warnings():
            # The first dual tensor makes torch script some of its own formulas.
            warnings.filterwarnings("ignore", ".*torch.jit.script.* is deprecated")
            return call.run()
    except Exception as error:
        if isinstance(error, Unsupported) or is_fault(error):
            raise
        raise Unsupported(f"it does not support {mode} ({first_line(error)})") from error


def prepared(call: Call, observed: Run) -> tuple[Call, Run]:
    """Returns the call marked as closed if it is, and with only the outputs that took part in its backward pass.

    Any other output, such as the saved mean of a norm, is by design not differentiable.
    """
    names: list[str] = []

    def noting_outputs(**tensors: Tensor) -> Named:
        outputs = named_tensors(call.fn(**tensors))
        names[:] = [name for name in observed.grad_outputs if outputs[name].requires_grad]
        return outputs

    def narrowed(fn: Callable[..., Any]) -> Callable[..., Named]:
        return lambda **tensors: chosen(named_tensors(fn(**tensors)))

    def chosen(tensors: Named) -> Named:
        return {name: tensor for name, tensor in tensors.items() if name in names}

    noting = replace(call, fn=noting_outputs, compile=False)
    is_closed = call.is_closed or bool(trace(noting).closed)
    if not names:
        noting.forward({})
    if not (names and observed.gradients):
        raise Unsupported("it has no gradient of its own to differentiate")
    call = replace(call, fn=narrowed(call.fn), formula=call.formula and narrowed(call.formula), is_closed=is_closed)
    return call, replace(observed, outputs=chosen(observed.outputs), grad_outputs=chosen(observed.grad_outputs))


def by_best_reference(call: Call, observed: Run, judge_it: Callable[[Call, Run], Verdict]) -> Verdict:
    """Calls `judge_it` with the call, with or without its formula.

    A formula need not have the mode, and may take the other side where a second derivative jumps. So an open call that
    agrees with its formula is its own reference, which differences confirm.
    """
    alone = replace(call, formula=None)
    if call.formula and call.derivative and not call.is_closed:
        with suppress(Unsupported):
            if judge(call, observed, explain=False).status not in FINDINGS:
                reference_for(alone, observed)
                return judge_it(alone, observed)
    if call.formula:
        with suppress(FormulaLacksMode):
            return judge_it(call, observed)
    return judge_it(alone, observed)


class FormulaLacksMode(Unsupported):
    """The call's formula cannot be differentiated in this way, so the call must do without it."""
