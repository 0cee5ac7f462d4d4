"""One call on a checked step, from its arguments to its gradients."""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradlint.audit.capture import Capture, Full, choices, generator_states
from gradlint.audit.checks import check, flaw_in
from gradlint.audit.invocation import Invocation, is_plain
from gradlint.audit.ledger import Entry, Job, new_entry
from gradlint.audit.nonfinite import FINITE, INF, NAN, Origin, address, level
from gradlint.audit.wiring import Wiring
from gradlint.errors import Unsupported
from gradlint.torch_private import tree_flatten, version
from gradlint.workload.execute import Named, named_tensors

if TYPE_CHECKING:
    from gradlint.audit.observer import Observer


class Trace:
    """Every call is watched for NaN. Only one whose turn it is has a capture."""

    entry: Entry

    def __init__(self, observer: Observer, call: Invocation, tensors: Named) -> None:
        self.observer, self.call = observer, call
        self.capture: Capture | None = None
        self.wanted = not call.obstacle and observer.ledger.wants(call.key)
        self.generators = generator_states(call.device) if self.wanted else None
        self.refusal = call.obstacle
        # Its inputs and their versions, for the case that a NaN must be explained later.
        self.held: dict[str, tuple[Tensor, int]] | None = None
        self.seeds: Named = {}
        self.parts: Counter[str] = Counter()
        self.missing: set[str] = set()
        self.open = False
        # Only its autograd nodes hold the listener, so this is dead once no gradient can come.
        self._listener: Callable[[], object] = lambda: None
        # The origin of a NaN or Inf in its result.
        self.tainted: Origin | None = None
        self.wiring = None
        # Inside a Function's forward autograd is off, and only its node can say whether it was on outside.
        recording = torch.is_grad_enabled() or call.kind == "function"
        if recording and any(tensor.requires_grad for tensor in tensors.values()):
            self.wiring = Wiring(tensors, call.target, call.autocast is not None)
        self.target_level = level(tensors[call.target]) if call.target and not call.obstacle else FINITE
        if call.target or call.kind != "torch":  # it may change its inputs
            self._capture(tensors, {call.target: tensors[call.target]} if call.target else {})
            self._hold(tensors)

    def _capture(self, tensors: Named, like: Named) -> None:
        try:
            self.capture = Capture(self.call, tensors, like, self.observer.copies) if self.wanted else None
        except Unsupported as error:
            self.refusal = str(error)
        except Full:
            pass
        if self.capture:
            self.capture.generators = self.generators

    def _hold(self, tensors: Named) -> None:
        if self.call.obstacle or (self.call.target and not self.wiring):
            return
        with suppress(Full):
            size = sum(t.numel() * t.element_size() for t in tensors.values() if not isinstance(t, torch.nn.Parameter))
            self.observer.held.lend(self, size)
            kept = {n: t.detach().clone() if n == self.call.target else t.detach() for n, t in tensors.items()}
            self.held = {name: (tensor, version(tensor)) for name, tensor in kept.items()}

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
        if not all(map(is_plain, (*made, *tensors.values()))):
            self.entry.reason, self.entry.due, self.entry.backward = self.refusal, 0, differentiable
            return
        outputs = named_tensors(result)
        if differentiable and self.wiring:
            observer.start()
            try:
                entering = observer.shielded(self._entering)
                self.wiring.listen(outputs, node, entering, observer.shielded(self._leaving))
                self.open, self._listener = True, weakref.ref(entering)
            except Unsupported as error:
                self.refusal, self.entry.backward = str(error), True
        if not call.target and call.kind == "torch":
            self._capture(tensors, outputs)
            if self.open:
                self._hold(tensors)
        if self.refusal:
            self.entry.reason, self.entry.due, self.capture = self.refusal, 0, None
        if self.capture:
            self.capture.add_outputs(outputs)
            self.capture.choices = choices(result)
            observer.captured.append(self)
        observer.traces.add(self)
        self._follow_values(tensors, outputs, differentiable)

    @property
    def awaits_backward(self) -> bool:
        return self.open and not self.parts and self._listener() is not None

    def _kept_inputs(self) -> Named | None:
        if self.capture and not self.capture.pieces[0].cut:
            return self.capture.pieces[0].inputs
        held = self.held or {}
        # FSDP frees a weight's memory under the tensor.
        intact = all(
            version(t) == then and (t.untyped_storage().nbytes() or not t.numel()) for t, then in held.values()
        )
        return {name: tensor for name, (tensor, _) in held.items()} if held and intact else None

    def _origin(self, what: str, found: int, given: int, inputs: Named | None, like: Named) -> Origin:
        origin = Origin(self.entry, self.place, self.observer.ledger.step, what, found, given, None)
        if inputs is not None and given != NAN and not self.call.obstacle:
            with suppress(Full, Unsupported):
                origin.capture = Capture(self.call, inputs, like, self.observer.copies)
                origin.capture.generators = self.generators
        return origin

    def _follow_values(self, tensors: Named, outputs: Named, differentiable: bool) -> None:
        trail, target = self.observer.trail, self.call.target
        addresses = {address(tensor) for tensor in tensors.values()}
        fresh = {name: t for name, t in outputs.items() if target or address(t) not in addresses}
        found = max(map(level, fresh.values()), default=FINITE)
        origin = None
        if found:
            levels = {name: self.target_level if name == target else level(t) for name, t in tensors.items()}
            # A mask is filled with an Inf that the program wrote out.
            constants = [x for x in tree_flatten(self.call.given)[0] if type(x) is float and not math.isfinite(x)]
            given = max(*levels.values(), *(NAN if math.isnan(x) else INF for x in constants), FINITE)
            origin = trail.of_values(tensors[name] for name in levels if levels[name])
            if origin is None and (found > given or NAN in levels.values()):
                changed = target or self.call.kind != "torch"
                origin = self._origin("its result", found, given, self._kept_inputs() if changed else tensors, outputs)
                if origin.capture:
                    origin.capture.add_outputs(outputs)
            trail.values |= {address(tensor): origin for tensor in fresh.values()}
        self.tainted = origin
        if fresh and differentiable:
            trail.last_value = origin
            if origin and any(tensor.numel() == 1 and level(tensor) for tensor in fresh.values()):
                trail.report(origin)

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
            if part is None:
                self.missing.add(name)
            if self.capture:
                self.capture.add_gradient(name, part)
            if part is not None and (found := level(part)):
                self._follow_gradient(self.wiring, name, part, found)
        if self.parts == self.wiring.parts:
            self.seeds, self.held = {}, None

    def _follow_gradient(self, wiring: Wiring, name: str, part: Tensor, found: int) -> None:
        trail = self.observer.trail
        if poisoned := [label for label, seed in self.seeds.items() if level(seed)]:
            origins = (trail.gradients.get(wiring.outputs[label].edge) for label in poisoned)
            origin = next(filter(None, origins), trail.last_gradient)
        elif not (origin := self.tainted):
            inputs = self._kept_inputs()
            given = max(map(level, (inputs or {}).values()), default=FINITE)
            origin = self._origin(f"the gradient of {name}", found, given, inputs, self.seeds)
            if origin.capture:
                for label, seed in self.seeds.items():
                    origin.capture.add_seed(label, seed)
                origin.capture.add_gradient(name, part)
        if origin:
            edge = wiring.inputs[name].edge
            trail.last_gradient = trail.gradients.setdefault(edge, origin)
            if edge[0] is None:
                trail.reached_weight(origin)

    def close(self, whole_backward: bool) -> None:
        """Queues the capture. A backward pass for only some tensors leaves other gradients unfinished."""
        capture, entry = self.capture, self.entry
        self.open, self.capture, self.held, self.seeds = False, None, None, {}
        if capture is None or entry.taken:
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
            ledger, settings = self.observer.ledger, self.observer.settings
            entry.taken = True
            ledger.jobs.append(Job(entry, self.place, ledger.step, partial(check, capture, settings)))
