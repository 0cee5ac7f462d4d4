"""Records each call of a checked step, and closes the records after each backward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakSet

import torch

from gradlint.audit.capture.invocation import Invocation
from gradlint.audit.coverage.call_site import IGNORED
from gradlint.audit.coverage.unseen_nodes import grad_fns, mark_recorded
from gradlint.audit.dataflow.events import Op
from gradlint.audit.nan.outline import Place, mark_nodes
from gradlint.audit.step.context import AuditContext
from gradlint.audit.step.dual_call import Describe, DualCall, list_nested
from gradlint.audit.step.new_shapes import NewShapes
from gradlint.audit.step.recorded_call import RecordedCall
from gradlint.call.replay import Named
from gradlint.torch_private import (
    is_plain_forward_mode,
    is_transforming,
    next_sequence_number,
    sequence_number,
    tree_flatten,
)

T = TypeVar("T")
# A call that is running has its record and its input tensors.
Running = tuple[RecordedCall, Named]
# This is the name of a function, with its positional and keyword arguments.
FunctionCall = tuple[str, Any, Any]

# This many bytes of activations are kept alive on their device until the backward pass, to explain a NaN.
ACTIVATION_BYTES = 256 << 20
# Recording stops for the rest of a step after so many calls before one backward pass, or after so many passes. The
# first number keeps a recorded graph under `replay.MOST_NODES`.
MOST_CALLS, MOST_PASSES = 15_000, 8
# A test is recorded until so many passes in a row have brought no new distinct call, and for so many passes in all.
IDLE_TEST_PASSES, MOST_TEST_PASSES = 32, 512
# After every so many calls of a test, the copies that no backward pass can reach any more are dropped.
_PRUNE_EVERY = 64


def _mark_nodes(results: list[Any], input_nodes: set[Any], first_number: int, record: RecordedCall) -> list[Any]:
    numbers = range(first_number, next_sequence_number())
    nodes = [node for node in grad_fns(tree_flatten(results)[0]) if sequence_number(node) in numbers]
    return mark_recorded(nodes, input_nodes, numbers, record.place)


class Recorder:
    def __init__(self, context: AuditContext) -> None:
        self.context, self.queue = context, context.queue
        self.unseen_nodes = context.unseen_nodes
        # A record lives as long as the autograd nodes that it has hooked, unless it has copies.
        self._records: WeakSet[RecordedCall] = WeakSet()
        self.with_copies: list[RecordedCall] = []
        self._carried_over: WeakSet[RecordedCall] = WeakSet()
        self._calls = self.passes = 0
        self.new_shapes = NewShapes()
        self._most_passes, self._known_sites = IDLE_TEST_PASSES if context.settings.is_test else MOST_PASSES, 0

    def begin_step(self, keep_activations: bool) -> None:
        """`keep_activations` is for a step on which a NaN is expected, so that explaining it is worth more memory."""
        most = self.context.settings.half_memory
        self.context.nan_tracker.activations.limit = most if keep_activations else min(ACTIVATION_BYTES, most)
        self._calls = self.passes = 0
        self.unseen_nodes.begin_step()
        self.queue.advice = f"run again with --at {self.queue.step}"

    @property
    def over_limit(self) -> bool:
        return self._calls > MOST_CALLS or self.passes >= self._most_passes

    def _new_record(self, describe: Callable[[], Invocation]) -> Running | None:
        call = describe()
        tensors = call.take_tensors()
        for shape in call.shapes.values():
            self.new_shapes.note(shape)
        if not any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors.values()):
            return None
        if self.context.settings.is_test:
            if self._calls % _PRUNE_EVERY == 0:
                self.with_copies = [r for r in self.with_copies if r.awaits_backward or r.has_gradients]
            if not (call.trainable and (torch.is_grad_enabled() or call.kind == "function")):
                return None
        self.context.note_device(call.device)
        if self.context.meets_graph_capture():
            return None
        if call.name in self.context.settings.ignore:
            call.obstacle = IGNORED
        return RecordedCall(self.context, call, tensors), tensors

    def before_call(self, describe: Callable[[], Invocation]) -> Running | None:
        """Starts to record the call that `describe()` gives, or returns None if it is not to be recorded."""
        if self.over_limit or is_transforming():
            return None
        self._calls += 1
        return self.context.guarded(self._new_record)(describe)

    def after_function(self, running: Running | None, result: Any, function_node: Any) -> None:
        """Takes the result of a custom Function with its autograd node, which its outputs do not have yet."""
        if running is None:
            return
        self._returned(running, result, function_node)
        self.context.guarded(self._tell_rules)(running, None, result, [function_node], function_node)

    def _tell_rules(
        self, running: Running, given: FunctionCall | None, result: Any, nodes: list[Any], function_node: Any = None
    ) -> None:
        record, tensors = running
        call = record.call
        if record.place:
            mark_nodes(nodes, Place(record.site.op, record.site.dtype, record.location))
        name, args, kwargs = given or (call.name, tuple(tensors.values()), {})
        op = Op(name, args, kwargs, result)
        op.call, op.tensors, op.nodes, op.function_node = call, tensors, nodes, function_node
        self._announce(op)

    def _announce(self, op: Op) -> None:
        self.context.rules.after_op(op)
        self.context.tracer.after_op(op)

    def note_unrecorded(self, given: FunctionCall, result: Any) -> None:
        """Tells the step rules of a call that has no gradient to judge, such as `detach`, `item` or one on integers."""
        if not (self.over_limit or is_transforming()):
            self.context.guarded(lambda: self._announce(Op(*given, result)))()

    def _returned(self, running: Running, result: Any, function_node: Any = None) -> None:
        record, tensors = running
        if self.context.guarded(record.returned)(tensors, result, function_node):
            self._records.add(record)
            if record.capture:
                self.with_copies.append(record)

    def record(self, describe: Callable[[], Invocation], run: Callable[[], T], given: FunctionCall | None = None) -> T:
        """Returns `run()`, and records it as the call that `describe()` gives. `given` is for a torch function."""
        first_number, running = next_sequence_number(), self.before_call(describe)
        if running is None:
            result = run()
            if given:
                self.note_unrecorded(given, result)
            return result
        inputs = running[1].values()
        input_nodes = self.context.guarded(grad_fns)(inputs) or set()
        result = run()
        self._returned(running, result)
        # The inputs count as results, since a call may change them in place.
        nodes = self.context.guarded(_mark_nodes)([result, *inputs], input_nodes, first_number, running[0])
        self.context.guarded(self._tell_rules)(running, given, result, nodes or [])
        return result

    def before_dual_call(self, describe: Describe, args: Any, kwargs: Any) -> DualCall | None:
        """Starts to record a call whose arguments carry tangents."""
        if self.over_limit or self.context.meets_graph_capture():
            self.queue.list_unchecked("forward mode", self.queue.advice, has_backward=True)
        elif not is_plain_forward_mode():
            list_nested(self.context)
        else:
            self._calls += 1
            return self.context.guarded(DualCall)(self.context, describe, args, kwargs)
        return None

    def record_dual(self, describe: Describe, args: Any, kwargs: Any, run: Callable[[], T]) -> T:
        """Returns `run()`, and records it as the call that `describe` makes of these arguments."""
        record = self.before_dual_call(describe, args, kwargs)
        result = run()
        if record:
            self.context.guarded(record.returned)(args[0] if record.call.target and args else result)
        return result

    def after_backward(self, whole_backward: bool) -> None:
        self.passes += 1
        if self.context.settings.is_test and len(self.queue.sites) > self._known_sites:
            self._known_sites = len(self.queue.sites)
            self._most_passes = min(self.passes + IDLE_TEST_PASSES, MOST_TEST_PASSES)
        if self.over_limit:
            whose = "test" if self.context.settings.is_test else "step"
            limit = f"only {self._most_passes} backward passes of a {whose} are watched"
            self.queue.advice = f"{limit}, {MOST_CALLS:,} calls each"
        else:
            self._calls = 0
        for record in [record for record in self._records if record.has_gradients]:
            record.end_pass(whole_backward)
        self.with_copies = [record for record in self.with_copies if record.capture]
        self._end_pass()

    def end_step(self, last: bool = False) -> None:
        """Closes the records. One with copies that still awaits its backward pass stays open for one more step.

        That is for a GAN, whose generator runs before the critic's step and gets its gradient after it.
        """
        waiting = [] if last else [r for r in self.with_copies if r.awaits_backward and r not in self._carried_over]
        self._carried_over = WeakSet(waiting)
        for record in (*self.with_copies, *self._records):
            if record not in self._carried_over:
                record.close(whole_backward=False)
        self.with_copies = waiting
        self._end_pass()

    def _end_pass(self) -> None:
        self.context.rules.after_any_pass()
        self.queue.end_pass()
        self.context.nan_tracker.end_pass()
