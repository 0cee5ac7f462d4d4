"""One call's part in the trail of a NaN or Inf: whether it made one or passed one on, and from what."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gradlint.audit.capture.copies import Capture, Full
from gradlint.audit.capture.gradient_hooks import Wiring
from gradlint.audit.capture.invocation import Invocation
from gradlint.audit.coverage.call_site import Entry
from gradlint.audit.nan.origin import FINITE, INF, NAN, Origin, address, level
from gradlint.call.replay import Named
from gradlint.call.source_location import Place
from gradlint.errors import Unsupported
from gradlint.torch_private import tree_flatten, version

if TYPE_CHECKING:
    from gradlint.audit.capture.recorder import Observer


class Witness:
    """Made before the call. Its `entry` and `place` are set once the call has returned."""

    entry: Entry
    place: Place

    def __init__(self, observer: Observer, call: Invocation, tensors: Named, generators: list[Tensor] | None) -> None:
        self.observer, self.call, self._generators = observer, call, generators
        self._target_level = level(tensors[call.target]) if call.target and not call.obstacle else FINITE
        # Host copies of its inputs where a check made them, or else the inputs themselves and their versions.
        self.copies: Named | None = None
        self._held: dict[str, tuple[Tensor, int]] = {}
        # The origin of a NaN or Inf in its result.
        self._tainted: Origin | None = None

    def hold(self, tensors: Named) -> None:
        if self.call.obstacle:
            return
        with suppress(Full):
            size = sum(t.numel() * t.element_size() for t in tensors.values() if not isinstance(t, torch.nn.Parameter))
            self.observer.held.lend(self, size)
            kept = {n: t.detach().clone() if n == self.call.target else t.detach() for n, t in tensors.items()}
            self._held = {name: (tensor, version(tensor)) for name, tensor in kept.items()}

    def release(self) -> None:
        self.copies, self._held = None, {}

    def _kept_inputs(self) -> Named | None:
        if self.copies:
            return self.copies
        # FSDP frees a weight's memory under the tensor.
        held = self._held.values()
        intact = all(version(t) == then and (t.untyped_storage().nbytes() or not t.numel()) for t, then in held)
        return {name: tensor for name, (tensor, _) in self._held.items()} if held and intact else None

    def _origin(self, what: str, found: int, given: int, inputs: Named | None, like: Named) -> Origin:
        origin = Origin(self.entry, self.place, self.observer.ledger.step, what, found, given, None)
        if inputs is not None and given != NAN and not self.call.obstacle:
            with suppress(Full, Unsupported):
                origin.capture = Capture(self.call, inputs, like, self.observer.copies, self._generators)
        return origin

    def follow_values(self, tensors: Named, outputs: Named, differentiable: bool) -> None:
        trail, target = self.observer.trail, self.call.target
        addresses = {address(tensor) for tensor in tensors.values()}
        fresh = {name: t for name, t in outputs.items() if target or address(t) not in addresses}
        found = max(map(level, fresh.values()), default=FINITE)
        origin = None
        if found:
            levels = {name: self._target_level if name == target else level(t) for name, t in tensors.items()}
            # A mask is filled with an Inf that the program wrote out.
            constants = [x for x in tree_flatten(self.call.given)[0] if type(x) is float and not math.isfinite(x)]
            given = max(*levels.values(), *(NAN if math.isnan(x) else INF for x in constants), FINITE)
            origin = trail.of_values(tensors[name] for name in levels if levels[name])
            if origin is None and (found > given or NAN in levels.values()):
                inputs = self._kept_inputs() if self.call.may_change_inputs else tensors
                origin = self._origin("its result", found, given, inputs, outputs)
                if origin.capture:
                    origin.capture.add_outputs(outputs)
            trail.values |= {address(tensor): origin for tensor in fresh.values()}
        self._tainted = origin
        if fresh and differentiable:
            trail.last_value = origin
            if origin and any(tensor.numel() == 1 and level(tensor) for tensor in fresh.values()):
                trail.report(origin)

    def follow_gradient(self, wiring: Wiring, seeds: Named, name: str, part: Tensor) -> None:
        trail = self.observer.trail
        if not (found := level(part)):
            return
        if poisoned := [label for label, seed in seeds.items() if level(seed)]:
            origins = (trail.gradients.get(wiring.outputs[label].edge) for label in poisoned)
            origin = next(filter(None, origins), trail.last_gradient)
        elif not (origin := self._tainted):
            inputs = self._kept_inputs()
            given = max(map(level, (inputs or {}).values()), default=FINITE)
            origin = self._origin(f"the gradient of {name}", found, given, inputs, seeds)
            if origin.capture:
                for label, seed in seeds.items():
                    origin.capture.add_seed(label, seed)
                origin.capture.add_gradient(name, part)
        if origin:
            edge = wiring.inputs[name].edge
            trail.last_gradient = trail.gradients.setdefault(edge, origin)
            if edge[0] is None:
                trail.reached_weight(origin)
