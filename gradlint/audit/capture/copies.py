"""Host copies of what went into one call and what came out of it, within the memory limit."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradlint.audit.capture.invocation import Invocation
from gradlint.call.replay import Named
from gradlint.call.tensors import strided_copy
from gradlint.device.backends import backend_of
from gradlint.device.flags import tf32_switches, with_tf32
from gradlint.device.generators import GeneratorStates
from gradlint.errors import Unsupported

T = TypeVar("T")
REDISTRIBUTED = "DTensor redistributes its tensors, and it is too big to run again on this rank's shards"
TOO_BIG = "it is too big for the memory limit (--memory), and does not split into parts that fit"
DISTURBED = "tensors that were saved for its backward pass had changed, so it was run again and judged on that"
# The oracle holds this much at its peak, for each element that goes into or comes out of a call.
BYTES_TO_JUDGE = 128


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


def element_count(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def bytes_to_copy(call: Invocation, inputs: Named, outputs: Named) -> int:
    """Returns the size of these tensors and of their gradients."""
    with_gradients = [*(inputs[name] for name in call.trainable), *outputs.values()] if call.trainable else []
    return sum(tensor.numel() * tensor.itemsize for tensor in (*inputs.values(), *outputs.values(), *with_gradients))


def to_host(tensor: Tensor) -> Tensor:
    """Returns a copy on the host. It keeps the strides, unless they span far more memory than the values need."""
    tensor = tensor.detach().to_dense()
    span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if tensor.is_contiguous() or span > 4 * tensor.numel():
        return tensor.to("cpu", copy=True)
    return strided_copy(tensor.cpu(), tensor)


@dataclass(eq=False)
class Values:
    """The tensors of one forward and backward pass, by name."""

    inputs: Named = field(default_factory=dict)
    outputs: Named = field(default_factory=dict)
    grad_outputs: Named = field(default_factory=dict)
    gradients: Named = field(default_factory=dict)

    @property
    def elements(self) -> int:
        """The number of elements that go into the forward pass and come out of it."""
        return element_count((*self.inputs.values(), *(self.outputs or self.grad_outputs).values()))


class Capture(Values):
    """The copies of one call.

    Making one raises Unsupported if the call can never fit, and NoRoom if it does not fit now. `like_outputs` has the
    sizes of the outputs, which are a guess for a call that must be copied before it runs.
    """

    # A subclass for calls that do not fit keeps less than the whole tensors.
    is_whole = True
    # The call is copied in this many shares, one at a time, of which this is the one with that number.
    shares, share = 1, 0
    # Its backward may have read other values than its forward saved, through no fault of its own.
    is_disturbed = False

    def __init__(
        self,
        call: Invocation,
        inputs: Named,
        like_outputs: Named,
        memory: MemoryLimit,
        generators: GeneratorStates | None,
    ) -> None:
        super().__init__()
        self.call = call
        # These are the generators' states before the call, if it was known then that the call would be judged.
        self.generators = generators
        # The keys name the inputs that got a gradient, in the order in which they got it.
        self.differentiated: dict[str, None] = {}
        # This says why less was kept than a check needs, and is empty if all was.
        self.obstacle = ""
        self._tf32 = tf32_switches()
        self._add_inputs(inputs, like_outputs, memory)

    def as_it_ran(self, check: Callable[..., T], *arguments: Any) -> T:
        """Returns `check(self, *arguments)`, with TF32 allowed wherever it was in the call's forward or backward."""
        with with_tf32(self._tf32) if backend_of(self.call.device).switches else nullcontext():
            return check(self, *arguments)

    def note_backward(self) -> None:
        self._tf32 = tuple(map(max, self._tf32, tf32_switches()))

    def _add_inputs(self, inputs: Named, like_outputs: Named, memory: MemoryLimit) -> None:
        if (size := bytes_to_copy(self.call, inputs, like_outputs)) > memory.limit:
            raise Unsupported(TOO_BIG)
        memory.reserve(self, size)
        self.inputs = {name: to_host(tensor) for name, tensor in inputs.items()}

    def add_outputs(self, outputs: Named) -> None:
        self.outputs = {name: to_host(tensor) for name, tensor in outputs.items()}

    def add_grad_output(self, name: str, grad_output: Tensor) -> None:
        self.grad_outputs[name] = to_host(grad_output)

    def add_gradient(self, name: str, term: Tensor | None) -> None:
        """Adds one term to the gradient of an input. None stands for zeros."""
        self.differentiated[name] = None
        copied = torch.zeros_like(self.inputs[name]) if term is None else to_host(term)
        self.gradients[name] = self.gradients[name] + copied if name in self.gradients else copied

    def keep_gradients(self, names: set[str]) -> None:
        """Drops the gradients of all other inputs."""
        self.differentiated = {name: None for name in self.differentiated if name in names}
        self.gradients = {name: gradient for name, gradient in self.gradients.items() if name in names}

    def for_another_pass(self) -> Capture:
        """Returns a capture of the same forward pass that has met no backward pass. It keeps this one's reservation."""
        other = copy(self)
        other.grad_outputs, other.gradients, other.differentiated = {}, {}, {}
        vars(other)["reserved_by"] = self
        return other

    def release_live_tensors(self) -> None:
        """Lets go of any of the program's own tensors, once no more gradients can come."""
