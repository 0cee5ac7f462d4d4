"""The float64 runs of one call: the exact one, and the others that the budget and the causes ask for."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gradlint.call.call import Call, Run
from gradlint.call.replay import Named, replay
from gradlint.call.tensors import generator_for, random_signs, wide_copies, writable
from gradlint.device.float64 import has_sound_float64
from gradlint.errors import Unsupported, first_line
from gradlint.op_rules.branches import BRANCHES
from gradlint.oracle import constants
from gradlint.oracle.chunks import joint_norm
from gradlint.oracle.reference.float64 import Float64, NanFinder, NanInUnwritten
from gradlint.oracle.reference.recording import Recording, record
from gradlint.oracle.reference.rounding import Rounded

# The real run's choice at a kink is followed where its values are within this many floors of float64's.
_NEAR_FLOORS = 16
# Up to this many elements the host is fast enough, and its reference shares no kernel with the device.
_SMALL = 1 << 18


class _NeedsRecording(Exception):
    pass


class Reference:
    """The call's formula, or else its own function, in float64. Make one with `reference_for`.

    The exact run is made at once, and settles all of its attributes. Other runs are made on demand and kept.
    """

    def __init__(self, call: Call, grad_outputs: Named, recording: Recording | None = None, near: float = 0.0) -> None:
        self.call, self.recording, self._near = call, recording, near
        # These keep their own dtypes. Each run widens them anew, since it needs copies that it may change.
        self.inputs = {name: self._placed(t, call.placement.get(name, t.device)) for name, t in call.inputs.items()}
        self.grad_outputs = {name: self._placed(tensor, call.device) for name, tensor in grad_outputs.items()}
        self._differentiated = [name for name, tensor in call.inputs.items() if tensor.requires_grad]
        # The coarsest dtype on the gradients' path. A constant, such as a mask, does not count.
        on_path = [self.inputs[name] for name in self._differentiated or self.inputs]
        self.dtype = constants.coarsest(tensor.dtype for tensor in (*on_path, *grad_outputs.values()))
        self._rounded: list[Run] = []

        self.keeps_strides = False
        try:
            self.exact, self._exact_mode = self._exact_run()
            is_complete = not self._exact_mode.reads_strides
        except Unsupported:
            if not self._has_strides:
                raise
            is_complete = False
        if not is_complete and self._has_strides:
            # A function that views or restrides its input means something else on a contiguous copy.
            self.keeps_strides = True
            self.exact, self._exact_mode = self._exact_run()
            if any(output.isnan().any() for output in self.exact.outputs.values()):  # as the gaps of a copy hold
                raise Unsupported("it restrides an input, and may read memory that is no part of that input")
        self.ops = self._exact_mode.ops
        # The real run may have taken another branch: at a kink, or where the forward looks at a dtype.
        self.may_branch = self._exact_mode.reads_dtype or bool(self.ops & BRANCHES.keys())
        recorded = recording.declared_unit if recording and call.formula else 0.0
        # The unit roundoff of that dtype, or of a coarser one that autocast, TF32 or a cast in the forward declares.
        self.unit = max(self._exact_mode.declared_unit, constants.roundoff(self.dtype), recorded)
        # A ring rounds its partial sum at every rank.
        self.unit *= math.sqrt(max(call.ranks / 2, 1))
        # A precision that the user declares is that of the operands, and not that in which their terms are summed.
        self.unit_of_sums = self.unit
        self.unit = max(self.unit, call.precision.unit if call.precision else 0.0)

    @property
    def device(self) -> torch.device:
        return self.call.device if self.call.reference_on_device else torch.device("cpu")

    def _placed(self, tensor: Tensor, real: torch.device) -> Tensor:
        """Returns a dense tensor on the host, or on the device that the real run has it on."""
        return tensor.detach().to(real if self.call.reference_on_device else "cpu").contiguous()

    @property
    def _has_strides(self) -> bool:
        return any(not tensor.is_contiguous() or tensor.storage_offset() for tensor in self.call.inputs.values())

    def _exact_run(self) -> tuple[Run, Float64]:
        mode = self.mode()
        try:
            run = self.run(mode)
        except Unsupported:
            raise
        except Exception as error:
            raise Unsupported(f"there is no float64 reference on the host ({first_line(error)})") from error
        if mode.needs_recording:
            raise _NeedsRecording
        return run, mode

    def mode(self, kind: type[Float64] = Float64, **options: Any) -> Any:
        return kind(self.call, self.dtype, self.recording, self._near, **options)

    def run(self, mode: Float64, inputs: Named | None = None, grad_outputs: Named | None = None) -> Run:
        """Runs in `mode`. It uses up any float64 `inputs` and `grad_outputs` that it is given in place of its own."""
        leaves = wide_copies(self.inputs) if inputs is None else inputs
        given = wide_copies(self.grad_outputs) if grad_outputs is None else grad_outputs
        for name in self._differentiated:
            leaves[name].requires_grad_()

        strided = {name: tensor.detach() for name, tensor in self.call.inputs.items() if self.keeps_strides}

        def fn(**tensors: Tensor) -> Any:
            if self.keeps_strides:
                tensors = {name: writable(leaf, strided[name]) for name, leaf in tensors.items()}
            result = (self.call.formula or self.call.fn)(**tensors)
            mode.has_returned = True
            return result

        with mode.active():
            return Run(*replay(fn, leaves, lambda name, output: given.get(name), self.call.autocast_region))

    def forward(self, mode: Float64, inputs: Named) -> Named:
        """Returns the outputs alone. Autograd stays on, since some modules take another path without it."""
        return self.run(mode, inputs, {}).outputs

    @cached_property
    def grad_output_norm(self) -> float:
        return joint_norm(self.grad_outputs.values())

    def terms_per_element(self, count: int) -> float:
        """Estimates how many terms go into each element of a result that has `count` elements."""
        return max(tensor.numel() for tensor in (*self.inputs.values(), *self.grad_outputs.values())) / max(count, 1)

    def _linear_parts(self, inputs: Named, grad_outputs: Named) -> list[Tensor]:
        """Returns the tensors that the gradients are linear in. A workload with its own backward takes one as input."""
        return list(grad_outputs.values()) or [inputs[name] for name in inputs.keys() & {"grad_output"}]

    def rounded_runs(self) -> Iterator[Run]:
        for index in range(constants.ROUNDED_RUNS):
            if index == len(self._rounded):
                self._rounded.append(self._rounded_run(index))
            yield self._rounded[index]

    @cached_property
    def farthest_movements(self) -> dict[tuple[str, str], float]:
        """The norm of the largest movement of each output and gradient in further rounded runs, which are not kept."""
        farthest: dict[tuple[str, str], float] = {}
        for index in range(constants.ROUNDED_RUNS, constants.ROUNDED_RUNS + constants.FURTHER_RUNS):
            run = self._rounded_run(index)
            for part in ("outputs", "gradients"):
                for name, exact in getattr(self.exact, part).items():
                    moved = joint_norm([getattr(run, part)[name] - exact])
                    farthest[part, name] = max(moved, farthest.get((part, name), 0.0))
        return farthest

    def _rounded_run(self, index: int) -> Run:
        mode = self.mode(Rounded, index=index)
        inputs, grad_outputs = wide_copies(self.inputs), wide_copies(self.grad_outputs)

        def real_dtype(tensor: Tensor) -> torch.dtype:
            """A constant that is coarser than the call, such as a mask, is promoted by the ops that take it."""
            return min(constants.coarsest([tensor.dtype]), self.dtype, key=constants.roundoff)

        for name, tensor in inputs.items():
            if tensor.is_floating_point():
                is_constant = bool(self._differentiated) and name not in self._differentiated
                mode.admit(tensor, real_dtype(self.inputs[name]), is_constant=is_constant)
        for name, tensor in grad_outputs.items():
            mode.admit(tensor, real_dtype(self.grad_outputs[name]))
        if precision := self.call.precision:
            for name in self._differentiated or inputs:
                mode.store_as(inputs[name], precision.forward)
            for tensor in grad_outputs.values():
                mode.store_as(tensor, precision.backward)
        # A kernel may round each term of a sum, and so be off by a share of the terms where they cancel.
        generator = generator_for(f"rounding {index}")
        share = constants.floor(self.unit_of_sums) / constants.MOVEMENT_SHARE
        for tensor in self._linear_parts(inputs, grad_outputs):
            tensor.addcmul_(tensor, random_signs(tensor, generator), value=share)
        try:
            run = self.run(mode, inputs, grad_outputs)
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception:  # rounding can push a value out of a function's domain
            return self.exact
        shapes = [{name: tensor.shape for name, tensor in each.outputs.items()} for each in (run, self.exact)]
        return run if shapes[0] == shapes[1] else self.exact

    @cached_property
    def with_flipped_signs(self) -> Run:
        """The run with random signs on grad_output, whose gradients have the size of the terms that they sum."""
        inputs, grad_outputs = wide_copies(self.inputs), wide_copies(self.grad_outputs)
        generator = generator_for("flip")
        for tensor in self._linear_parts(inputs, grad_outputs):
            tensor.mul_(random_signs(tensor, generator))
        return self.run(self.mode(), inputs, grad_outputs)

    @cached_property
    def with_nan_in_unwritten(self) -> Run | None:
        """The run with NaN in the memory that a custom Function allocates, or None if none does."""
        return self.run(self.mode(NanInUnwritten)) if self._exact_mode.allocates and not self.call.formula else None

    @cached_property
    def custom_backward_makes_nan(self) -> bool:
        """A NaN that float64 shares comes from the maths in torch's own ops, and is a fault in a Function."""
        if self.call.formula or not all(output.isfinite().all() for output in self.exact.outputs.values()):
            return False
        self.run(mode := self.mode(NanFinder))
        return bool(mode.in_custom_backward)


