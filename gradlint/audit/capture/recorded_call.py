"""One call on a checked step, from its arguments to its gradients."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradlint.audit.capture.copies import Capture, Full, choices, generator_states
from gradlint.audit.capture.gradient_hooks import Wiring
from gradlint.audit.capture.invocation import Invocation, is_plain
from gradlint.audit.checks import check, flaw_in
from gradlint.audit.coverage.call_site import Entry, Job, new_entry
from gradlint.audit.nan.propagation import Witness
from gradlint.call.replay import Named, named_tensors
from gradlint.errors import Unsupported
from gradlint.torch_private import tree_flatten

if TYPE_CHECKING:
    from gradlint.audit.capture.recorder import Observer


class Trace:
    """Every call has a witness. Only one whose turn it is has a capture."""

    entry: Entry

    def __init__(self, observer: Observer, call: Invocation, tensors: Named) -> None:
        self.observer, self.call = observer, call
        self.capture: Capture | None = None
        self.refusal = call.obstacle
        self.wanted = not call.obstacle and observer.ledger.wants(call.key)
        self.generators = generator_states(call.device) if self.wanted else None
        self.witness = Witness(observer, call, tensors, self.generators)
        self.seeds: Named = {}
        self.parts: Counter[str] = Counter()
        self.missing: set[str] = set()
        self.open = False
        # Only its autograd nodes hold the listener, so this is dead once no gradient can come.
        self._listener: Callable[[], object] = lambda: None
        self.wiring = None
        # Inside a Function's forward autograd is off, and only its node can say whether it was on outside.
        recording = torch.is_grad_enabled() or call.kind == "function"
        if recording and any(tensor.requires_grad for tensor in tensors.values()):
            self.wiring = Wiring(tensors, call.target, call.autocast is not None)
        if call.may_change_inputs:
            self._capture(tensors, {call.target: tensors[call.target]} if call.target else {})
            if self.wiring or not call.target:
                self.witness.hold(tensors)

    def _capture(self, tensors: Named, like: Named) -> None:
        if not self.wanted:
            return
        try:
            self.capture = Capture(self.call, tensors, like, self.observer.copies, self.generators)
        except Unsupported as error:
            self.refusal = str(error)
        except Full:
            pass
        else:
            self.witness.copies = None if self.capture.pieces[0].cut else self.capture.pieces[0].inputs

    def returned(self, tensors: Named, result: Any, node: Any) -> None:
        call, observer = self.call, self.observer
        result = tensors[call.target] if call.target else result
        made = [
            t for t in tree_flatten(result)[0] if isinstance(t, Tensor) and (t.is_floating_point() or t.is_complex())
        ]
        unchanged = all(any(output is tensor for tensor in tensors.values()) for output in made)
        if not made or (unchanged and not call.target and node is None):
            return
        if not all(map(is_plain, made)):
            self.refusal = self.refusal or "it returns a sparse, nested, complex or subclassed tensor"
        self.place = observer.places.here()
        recorded = any(output.requires_grad for output in made) if node is None else bool(node.next_functions)
        differentiable = recorded and self.wiring is not None
        if not (differentiable or observer.started or self.place.module):
            return  # building the model, or loading data
        self.entry = observer.ledger.meet(call.key, lambda: new_entry(call.name, tensors.values(), made, self.place))
        self.use, self.witness.entry, self.witness.place = self.entry.met - 1, self.entry, self.place
        if not all(map(is_plain, (*made, *tensors.values()))):
            self.entry.reason, self.entry.due, self.entry.backward = self.refusal, 0, differentiable
            return
        if call.device.type != "cpu" and any(tensor.is_cpu for tensor in made):
            # A non_blocking copy to the host has not arrived yet. A blocking one behind it waits for both.
            torch.empty(1, device=call.device).cpu()
        outputs = named_tensors(result)
        if differentiable and self.wiring:
            self._listen(self.wiring, outputs, node)
        if not call.may_change_inputs:
            self._capture(tensors, outputs)
            if self.open:
                self.witness.hold(tensors)
        if self.refusal:
            self.entry.reason, self.entry.due, self.capture = self.refusal, 0, None
        if self.capture:
            self.capture.add_outputs(outputs)
            self.capture.choices = choices(result)
            observer.captured.append(self)
        observer.traces.add(self)
        self.witness.follow_values(tensors, outputs, differentiable)

    def _listen(self, wiring: Wiring, outputs: Named, node: Any) -> None:
        self.observer.start()
        entering = self.observer.shielded(self._entering)
        try:
            wiring.listen(outputs, node, entering, self.observer.shielded(self._leaving))
        except Unsupported as error:
            self.refusal, self.entry.backward = str(error), True
        else:
            self.open, self._listener = True, weakref.ref(entering)

    @property
    def awaits_backward(self) -> bool:
        return self.open and not self.parts and self._listener() is not None

    def _entering(self, seeds: dict[str, Tensor | None]) -> None:
        for name, seed in seeds.items():
            if self.open and seed is not None:
                self.entry.backward, self.seeds[name] = True, seed
                if self.capture:
                    self.capture.add_seed(name, seed)

    def _leaving(self, parts: list[tuple[str, Tensor | None]]) -> None:
        if not (self.open and self.wiring and self.seeds):
            return
        for name, part in parts:
            self.parts[name] += 1
            if self.capture:
                self.capture.add_gradient(name, part)
            if part is None:
                self.missing.add(name)
            else:
                self.witness.follow_gradient(self.wiring, self.seeds, name, part)
        if self.parts == self.wiring.parts:
            self.seeds = {}
            self.witness.release()

    def close(self, whole_backward: bool) -> None:
        """Queues the capture. A backward pass for only some tensors leaves other gradients unfinished."""
        capture, entry, ledger = self.capture, self.entry, self.observer.ledger
        self.open, self.capture, self.seeds = False, None, {}
        self.witness.release()
        if capture is None or not ledger.has_room(entry, self.use):
            return
        if self.wiring and not whole_backward:
            capture.keep(
                {name for name, count in self.parts.items() if count == self.wiring.parts[name]} - self.missing
            )
        entry.turn += 1
        flaw = flaw_in(capture, self.observer.trail.scaled)
        if not flaw and entry.backward and not capture.differentiated:
            flaw = "no gradient reached the layer that was copied"
        if flaw:
            entry.reason, entry.due = flaw, max(entry.due - (not self.observer.trail.scaled), 0)
        else:
            ledger.queue(Job(entry, self.place, ledger.step, partial(check, capture, self.observer.settings), self.use))
