"""Watches one run for writes that corrupt other users of a tensor. A reproducer prints this code.

It compares values before and after, so it sees the writes of native code too. Torch allows a change to an input or a
saved tensor if the version counter moves, because autograd then raises rather than read the new values. It allows no
change to a grad_output, which the engine hands to several nodes with no copy and no check of its version.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradlint.call.guards import Guarded, can_guard
from gradlint.call.replay import GradOutput, Named, graph_nodes, replay, tensors_in
from gradlint.call.tensors import storage_of
from gradlint.torch_private import function_of, version

UNTOLD = "without autograd being told"


def same_values(before: Tensor, now: Tensor) -> bool:
    """NaN equals NaN. A tensor that has been given another shape or dtype was replaced, and not overwritten."""
    if before.shape != now.shape or before.dtype != now.dtype or storage_of(now) is None:
        return True
    if before.device != now.device:
        before = before.to(now.device)
    if now.element_size() == 1:  # few ops take float8
        before, now = before.view(torch.uint8), now.view(torch.uint8)
    return torch.equal(before, now) or bool(((before == now) | (before.isnan() & now.isnan())).all())


def is_torchs(node: Any) -> bool:
    """The Functions of torch's compiler reuse the memory of saved tensors by design, and refuse a second backward."""
    function = function_of(node)
    return function is None or function.__module__.startswith("torch.")


