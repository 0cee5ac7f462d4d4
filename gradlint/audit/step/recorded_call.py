"""One call on a checked step, from its arguments to its gradients."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradlint.audit.capture.copies import Capture, NoRoom
from gradlint.audit.capture.gradient_hooks import GradientHooks
from gradlint.audit.capture.invocation import Invocation
from gradlint.audit.capture.tensors import is_plain
from gradlint.audit.coverage.call_site import CallSite, Job
from gradlint.audit.judge import check, skip_reason
from gradlint.audit.nan.propagation import CallPropagation
from gradlint.audit.step.context import AuditContext
from gradlint.call.replay import Named, named_tensors
from gradlint.device.generators import GeneratorStates
from gradlint.errors import Unsupported
from gradlint.torch_private import tree_flatten


class RecordedCall:
    """It is made before the call runs, told when the call has returned, and closed after the backward pass.

    Every call is searched for NaN and Inf. Only one that the queue wants is also copied for a check.
    """

    site: CallSite

    def __init__(self, context: AuditContext, call: Invocation, tensors: Named) -> None:
        self.context, self.call = context, call
        self.capture: Capture | None = None
        # This says why the call cannot be checked, and is empty if it can.
        self._obstacle = call.obstacle
        self._wanted = not call.obstacle and context.queue.wants(call.key)
        self._generators = GeneratorStates.now(call.device) if self._wanted else None
        self._propagation = CallPropagation(context.nan_tracker, call, tensors, self._generators)
        self._grad_outputs: Named = {}
        # These count the terms that have arrived of each input's gradient, and name the inputs where one was None.
        self._terms: Counter[str] = Counter()
        self._undefined: set[str] = set()
        self._hooked = False
        # Only the call's autograd nodes hold the callback, so this reference is dead once no gradient can come.
        self._callback: Callable[[], object] = lambda: None
        self._hooks = None
        # Inside a Function's forward autograd is off, and only its node can say whether it was on outside.
        may_have_graph = torch.is_grad_enabled() or call.kind == "function"
        if may_have_graph and any(tensor.requires_grad for tensor in tensors.values()):
            self._hooks = GradientHooks(tensors, call.target, call.autocast is not None)
        if call.may_change_inputs:
            self._copy_inputs(tensors, {call.target: tensors[call.target]} if call.target else {})
            if self._hooks or not call.target:
                self._propagation.keep_inputs(tensors)

    def _copy_inputs(self, tensors: Named, like_outputs: Named) -> None:
        if not self._wanted:
            return
        try:
            self.capture = Capture(self.call, tensors, like_outputs, self.context.copies, self._generators)
        except Unsupported as error:
            self._obstacle = str(error)
        except NoRoom:
            pass  # The site stays due, so a later call is copied.
        else:
            first = self.capture.slices[0]
            self._propagation.input_copies = None if first.axis else first.inputs

    def returned(self, tensors: Named, result: Any, function_node: Any) -> bool:
        """Takes the call's result, and returns whether the call must be closed later."""
        call, context = self.call, self.context
        result = tensors[call.target] if call.target else result
        leaves = tree_flatten(result)[0]
        made = [t for t in leaves if isinstance(t, Tensor) and (t.is_floating_point() or t.is_complex())]
        returns_inputs = all(any(output is tensor for tensor in tensors.values()) for output in made)
        if not made or (returns_inputs and not call.target and function_node is None):
            return False
        if not all(map(is_plain, made)):
            self._obstacle = self._obstacle or "it returns a sparse, nested, complex or subclassed tensor"
        self.location = context.locator.here()
        has_graph = any(t.requires_grad for t in made) if function_node is None else bool(function_node.next_functions)
        differentiable = has_graph and self._hooks is not None
        if not (differentiable or context.training_began or self.location.module):
            return False  # The program is still building its model, or loading data.
        new_site = partial(CallSite.of_call, call.name, tensors.values(), made, self.location)
        self.site, self.use = context.queue.count_use(call.key, new_site)
        self._propagation.site, self._propagation.location = self.site, self.location
        if not all(map(is_plain, (*made, *tensors.values()))):
            self.site.has_backward = differentiable
            self.site.give_up(self._obstacle)
            return False
        if call.device.type != "cpu" and any(tensor.is_cpu for tensor in made):
            # A non_blocking copy to the host has not arrived yet. A blocking one behind it waits for both.
            torch.empty(1, device=call.device).cpu()
        outputs = named_tensors(result)
        if differentiable and self._hooks:
            self._register(self._hooks, outputs, function_node)
        if not call.may_change_inputs:
            self._copy_inputs(tensors, outputs)
            if self._hooked:
                self._propagation.keep_inputs(tensors)
        if self._obstacle:
            self.capture = None
            self.site.give_up(self._obstacle)
        if self.capture:
            self.capture.add_outputs(outputs)
        self._propagation.follow_values(tensors, outputs, differentiable)
        return True

    def _register(self, hooks: GradientHooks, outputs: Named, function_node: Any) -> None:
        self.context.note_training()
        on_grad_outputs = self.context.guarded(self._on_grad_outputs)
        try:
            hooks.register(outputs, function_node, on_grad_outputs, self.context.guarded(self._on_gradients))
        except Unsupported as error:
            self._obstacle, self.site.has_backward = str(error), True
        else:
            self._hooked, self._callback = True, weakref.ref(on_grad_outputs)

    @property
    def has_gradients(self) -> bool:
        return bool(self._terms)

    @property
    def awaits_backward(self) -> bool:
        return self._hooked and not self._terms and self._callback() is not None

    def _on_grad_outputs(self, grad_outputs: dict[str, Tensor | None]) -> None:
        for name, grad_output in grad_outputs.items():
            if self._hooked and grad_output is not None:
                self.site.has_backward, self._grad_outputs[name] = True, grad_output
                if self.capture:
                    self.capture.add_grad_output(name, grad_output)

    def _on_gradients(self, terms: list[tuple[str, Tensor | None]]) -> None:
        if not (self._hooked and self._hooks and self._grad_outputs):
            return
        for name, term in terms:
            self._terms[name] += 1
            if self.capture:
                self.capture.add_gradient(name, term)
            if term is None:
                self._undefined.add(name)
            else:
                self._propagation.follow_gradient(self._hooks, self._grad_outputs, name, term)
        if self._terms == self._hooks.terms:
            self._grad_outputs = {}
            self._propagation.release_inputs()

    def close(self, whole_backward: bool) -> None:
        """Stops recording, and queues a check of the copies if there are any.

        A backward pass that is not whole was for only some tensors, and leaves the gradients of others unfinished.
        """
        capture, site, context = self.capture, self.site, self.context
        self._hooked, self.capture, self._grad_outputs = False, None, {}
        self._propagation.release_inputs()
        if capture is None or not context.queue.accepts(site, self.use):
            return
        if self._hooks and not whole_backward:
            finished = {name for name, count in self._terms.items() if count == self._hooks.terms[name]}
            capture.keep_gradients(finished - self._undefined)
        site.turn += 1
        scaled = context.nan_findings.loss_is_scaled
        reason = skip_reason(capture, scaled)
        if not reason and site.has_backward and not capture.differentiated:
            reason = "no gradient reached the layer that was copied"
        if reason:
            # A scaler may overflow on any number of steps while it finds its scale.
            site.try_again(reason, uses_attempt=not scaled)
        else:
            run_check = partial(check, capture, context.settings)
            context.queue.add(Job(site, self.location, context.queue.step, run_check, self.use))
