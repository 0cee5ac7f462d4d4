"""Follows each NaN and Inf through the calls of a checked step, to tell the call that made it from those after it."""

from __future__ import annotations

import math
from contextlib import suppress

import torch
from torch import Tensor

from gradlint.audit.capture.copies import Capture, MemoryLimit, NoRoom
from gradlint.audit.capture.gradient_hooks import Edge, GradientHooks
from gradlint.audit.capture.invocation import Invocation
from gradlint.audit.capture.tensors import NonFinite, has_memory, nonfinite_kind
from gradlint.audit.coverage.call_site import CallSite
from gradlint.audit.nan.advice import DATA_ADVICE, weight_advice
from gradlint.audit.nan.batch import bad_samples
from gradlint.audit.nan.findings import NanFindings
from gradlint.audit.nan.origin import Origin
from gradlint.audit.nan.readings import sample_norms
from gradlint.call.replay import Named
from gradlint.call.source_location import Location
from gradlint.call.tensors import address
from gradlint.device.backends import backend_of
from gradlint.device.generators import GeneratorStates
from gradlint.errors import Unsupported
from gradlint.torch_private import has_saved_tensor_hooks, tree_flatten, version


class NanTracker:
    """Knows the origin of each tensor that is not finite, for one forward and backward pass."""

    def __init__(self, findings: NanFindings, copies: MemoryLimit) -> None:
        self.findings, self.copies = findings, copies
        # This limits the inputs that stay alive on their device in case their call makes a NaN in the backward pass.
        self.activations = MemoryLimit(0)
        # Values are known by the address of their storage. A mask, whose Inf is meant, has None.
        self.values: dict[int, Origin | None] = {}
        self.gradients: dict[Edge, Origin] = {}
        # These belong to the latest result that requires a gradient, and to the latest gradient that was not finite.
        self.last_value: Origin | None = None
        self.last_gradient: Origin | None = None

    def end_pass(self) -> None:
        self.values, self.gradients, self.last_value, self.last_gradient = {}, {}, None, None


