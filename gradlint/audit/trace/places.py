"""Sketches what enters and leaves each module of a step, in the forward and the backward pass."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.audit.capture.gradient_hooks import GradientHooks
from gradlint.audit.capture.tensors import is_plain, plain
from gradlint.audit.dataflow.events import Op
from gradlint.audit.trace import sketches
from gradlint.audit.trace.arithmetic import Arithmetic
from gradlint.audit.trace.sketches import ELEMENTS_PER_SUM, SUMS, PendingSketch
from gradlint.call.replay import Named, tensors_in
from gradlint.call.tensors import node_of
from gradlint.device.runtime import ask
from gradlint.report.trace.merge import added
from gradlint.report.trace.records import GRADIENT_ROLES, Place, Role
from gradlint.torch_private import version

# Of one forward pass, this many calls of modules are recorded, and of each call this many inputs and outputs.
MOST_CALLS, MOST_TENSORS = 2500, 32
# Of the ops outside all modules, this many have their data recorded.
_MOST_OPS = 32


@dataclass(eq=False)
class ModuleCall:
    """One call of a module, or of an op outside all modules."""

    name: str
    number: int = 0
    caller: ModuleCall | None = None
    hooks: GradientHooks | None = None
    # An op with a kink ran in its own code, and one ran between its end and the next start of a module.
    kink_inside: bool = False
    kink_after: bool = False
    # For each input, these are the sum of the terms of its gradient that have arrived, and their number.
    gradients: dict[str, tuple[Tensor | None, int]] = field(default_factory=dict)


@dataclass
class _Entry:
    role: Role
    call: ModuleCall
    label: str
    pending: PendingSketch
    fields: dict[str, Any]
    pass_number: int
    loss_scale: float


def _labelled(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Named:
    positional = {"input" if index == 0 else f"argument {index + 1}": value for index, value in enumerate(args)}
    return _limited(tensors_in(positional | kwargs, with_integers=True))


def _limited(tensors: Named) -> Named:
    return dict(islice(tensors.items(), MOST_TENSORS))


class Places:
    """`guard` wraps the hooks that run in a backward pass. Call the methods under the same guard."""

    def __init__(self, guard: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        self._guard = guard
        self._entries: list[_Entry] = []
        self.passes, self.is_cut, self.loss_scale = 0, False, 1.0
        # This is the innermost module that is running.
        self.running: ModuleCall | None = None
        self._calls, self._ops = Counter[str](), Counter[str]()
        # A tensor that one module hands to the next is sketched once. This has its version and its sketch.
        self._sketched = WeakIdKeyDictionary()
        # These are the calls that have ended since a module last began.
        self._just_ended: list[ModuleCall] = []
        # An op with a jump has run since a module last began or ended.
        self._has_jumped = False
        self.arithmetic = Arithmetic()
        self._generators: dict[torch.device, int] = {}
        # These outermost modules have run in evaluation mode since the last backward pass.
        self._evaluated: set[str] = set()

    def _draws(self, device: torch.device) -> int | None:
        """Returns a checksum of the generators that have moved since this was last asked, or None if none has."""
        states = {torch.device("cpu"): torch.get_rng_state()}
        if device.type != "cpu" and (state := ask(device, "get_rng_state", device)) is not None:
            states[device] = state
        now = {owner: zlib.crc32(torch.as_tensor(state).numpy().tobytes()) for owner, state in states.items()}
        moved = [(self._generators[own], new) for own, new in now.items() if self._generators.get(own, new) != new]
        self._generators |= now
        return zlib.crc32(repr(moved).encode()) if moved else None

    def _add(self, role: Role, call: ModuleCall, label: str, tensor: Tensor) -> None:
        is_gradient = role in GRADIENT_ROLES
        # The sums of a very small tensor would give its values away. One that has a graph is the model's work.
        if tensor.numel() < ELEMENTS_PER_SUM and not (is_gradient or role == "loss" or node_of(tensor)):
            return
        known_version, pending = self._sketched.get(tensor, (None, None))
        # A kernel may write its result over an argument, and torch does not count that as a new version.
        may_be_rewritten = role in ("output", "grad_input") and self._entries and self._entries[-1].role != role
        if known_version != version(tensor) or may_be_rewritten:
            pending = sketches.of_batch(tensor, may_be_mask=not (is_gradient or role == "loss" or tensor.requires_grad))
            self._sketched[tensor] = version(tensor), pending
        if pending is None:
            return
        fields: dict[str, Any] = {"may_jump": call.kink_after if role == "grad_output" else call.kink_inside}
        if not is_gradient:
            fields = {"may_jump": self._has_jumped, "draws": self._draws(tensor.device)}
        scale = self.loss_scale if is_gradient or role == "loss" else 1.0
        self._entries.append(_Entry(role, call, label, pending, fields, self.passes, scale))

    def note_mode(self, name: str, is_training: bool) -> None:
        """Forgets an evaluation that ran without `no_grad`. It shows as one when its model goes back to training."""
        if not is_training:
            self._evaluated.add(name)
        elif name in self._evaluated:
            self.forget_since(self.passes)

    def calls_of(self, name: str) -> int:
        return self._calls[name]

    def before_module(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> ModuleCall | None:
        if self._calls.total() >= MOST_CALLS:
            self.is_cut = True
            return None
        call, inputs = ModuleCall(name, self._calls[name], self.running), _labelled(args, kwargs)
        self._calls[name] += 1
        for label, tensor in inputs.items():
            is_data = self.running is None and node_of(tensor) is None
            self._add("data" if is_data else "input", call, label, tensor)
        if torch.is_grad_enabled():
            target = "input" if getattr(module, "inplace", False) is True else None
            call.hooks = GradientHooks(inputs, target, autocast=False)
        self.running = call
        self._just_ended, self._has_jumped = [], False
        return call

    def after_module(self, call: ModuleCall, result: Any) -> None:
        outputs = _limited(tensors_in(result, with_integers=True))
        for label, tensor in outputs.items():
            self._add("output", call, label, tensor)
        self._just_ended.append(call)
        self._has_jumped = False
        if call.hooks:
            on_outputs, on_inputs = (self._guard(partial(hook, call)) for hook in (self._on_outputs, self._on_inputs))
            call.hooks.register(outputs, None, on_outputs, on_inputs, may_entangle=True)

    def _on_outputs(self, call: ModuleCall, grad_outputs: dict[str, Tensor | None]) -> None:
        for label, gradient in grad_outputs.items():
            if gradient is not None:
                self._add("grad_output", call, label, gradient)

    def _on_inputs(self, call: ModuleCall, terms: list[tuple[str, Tensor | None]]) -> None:
        """Adds up what this call alone passes back to each input, so that no other user of the input is blamed."""
        assert call.hooks
        for label, term in terms:
            total, count = call.gradients.pop(label, (None, 0))
            if term is not None and is_plain(plain(term)):
                total = term if total is None else total.detach() + term.detach()
            if count + 1 < call.hooks.terms[label]:
                call.gradients[label] = total, count + 1
            elif total is not None:
                self._add("grad_input", call, label, total)

    def after_op(self, op: Op) -> None:
        jumps, kinks = self.arithmetic.note(op)
        self._has_jumped |= jumps
        if kinks:
            for ended in self._just_ended:
                ended.kink_after = True
            if self.running:
                self.running.kink_inside = True
        # Labels and targets meet the model's output in an op that no module holds.
        if self.running or not op.nodes or self._ops.total() >= _MOST_OPS:
            return
        data = {label: tensor for label, tensor in _labelled(op.args, op.kwargs).items() if not tensor.requires_grad}
        if data and not op.is_opaque:
            call = ModuleCall(op.name, self._ops[op.name])
            self._ops[op.name] += 1
            for label, tensor in data.items():
                self._add("data", call, label, tensor)

    def before_backward(self, roots: list[Tensor]) -> None:
        for index, root in enumerate(roots[:MOST_TENSORS]):
            if root.numel() == 1:
                self._add("loss", ModuleCall("loss", index), "", root.detach().reshape(()))

    def after_backward(self) -> None:
        self.passes += 1
        self.loss_scale = 1.0
        self._forget_pass()

    def _forget_pass(self) -> None:
        self._calls.clear()
        self._ops.clear()
        self._sketched.clear()
        self._evaluated.clear()

    def forget_since(self, passes: int) -> None:
        """Forgets what has been recorded since this many backward passes had ended."""
        self._entries, self.passes = [entry for entry in self._entries if entry.pass_number < passes], passes
        self._forget_pass()

    def drop(self) -> list[_Entry]:
        """Forgets what has been recorded."""
        entries, self._entries, self.passes, self.is_cut = self._entries, [], 0, False
        self._forget_pass()
        return entries

    def take(self, rank: int) -> tuple[Place, ...]:
        """Returns the places that have been recorded, in the order of the last pass that had each, and forgets them.

        The sums of each rank and pass get signs of their own, so that they still tell one sample from another.
        """
        entries, places = self.drop(), dict[Any, Place]()
        sketches.read(entry.pending for entry in entries)
        for entry in entries:
            call, bits = entry.call, zlib.crc32(f"{rank} {entry.pass_number}".encode())
            signs = (1 if bits >> index & 1 else -1 for index in range(SUMS))
            sketch = entry.pending.sketch(1 / entry.loss_scale, signs)
            if earlier := places.pop(key := (entry.role, call.name, call.number, entry.label), None):
                sketch = added(earlier.sketch, sketch)
            where = {"module": call.name, "label": entry.label, "caller": call.caller and call.caller.name}
            places[key] = Place(role=entry.role, call=call.number, sketch=sketch, **where, **entry.fields)
        return tuple(places.values())