def _made(call: Call, observed: Run, recorded: Call | None) -> Reference:
    try:
        return Reference(call, observed.grad_outputs)
    except _NeedsRecording:
        recording = record(replace(recorded or call, reference_on_device=call.reference_on_device), observed)
    if recording.draws is None:
        raise Unsupported(
            "its random draws cannot be repeated: they come from compiled code, or from a generator of its own"
        )
    return Reference(call, observed.grad_outputs, recording)


def element_count(call: Call, observed: Run) -> int:
    return sum(tensor.numel() for tensor in (*call.inputs.values(), *observed.outputs.values()))


def prefers_device(call: Call, observed: Run) -> bool:
    """Returns whether the reference should run on the call's accelerator."""
    is_large = call.device.type != "cpu" and element_count(call, observed) > _SMALL
    return call.reference_on_device and is_large and has_sound_float64(call.device)


def reference_for(call: Call, observed: Run, recorded: Call | None = None) -> Reference:
    """Raises Unsupported, with the reason, if the call cannot run in float64.

    `recorded` is the call that was observed, where that differs from `call` in how it runs.
    """
    # The device may lack the memory or a float64 kernel, and a formula may be written for the host.
    with suppress(Unsupported, torch.cuda.OutOfMemoryError):
        if prefers_device(call, observed):
            return _made(call, observed, recorded)
    return _made(replace(call, reference_on_device=False), observed, recorded)


def following_real_run(reference: Reference, call: Call, observed: Run) -> Reference:
    """Returns a reference that also knows the branches that the real run took, and the precision that it declares.

    Learning those takes another real run, so this is asked for only after a tensor has missed its floor.
    """
    if not call.may_rerun or not (call.formula or reference.may_branch):
        return reference
    call = replace(call, reference_on_device=reference.call.reference_on_device)
    try:
        recording = record(call, observed)
        if reference.may_branch:
            return Reference(call, observed.grad_outputs, recording, _NEAR_FLOORS * constants.floor(reference.unit))
        if recording.declared_unit > reference.unit:
            return Reference(call, observed.grad_outputs, recording)
    except Exception:  # a function that will not run under a dispatch mode cannot be followed
        pass
    return reference