class Writes:
    """Places the tensors of one run, and afterwards says what was written that should not have been.

    With `compares` off, it only guards their bounds. `state` names inputs that the call may update as it likes.
    """

    def __init__(self, compares: bool, state: Collection[str] = ()) -> None:
        self.compares, self.state = compares, state
        self._guarded: list[tuple[str, Guarded]] = []
        # Each has the sentence for a change, the old values, the tensor, and its version unless no change is allowed.
        self._expected: list[tuple[str, Tensor, Tensor, int | None]] = []
        # The inputs and the grad_outputs, whose memory is accounted for.
        self._known: list[Tensor] = []
        self._saved: list[tuple[Any, tuple[Any, ...]]] = []
        self._found: list[str] = []

    def guarded(self, label: str, values: Tensor, like: Tensor, device: torch.device) -> Tensor:
        guarded = Guarded(values, like, device)
        self._guarded.append((label, guarded))
        return guarded.tensor

    def unguard(self, tensor: Tensor) -> None:
        """Forgets the bands of a tensor that may grow into them."""
        self._guarded = [pair for pair in self._guarded if storage_of(pair[1].tensor) is not storage_of(tensor)]

    def input(self, name: str, values: Tensor, device: torch.device) -> Tensor:
        """Returns a guarded copy. A constant with one axis or none may be a running statistic or a counter."""
        tensor = self.guarded(name, values, values, device)
        self._known.append(tensor)
        is_state = not values.requires_grad and (name in self.state or sum(size > 1 for size in values.shape) <= 1)
        if self.compares and not is_state:
            self._expected.append((f"it overwrites its input {name} {UNTOLD}", values, tensor, version(tensor)))
        return tensor

    def grad_output(self, name: str, values: Tensor, like: Tensor, device: torch.device) -> Tensor:
        label = "grad_output" if name == "output" else f"the grad_output of {name}"
        tensor = self.guarded(label, values, like, device)
        self._known.append(tensor)
        if self.compares:
            sentence = f"its backward overwrites {label}, which autograd may also hand to other ops"
            self._expected.append((sentence, values, tensor, None))
        return tensor

    def _copies(self, tensors: tuple[Any, ...]) -> list[tuple[int, Tensor, Tensor]]:
        """Returns the position, a copy and the tensor itself, for each tensor that is not accounted for."""
        known = {tensor.untyped_storage().data_ptr() for tensor in self._known}
        storages = [storage_of(tensor) if isinstance(tensor, Tensor) else None for tensor in tensors]
        return [
            (index, tensor.detach().clone(), tensor)
            for index, (tensor, storage) in enumerate(zip(tensors, storages, strict=True))
            if storage is not None and storage.data_ptr() not in known
        ]

    def _watch_node(self, node: Any, saved: tuple[Any, ...], hooks: ExitStack) -> None:
        """Compares the tensors of a custom Function just before and just after its backward."""
        name = node.name().removesuffix("Backward")
        expected: list[tuple[str, Tensor, Tensor, int | None]] = []

        def before(grad_outputs: tuple[Any, ...]) -> None:
            for _, copy, tensor in self._copies(grad_outputs):
                sentence = f"the backward of {name} overwrites its grad_output"
                expected.append((f"{sentence}, which autograd may also hand to other ops", copy, tensor, None))
            for index, copy, tensor in self._copies(saved):
                # Integers and single numbers that change are locks, counters and scales.
                if tensor.is_floating_point() and (tensor.numel() > 1 or tensor.requires_grad):
                    sentence = f"the backward of {name} overwrites saved_tensors[{index}] {UNTOLD}"
                    expected.append((sentence, copy, tensor, version(tensor)))

        def after(*gradients: Any) -> None:
            self._compare(expected)

        hooks.callback(node.register_prehook(before).remove)
        hooks.callback(node.register_hook(after).remove)

    def _compare(self, expected: list[tuple[str, Tensor, Tensor, int | None]]) -> None:
        for sentence, before, tensor, old_version in expected:
            if old_version in (None, version(tensor)) and not same_values(before, tensor):
                self._found.append(sentence)
        expected.clear()

    @contextmanager
    def watching(self, fn: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
        """Yields `fn`, changed so that the backward of each custom Function in it is watched."""
        with ExitStack() as hooks:
            yield partial(self._forward, fn, hooks) if self.compares else fn

    def _forward(self, fn: Callable[..., Any], hooks: ExitStack, /, **inputs: Tensor) -> Any:
        # Reading `ctx.saved_tensors` would use up a checkpoint's recomputation, so they are noted as they are saved.
        context = torch.autograd.function.FunctionCtx
        real = context.save_for_backward

        def save_for_backward(node: Any, *tensors: Any) -> None:
            self._saved.append((node, tensors))
            real(node, *tensors)

        context.save_for_backward = save_for_backward  # type: ignore[method-assign, assignment]
        try:
            result = fn(**inputs)
        finally:
            context.save_for_backward = real  # type: ignore[method-assign]
        saved = dict(self._saved)
        self._saved.clear()
        for node in graph_nodes(list(tensors_in(result).values())):
            if not is_torchs(node):
                self._watch_node(node, saved.get(node, ()), hooks)
        return result

    def overwrites(self) -> tuple[str, ...]:
        """Returns a sentence for each tensor whose values were changed and should not have been."""
        self._compare(self._expected)
        return tuple(sorted(set(self._found)))

    def overruns(self) -> tuple[str, ...]:
        """Returns a sentence for each tensor that was written outside its bounds."""
        breaches = [(label, guarded.breach()) for label, guarded in self._guarded]
        return tuple(dict.fromkeys(f"it writes out of bounds, {where} of {what}" for what, where in breaches if where))


@contextmanager
def stale_saved_tensors() -> Iterator[list[str]]:
    """Yields a list that gets a sentence for each tensor that changes between being saved and being read.

    It copies every saved tensor that requires a gradient, and turns autograd's own check of versions off.
    """
    found: list[str] = []

    def pack(tensor: Tensor) -> tuple[Tensor, Tensor | None, int]:
        is_watched = tensor.requires_grad and storage_of(tensor) is not None
        return tensor.detach(), tensor.detach().clone() if is_watched else None, version(tensor)

    def unpack(packed: tuple[Tensor, Tensor | None, int]) -> Tensor:
        tensor, before, old_version = packed
        if before is not None and old_version == version(tensor) and not same_values(before, tensor):
            found.append(f"it overwrites a saved tensor of shape {tuple(tensor.shape)} {UNTOLD}")
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield found


def watched_replay(
    fn: Callable[..., Any], inputs: Named, grad_output: GradOutput, autocast: tuple[str, Any] | None = None
) -> list[str]:
    """Runs `replay` for a reproducer, on guarded copies, and returns a sentence for each write that is not allowed."""
    writes = Writes(compares=any(tensor.requires_grad for tensor in inputs.values()))

    def guarded_grad_output(name: str, output: Tensor) -> Tensor | None:
        given = grad_output(name, output)
        return writes.grad_output(name, given, given, given.device) if given is not None and can_guard(given) else given

    leaves = {name: writes.input(name, x, x.device) if can_guard(x) else x for name, x in inputs.items()}
    leaves = {name: leaf.detach().requires_grad_(inputs[name].requires_grad) for name, leaf in leaves.items()}
    with writes.watching(fn) as watched:
        replay(watched, leaves, guarded_grad_output, autocast)
    if found := [*writes.overruns(), *writes.overwrites()]:
        return found
    with stale_saved_tensors() as found:
        replay(fn, inputs, grad_output, autocast)
    return found
