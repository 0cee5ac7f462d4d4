"""Makes a captured call again on its device: to find a cause, or where the real run can show nothing."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gradlint.audit.capture.copies import Capture, set_generator_states
from gradlint.audit.capture.slicing import Slice
from gradlint.op_rules.slicing import RECURRENT
from gradlint.oracle import Experiments, Run, run_once
from gradlint.oracle.limits import HALF
from gradlint.oracle.run import Scratch, strided_copy

_WITH_DROPOUT = {"scaled_dot_product_attention", "multi_head_attention_forward", *RECURRENT}


def rerun(capture: Capture, part: Slice, change: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Run:
    """The call once more on its device, from the generator states that it had."""
    call = capture.call

    def moved(tensor: Tensor, device: torch.device) -> Tensor:
        return change(strided_copy(tensor.detach().to(device), tensor))

    inputs = {n: t if n in call.on_host else moved(t, call.device) for n, t in part.inputs.items()}
    inputs = {n: t.detach().requires_grad_(n in part.gradients) for n, t in inputs.items()}
    if capture.generators:
        set_generator_states(call.device, capture.generators)
    return run_once(
        lambda **tensors: call(**{name: Scratch.apply(t, t.detach()) for name, t in tensors.items()}),
        inputs,
        lambda name, output: (
            moved(part.grad_outputs[name], output.device).to(output.dtype) if name in part.grad_outputs else None
        ),
    )


def _same(first: Run, second: Run) -> bool:
    ours, theirs = first.outputs | first.gradients, second.outputs | second.gradients
    return all(
        torch.equal(t.cpu().double().nan_to_num(), theirs[n].cpu().double().nan_to_num()) for n, t in ours.items()
    )


def experiments_on(capture: Capture, part: Slice, run: Run) -> Experiments:
    """None where the call alone, run again, steadily gives something else: then they would say nothing about it."""
    again = partial(rerun, capture, part)
    first = again()
    if not _same(first, run) and _same(first, again()):
        return {}
    tensors = [*part.inputs.values(), *part.grad_outputs.values()]
    found: dict[str, Callable[[], Run]] = {"again": again}
    if not all(tensor.is_contiguous() for tensor in tensors):
        found["dense"] = partial(again, Tensor.contiguous)
    if not capture.call.autocast and any(tensor.dtype in HALF for tensor in tensors):
        found["float32"] = partial(again, lambda t: t.float() if t.is_floating_point() else t)
    return found


def _remake(capture: Capture) -> None:
    for part in capture.slices:
        run = rerun(capture, part)
        part.outputs = {name: run.outputs[name].cpu() for name in part.outputs}
        part.gradients = {name: run.gradients[name].to("cpu", real.dtype) for name, real in part.gradients.items()}


def draw_grad_outputs(capture: Capture) -> None:
    """Replaces what was captured by a run on the same inputs with a gradient that is not zero."""
    generator = torch.Generator().manual_seed(0)
    for part in capture.slices:
        part.grad_outputs = {
            n: torch.randn(grad_output.shape, generator=generator).to(grad_output.dtype)
            for n, grad_output in part.grad_outputs.items()
        }
    _remake(capture)


def drop_dropout(capture: Capture) -> bool:
    """Replaces it by a run without dropout, if this is a fused kernel that had some. Those do not show their mask."""
    real, call = capture.call, copy.copy(capture.call)
    if real.kind != "torch" or real.name not in _WITH_DROPOUT:
        return False
    # In each of these, the probability is the only float that can be given by position.
    call.args = tuple(0.0 if type(value) is float else value for value in real.args)
    call.kwargs = {name: 0.0 if name.startswith("dropout") else value for name, value in real.kwargs.items()}
    if (call.args, call.kwargs) == (real.args, real.kwargs):
        return False
    capture.call = call
    _remake(capture)
    return True