class CallPropagation:
    """Finds out whether one call made a NaN or Inf, or only passed one on.

    It must be made before the call. Its `site` and `location` are set once the call has returned.
    """

    site: CallSite
    location: Location

    def __init__(
        self, tracker: NanTracker, call: Invocation, tensors: Named, generators: GeneratorStates | None
    ) -> None:
        self.tracker, self.call, self._generators = tracker, call, generators
        target = tensors[call.target] if call.target and not call.obstacle else None
        # On a lazy device each read compiles and runs all that came before, so only a step that `--at` names has them.
        self._is_followed = tracker.findings.queue.every_use or not backend_of(call.device).is_lazy
        # A test may make a NaN on purpose. One that a kernel is to blame for fails that call's own check.
        self._is_followed &= not tracker.findings.settings.is_test
        self._target_before = nonfinite_kind(target if self._is_followed else None)
        # The inputs are known from host copies if a check made some, or else from the tensors and their versions.
        self.input_copies: Named | None = None
        self._inputs: dict[str, tuple[Tensor, int]] = {}
        self._result_origin: Origin | None = None

    def keep_inputs(self, tensors: Named) -> None:
        """Keeps the inputs alive until `release_inputs`, if there is room for them."""
        if self.call.obstacle:
            return
        with suppress(NoRoom):
            size = sum(t.numel() * t.element_size() for t in tensors.values() if not isinstance(t, torch.nn.Parameter))
            self.tracker.activations.reserve(self, size)
            kept = {n: t.detach().clone() if n == self.call.target else t.detach() for n, t in tensors.items()}
            self._inputs = {name: (tensor, version(tensor)) for name, tensor in kept.items()}

    def release_inputs(self) -> None:
        self.input_copies, self._inputs = None, {}

    def kept_inputs(self) -> Named | None:
        if self.input_copies:
            return self.input_copies
        for tensor, kept_version in self._inputs.values():
            if version(tensor) != kept_version or not has_memory(tensor):
                return None
        return {name: tensor for name, (tensor, _) in self._inputs.items()} or None

    def _new_origin(self, tensor: str, made: NonFinite, given: NonFinite, inputs: Named | None, like: Named) -> Origin:
        origin = Origin(self.site, self.location, self.tracker.findings.queue.step, tensor, made, given)
        if inputs is not None and given != NonFinite.NAN and not self.call.obstacle:
            with suppress(NoRoom, Unsupported):
                origin.capture = Capture(self.call, inputs, like, self.tracker.copies, self._generators)
        return origin

    def _origin_of_result(self, tensors: Named, outputs: Named, made: NonFinite) -> Origin | None:
        """Returns an input's origin, or else this call. A mask has none, since it is built from an Inf on purpose."""
        kinds = {n: self._target_before if n == self.call.target else nonfinite_kind(t) for n, t in tensors.items()}
        for name, kind in kinds.items():
            if kind and (inherited := self.tracker.values.get(address(tensors[name]))):
                return inherited
        literals = [x for x in tree_flatten(self.call.given)[0] if type(x) is float and not math.isfinite(x)]
        given = max([*kinds.values(), *(NonFinite.NAN if math.isnan(x) else NonFinite.INF for x in literals)])
        if made <= given and NonFinite.NAN not in kinds.values():
            return None
        inputs = self.kept_inputs() if self.call.may_change_inputs else tensors
        origin = self._new_origin("its result", made, given, inputs, outputs)
        if origin.capture:
            origin.capture.add_outputs(outputs)
        if carrier := next((name for name, kind in kinds.items() if kind == NonFinite.NAN), None):
            origin.carrier, origin.advice = self._carrier(carrier, tensors[carrier])
        return origin

    def _carrier(self, name: str, tensor: Tensor) -> tuple[str, str]:
        """Describes an input that holds a NaN which no recorded call made, and says what to do about it."""
        if isinstance(tensor, torch.nn.Parameter):
            findings = self.tracker.findings
            return f"with {findings.weights.name(tensor)}", weight_advice(tensor, findings.queue.step)
        if tensor.is_sparse or name == self.call.target:
            return f"with the data, in its argument `{name}`", DATA_ADVICE
        return f"with the data: its argument `{name}` has {bad_samples(sample_norms(tensor))}", DATA_ADVICE

    def follow_values(self, tensors: Named, outputs: Named, differentiable: bool) -> None:
        self.tracker.findings.graphs.has_seen_hooks |= differentiable and has_saved_tensor_hooks()
        if not self._is_followed:
            return
        input_addresses = set(map(address, tensors.values()))
        written = [t for t in outputs.values() if self.call.target or address(t) not in input_addresses]
        if made := max(map(nonfinite_kind, written), default=NonFinite.NONE):
            self._result_origin = self._origin_of_result(tensors, outputs, made)
            self.tracker.values |= dict.fromkeys(map(address, written), self._result_origin)
        if written and differentiable:
            self.tracker.last_value = self._result_origin
            # Any single number that requires a gradient is taken for a loss.
            if self._result_origin and any(tensor.numel() == 1 and nonfinite_kind(tensor) for tensor in written):
                self.tracker.findings.reached_loss(self._result_origin)

    def follow_gradient(self, hooks: GradientHooks, grad_outputs: Named, name: str, term: Tensor) -> None:
        """Looks at one term of the gradient of the input `name`."""
        tracker = self.tracker
        if not (self._is_followed and (made := nonfinite_kind(term))):
            return
        if bad_outputs := [output for output, grad_output in grad_outputs.items() if nonfinite_kind(grad_output)]:
            origins = (tracker.gradients.get(hooks.outputs[output].edge) for output in bad_outputs)
            origin = next(filter(None, origins), tracker.last_gradient)
        elif not (origin := self._result_origin):
            inputs = self.kept_inputs()
            given = max(map(nonfinite_kind, (inputs or {}).values()), default=NonFinite.NONE)
            origin = self._new_origin(f"the gradient of {name}", made, given, inputs, grad_outputs)
            if origin.capture:
                for output, grad_output in grad_outputs.items():
                    origin.capture.add_grad_output(output, grad_output)
                origin.capture.add_gradient(name, term)
        if origin:
            edge = hooks.inputs[name].edge
            tracker.last_gradient = tracker.gradients.setdefault(edge, origin)
            if edge[0] is None:  # The input is a leaf.
                tracker.findings.reached_gradient(origin)
