"""One call on a checked step whose inputs carry tangents, from `torch.func.jvp`, `jacfwd` or `forward_ad`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradlint.audit import forward_mode
from gradlint.audit.capture.copies import Capture, NoRoom
from gradlint.audit.capture.invocation import Invocation
from gradlint.audit.coverage.call_site import IGNORED, CallSite, Job
from gradlint.audit.coverage.unseen_nodes import grad_fns, mark_recorded
from gradlint.audit.coverage.weights import PLACE
from gradlint.audit.forward_mode import Part
from gradlint.audit.step.context import AuditContext
from gradlint.call.tensors import tensors_among
from gradlint.device.generators import GeneratorStates
from gradlint.errors import Unsupported
from gradlint.torch_private import (
    is_transforming,
    next_sequence_number,
    outside_transforms,
    sequence_number,
    tangent_of,
    tree_map,
    unwrapped,
)

# Takes positional and keyword arguments, and returns the call with them.
Describe = Callable[[Any, Any], Invocation]
NESTED = "its tangents are nested in another transform or a backward pass, where they cannot be followed"


def list_nested(context: AuditContext) -> None:
    context.queue.list_unchecked("forward mode", NESTED, has_backward=True)


def is_dual_call(args: Any, kwargs: Any) -> bool:
    """Returns whether a call in forward mode carries a tangent, or is under torch.func, where no other is recorded."""
    return any(is_transforming() or tangent_of(tensor) is not None for tensor in tensors_among((args, kwargs)))


def _new_nodes(tensors: list[Tensor], numbers: range) -> list[Any]:
    return [node for node in grad_fns(unwrapped(tensor)[0] for tensor in tensors) if sequence_number(node) in numbers]


def mark_views(result: Any, first_number: int) -> None:
    """Claims the autograd nodes of the views that `make_dual` or `unpack_dual` has just returned."""
    numbers = range(first_number, next_sequence_number())
    mark_recorded(_new_nodes(tensors_among(result), numbers), numbers=numbers)


def _attention_backends() -> list[SDPBackend]:
    flags = torch.backends.cuda
    enabled = {
        SDPBackend.MATH: flags.math_sdp_enabled(),
        SDPBackend.FLASH_ATTENTION: flags.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: flags.mem_efficient_sdp_enabled(),
        SDPBackend.CUDNN_ATTENTION: flags.cudnn_sdp_enabled(),
    }
    return [backend for backend, is_on in enabled.items() if is_on]


def _one_sample(tensor: Tensor) -> Tensor:
    """Returns a plain tensor with the values. Under `vmap`, those are of the first sample."""
    whole, batch_dims = unwrapped(tensor)
    values = whole.detach()
    for dim in reversed(batch_dims):
        values = values.select(dim, 0)
    values.requires_grad = whole.requires_grad  # torch.func refuses the method
    return values


class DualCall:
    """It is made before the call runs, and told when the call has returned."""

    def __init__(self, context: AuditContext, describe: Describe, args: Any, kwargs: Any) -> None:
        self.context, self._first_number = context, next_sequence_number()
        self._attention_backends = _attention_backends()
        has_tangent = {id(tensor) for tensor in tensors_among((args, kwargs)) if tangent_of(tensor) is not None}
        samples: dict[int, Tensor] = {}

        def sample(value: Any) -> Any:
            return samples.setdefault(id(value), _one_sample(value)) if isinstance(value, Tensor) else value

        with outside_transforms():
            self.call = call = describe(*tree_map(sample, (args, kwargs)))
            tensors = call.take_tensors()
            moved = {id(samples[key]) for key in has_tangent if key in samples}
            self.moving = tuple(name for name, tensor in tensors.items() if id(tensor) in moved)
            context.note_device(call.device)
            self.location = context.locator.here()
            self._shapes = CallSite.of_call(call.name, tensors.values(), (), self.location)
            self._obstacle = IGNORED if call.name in context.settings.ignore else call.obstacle
            if call.is_sharded:
                self._obstacle = self._obstacle or "the tangents of a DTensor are not judged"
            self._capture: Capture | None = None
            if not self._obstacle and (self.moving or call.trainable) and self._is_wanted():
                try:
                    self._capture = Capture(call, tensors, {}, context.copies, GeneratorStates.now(call.device))
                except Unsupported as error:
                    self._obstacle = str(error)
                except NoRoom:
                    pass  # Its sites stay due, so a later call is copied.

    def _key(self, part: Part) -> tuple[Any, ...]:
        return self.call.key, self.moving, part

    def _is_wanted(self) -> bool:
        sites = self.context.queue.sites
        first = Part.TANGENT if self.moving else Part.GRADIENT
        known = [part for part in Part if part is first or self._key(part) in sites]
        return any(self.context.queue.wants(self._key(part)) for part in known)

    def _new_site(self, part: Part) -> CallSite:
        """A tangent counts as a gradient does: an audit that leaves one unjudged is not complete."""
        like = self._shapes
        return CallSite(self.call.name + part.value, like.dtype, like.shapes, self.location, has_backward=True)

    def _queue_check(self, part: Part) -> None:
        queue, key = self.context.queue, self._key(part)
        is_wanted = queue.wants(key)
        site, use = queue.count_use(key, partial(self._new_site, part))
        if self._obstacle:
            site.give_up(self._obstacle)
        elif self._capture and is_wanted:
            site.turn += 1
            queue.add(Job(site, self.location, queue.step, partial(self._check, self._capture, part), use))

    def _check(self, capture: Capture, part: Part) -> dict[str, Any]:
        # Fused attention has no forward mode, so a program turns it off around its jvp.
        with sdpa_kernel(self._attention_backends):
            return capture.as_it_ran(forward_mode.check, part, self.moving, self.call.trainable, self.context.settings)

    def _follow(self, part: Part, tensors: list[Tensor]) -> None:
        """Claims the autograd nodes that the call made for these tensors, and checks `part` if a gradient meets one."""
        numbers = range(self._first_number, next_sequence_number())
        nodes = _new_nodes(tensors, numbers)
        mark_recorded(nodes, numbers=numbers, place=self._new_site(part).place)
        self._check_on_gradient(part, nodes)

    def _check_on_gradient(self, part: Part, nodes: list[Any]) -> None:
        waiting = [self]

        def on_gradient(_: Any) -> None:
            if torch.is_grad_enabled():
                reason = "a backward pass through a call in forward mode made a graph of its own"
                self.context.queue.list_unchecked("forward mode", reason, has_backward=True)
            with suppress(IndexError):  # Only the first gradient queues a check, which lets go of the copies.
                waiting.pop()._queue_check(part)

        for node in nodes:
            node.register_prehook(self.context.guarded(on_gradient))

    def returned_from_forward(self, node: Any) -> None:
        """Takes the node of a custom Function, whose outputs have neither it nor their tangents yet."""
        self._queue_check(Part.TANGENT)
        self._check_on_gradient(Part.GRADIENT, [node])
        node.metadata[PLACE] = self._new_site(Part.GRADIENT).place

    def returned(self, result: Any) -> None:
        outputs = [t for t in tensors_among(result) if t.is_floating_point() or t.is_complex()]
        tangents = [tangent for output in outputs if (tangent := tangent_of(output)) is not None]
        with outside_transforms():
            # Any other than torch's own ops may drop a tangent without an error.
            if self.moving and (tangents or (outputs and self.call.kind != "torch")):
                self._queue_check(Part.TANGENT)
            self._follow(Part.GRADIENT, outputs)
            self._follow(Part.GRADIENT_OF_TANGENT, tangents)
