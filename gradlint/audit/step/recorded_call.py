"""One call on a checked step, from its arguments to its gradients."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradlint.audit import judge, opaque
from gradlint.audit.capture.copies import Capture, NoRoom
from gradlint.audit.capture.gradient_hooks import GradientHooks
from gradlint.audit.capture.invocation import Invocation
from gradlint.audit.capture.tensors import is_partial, is_plain, plain
from gradlint.audit.coverage.call_site import CallSite, Job
from gradlint.audit.coverage.weights import PLACE
from gradlint.audit.large import route
from gradlint.audit.nan.propagation import CallPropagation
from gradlint.audit.step.context import AuditContext
from gradlint.audit.step.second_order_pass import SecondOrderPass
from gradlint.call.replay import Named, tensors_in
from gradlint.device.generators import GeneratorStates
from gradlint.errors import Unsupported
from gradlint.torch_private import current_node, is_batched, tree_flatten


def _plain(tensors: Named) -> Named:
    return {name: plain(tensor) for name, tensor in tensors.items()}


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
        values = _plain(tensors)
        self._propagation = CallPropagation(context.nan_tracker, call, values, self._generators)
        # This is that of its site, once it has one.
        self.place: Hashable = None
        # An earlier backward pass, for only some of its inputs, has had its check.
        self._had_pass = False
        self._grad_outputs: Named = {}
        # These count the terms that have arrived of each input's gradient, and name the inputs where one was None.
        self._terms: Counter[str] = Counter()
        self._undefined: set[str] = set()
        self._hooked = self._lacked_room = False
        # Only the call's autograd nodes hold the callback, so this reference is dead once no gradient can come.
        self._callback: Callable[[], object] = lambda: None
        self._hooks = None
        self._second_order: SecondOrderPass | None = None
        # Inside a Function's forward autograd is off, and only its node can say whether it was on outside.
        may_have_graph = torch.is_grad_enabled() or call.kind == "function"
        if may_have_graph and any(tensor.requires_grad for tensor in tensors.values()):
            self._hooks = GradientHooks(tensors, call.target, call.autocast is not None)
        if call.may_change_inputs:
            self._copy_inputs(values, {"output": values[call.target]} if call.target else {})
            if self._hooks or not call.target:
                self._propagation.keep_inputs(values)

    def _copy_inputs(self, tensors: Named, like_outputs: Named) -> None:
        if not self._wanted:
            return
        arguments = (self.call, tensors, like_outputs, self.context.copies, self._generators)
        site = self.context.queue.sites.get(self.call.key)
        try:
            if opaque.is_opaque(self.call):
                self.capture = opaque.OpaqueCapture(*arguments)
            else:
                self.capture = route.capture_for(*arguments, site.shares.next if site else 0)
        except Unsupported as error:
            self._obstacle = str(error)
        except NoRoom:
            self._lacked_room = True  # The site stays due, so a later call is copied.
        else:
            self._propagation.input_copies = self.capture.inputs if self.capture.is_whole else None

    def returned(self, tensors: Named, result: Any, function_node: Any) -> bool:
        """Takes the call's result, and returns whether the call must be closed later."""
        call, context = self.call, self.context
        result = tensors[call.target] if call.target else result
        leaves = tree_flatten(result)[0]
        made = [t for t in leaves if isinstance(t, Tensor) and (t.is_floating_point() or t.is_complex())]
        returns_inputs = all(any(output is tensor for tensor in tensors.values()) for output in made)
        if not made or (returns_inputs and not call.target and function_node is None):
            return False
        values, made_values = _plain(tensors), list(map(plain, made))
        if not all(map(is_plain, made_values)):
            self._obstacle = self._obstacle or "it returns a sparse, nested or subclassed tensor"
        call.gives_partial_sum = any(map(is_partial, made))
        self.location = context.locator.here()
        has_graph = any(t.requires_grad for t in made) if function_node is None else bool(function_node.next_functions)
        differentiable = has_graph and self._hooks is not None
        if not (differentiable or context.training_began or self.location.module):
            return False  # The program is still building its model, or loading data.
        new_site = partial(CallSite.of_call, call.name, tensors.values(), made, self.location)
        is_new = call.key not in context.queue.sites
        self.site, self.use = context.queue.count_use(call.key, new_site)
        self.place = self.site.place
        if function_node is not None:
            function_node.metadata[PLACE] = self.place
        if current_node() is not None:
            for weight in (t for t in tensors.values() if isinstance(t, torch.nn.Parameter) and t.requires_grad):
                context.queue.weight_paths.note_hidden(weight)
        if is_new and not context.queue.admit(self.site, differentiable):
            self._wanted, self.capture = False, None
        self._propagation.site, self._propagation.location = self.site, self.location
        if not all(map(is_plain, (*made_values, *values.values()))):
            self.site.has_backward = differentiable
            self.site.give_up(self._obstacle)
            return False
        if call.device.type != "cpu" and any(tensor.is_cpu for tensor in made):
            # A non_blocking copy to the host has not arrived yet. A blocking one behind it waits for both.
            torch.empty(1, device=call.device).cpu()
        outputs = _plain(tensors_in(result))
        if differentiable and self._hooks:
            self._register(self._hooks, tensors_in(result), function_node)
        if not call.may_change_inputs:
            self._copy_inputs(values, outputs)
            if self._hooked:
                self._propagation.keep_inputs(values)
        self.site.lacked_room |= self._lacked_room
        if self._obstacle:
            self.capture = None
            self.site.give_up(self._obstacle)
        if self.capture:
            self.capture.add_outputs(outputs)
            if not self._hooked:
                self.capture.release_live_tensors()
        self._propagation.follow_values(values, outputs, differentiable)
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
        if self._hooked and any(map(is_batched, grad_outputs.values())):
            self._hooked, self.capture, self.site.has_backward = False, None, True
            self.site.give_up("its backward pass ran under vmap, on a batch of gradients")
        for name, grad_output in grad_outputs.items():
            if self._hooked and grad_output is not None:
                self.site.has_backward, self._grad_outputs[name] = True, plain(grad_output)
                if self.capture:
                    self.capture.note_backward()
                    self.capture.add_grad_output(name, self._grad_outputs[name])

    def _on_gradients(self, terms: list[tuple[str, Tensor | None]]) -> None:
        if not (self._hooked and self._hooks and self._grad_outputs):
            return
        if torch.is_grad_enabled():
            self._second_order = self._second_order or SecondOrderPass(self.context, self.call, self.site)
            self._second_order.mark([term for _, term in terms])
        for name, given in terms:
            term = None if given is None else plain(given)
            self._terms[name] += 1
            if self.capture:
                self.capture.add_gradient(name, term)
            if term is None:
                self._undefined.add(name)
            else:
                self.site.gradients.add(name)
                self._propagation.follow_gradient(self._hooks, self._grad_outputs, name, term)
        if self._terms == self._hooks.terms and not (self._undefined or self._second_order):
            self._grad_outputs = {}
            self._propagation.release_inputs()
            if self.capture:
                self.capture.release_live_tensors()

    def end_pass(self, whole_backward: bool) -> None:
        """Closes the record after a backward pass, unless that pass left out inputs, which a later one may be for.

        Once a pass has made a graph, later gradients also enter the call's nodes from the side, and cannot be judged.
        """
        if self._second_order and self._hooked:
            names = [name for name in self._terms if name not in self._undefined]
            inputs = self._propagation.kept_inputs()
            self._second_order.queue_check(inputs, self._grad_outputs, names, self._generators)
        is_complete = whole_backward or (self._hooks and self._terms == self._hooks.terms and not self._undefined)
        if is_complete or self._second_order:
            self.close(whole_backward)
            return
        capture = self.capture
        if capture:
            self.capture = capture.for_another_pass()
            self._queue_check(capture, whole_backward)
        self._terms, self._undefined, self._grad_outputs = Counter(), set(), {}
        self._had_pass = True

    def close(self, whole_backward: bool) -> None:
        """Stops recording, and queues a check of the copies if there are any.

        A backward pass that is not whole was for only some tensors, and leaves the gradients of others unfinished.
        """
        capture = self.capture
        self._hooked, self.capture, self._grad_outputs = False, None, {}
        self._propagation.release_inputs()
        if capture and (capture.differentiated or not self._had_pass):
            self._queue_check(capture, whole_backward)

    def _queue_check(self, capture: Capture, whole_backward: bool) -> None:
        site, context = self.site, self.context
        capture.release_live_tensors()
        if not (self._had_pass or context.queue.accepts(site, self.use)):
            return
        if self._hooks and not whole_backward:
            finished = {name for name, count in self._terms.items() if count == self._hooks.terms[name]}
            capture.keep_gradients(finished - self._undefined)
        gradients = frozenset(capture.differentiated)
        if gradients and gradients <= site.judged_gradients < site.gradients:
            return  # Another use may have the gradients that are still wanted.
        site.turn += 1
        scaled = context.nan_findings.loss_is_scaled
        reason = judge.skip_reason(capture, scaled, site.is_last_attempt)
        if not reason and site.has_backward and not gradients:
            reason = "no gradient reached the layer that was copied"
        if reason:
            # A scaler may overflow on any number of steps while it finds its scale.
            site.try_again(reason, uses_attempt=not scaled)
            return
        capture.is_disturbed = bool(gradients and context.rules.measured.saved_tensors.changes)
        site.shares.note_copy(capture.share, capture.shares)
        check = opaque.check if opaque.is_opaque(self.call) else judge.check
        run_check = partial(capture.as_it_ran, check, context.settings)
        job = Job(
            site, self.location, context.queue.step, run_check, self.use, share=capture.share, gradients=gradients
        )
        if isinstance(capture, opaque.OpaqueCapture) and capture.is_live:
            job.run()
        else:
            context.queue.add(job)
