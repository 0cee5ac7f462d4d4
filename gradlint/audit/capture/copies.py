"""Host copies of what went into one call and what came out of it, within the memory limit."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

from gradlint.audit.capture.invocation import Invocation
from gradlint.audit.capture.slicing import BYTES_TO_JUDGE, SLICE_ELEMENTS, Slice, bytes_to_judge, slices
from gradlint.call.replay import Named
from gradlint.device.generators import GeneratorStates
from gradlint.errors import Unsupported

TOO_BIG = "it is too big for the memory limit (--memory), and cannot be sliced to fit"
# A copy holds a value and a gradient for each element, at 4 bytes each.
_BYTES_TO_COPY = 8


class NoRoom(Exception):
    """There is no room until the copies that wait have been judged."""


class MemoryLimit:
    """Counts the bytes that objects have reserved. An object's bytes are released when it is collected."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0

    def reserve(self, owner: object, size: int) -> None:
        if self.used + size > self.limit:
            raise NoRoom
        self.used += size
        weakref.finalize(owner, self._release, size)

    def _release(self, size: int) -> None:
        self.used -= size


class Capture:
    """The copies of one call: a single Slice that holds all of it, or several if it is too big for that.

    Making one raises Unsupported if the call can never fit, and NoRoom if it does not fit now. `like_outputs` has the
    sizes of the outputs, which are a guess for a call that must be copied before it runs.
    """

    def __init__(
        self,
        call: Invocation,
        inputs: Named,
        like_outputs: Named,
        memory: MemoryLimit,
        generators: GeneratorStates | None,
    ) -> None:
        self.call = call
        # These are the generators' states before the call, if it was known then that the call would be judged.
        self.generators = generators
        # The keys name the inputs that got a gradient, in the order in which they got it.
        self.differentiated: dict[str, None] = {}
        output_elements = sum(tensor.numel() for tensor in like_outputs.values())

        def cost(part: Slice) -> int:
            return bytes_to_judge(call, part, output_elements)

        self.slices = [Slice()]
        if cost(self.slices[0]) > memory.limit:
            parts = slices(call, inputs, like_outputs, {}, SLICE_ELEMENTS)
            self.slices = [part for part in parts if cost(part) <= memory.limit]
        if not self.slices:
            raise Unsupported(TOO_BIG)
        memory.reserve(self, sum(map(cost, self.slices)) * _BYTES_TO_COPY // BYTES_TO_JUDGE)
        for part in self.slices:
            part.inputs = {name: part.of_input(name, tensor) for name, tensor in inputs.items()}

    def add_outputs(self, outputs: Named) -> None:
        for part in self.slices:
            part.outputs = {name: part.of_output(tensor) for name, tensor in outputs.items()}

    def add_grad_output(self, name: str, grad_output: Tensor) -> None:
        for part in self.slices:
            part.grad_outputs[name] = part.of_output(grad_output)

    def add_gradient(self, name: str, term: Tensor | None) -> None:
        """Adds one term to the gradient of an input. None stands for zeros."""
        self.differentiated[name] = None
        for part in self.slices:
            if part.judges(name):
                copy = torch.zeros_like(part.inputs[name]) if term is None else part.of_input(name, term)
                part.gradients[name] = part.gradients[name] + copy if name in part.gradients else copy

    def keep_gradients(self, names: set[str]) -> None:
        """Drops the gradients of all other inputs."""
        self.differentiated = {name: None for name in self.differentiated if name in names}
        for part in self.slices:
            part.gradients = {name: gradient for name, gradient in part.gradients.items() if name in names}
