"""The Call that a probe's case, `check` and the audit each build, and that the oracle judges."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradlint.call.allocations import GuardedAllocations
from gradlint.call.guards import can_guard
from gradlint.call.layouts import dirty_memory, sizes_like, wait_for_autograd_thread
from gradlint.call.precision import Precision
from gradlint.call.replay import GradOutput, Named, named_tensors, replay
from gradlint.call.tensors import strided_copy
from gradlint.call.writes import Writes
from gradlint.device.backends import backend_of
from gradlint.device.fallback import cpu_fallbacks
from gradlint.device.generators import GeneratorStates
from gradlint.device.memory import NAN_BYTE, new_memory_holds
from gradlint.device.runtime import compute
from gradlint.torch_private import reset_compiler, unobserved

# The sizes of a run's outputs are not known before it. Those of the last run on the device are the best guess, and
# their blocks are the ones that may still hold the right answer.
_last_output_sizes: dict[torch.device, set[int]] = {}


@dataclass(frozen=True)
class Run:
    """What one forward and backward pass gave."""

    outputs: Named
    gradients: Named
    # An output that is missing here took no part in the backward pass.
    grad_outputs: Named = field(default_factory=dict)
    # The ops that the backend ran on the CPU, because the device has no kernel for them.
    fell_back: tuple[str, ...] = ()
    # A sentence for each tensor that it should not have changed, and for each that it wrote outside of.
    overwrites: tuple[str, ...] = ()
    overruns: tuple[str, ...] = ()

    def equals(self, other: Run) -> bool:
        """Returns whether `other` has the same values for all of this run's tensors. NaN equals NaN."""
        if (self.overwrites, self.overruns) != (other.overwrites, other.overruns):
            return False
        pairs = [(tensor, other.outputs[name]) for name, tensor in self.outputs.items()]
        pairs += [(tensor, other.gradients[name]) for name, tensor in self.gradients.items()]
        return all(torch.equal(a.cpu().nan_to_num(), b.to("cpu", a.dtype).nan_to_num()) for a, b in pairs)


@dataclass(frozen=True, eq=False)
class Call:
    """`fn(**inputs)` and its backward pass, with all that it takes to run them again.

    Each input that requires a gradient is differentiated. `fn` is given fresh leaves with the inputs' strides, so no
    run changes the inputs. To change one thing about a call, use `dataclasses.replace` or `gradlint.call.variations`.
    """

    fn: Callable[..., Any]
    inputs: Named
    # It must give the same values on every run.
    grad_output: GradOutput = lambda name, output: None
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    # How it runs. An input that is missing from `placement` runs on the device where it is.
    placement: Mapping[str, torch.device] = field(default_factory=dict)
    # These inputs are on their device already, and `fn` is known not to change them, so a run does not copy them.
    read_only: Collection[str] = ()
    autocast: torch.dtype | None = None
    compile: bool = False
    # `fn` is the user's, and may use `torch.compile` by itself.
    may_be_compiled: bool = False
    generators: GeneratorStates | None = None
    # This call runs first, and the memory that it frees is filled with NaN.
    earlier: Call | None = None
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    new_memory: int = NAN_BYTE
    # False where a run that is not needed could do harm: it would wait for other ranks, or change the user's state.
    may_rerun: bool = True
    # It runs native code, which must get no dtype or device other than its own.
    is_closed: bool = False
    # It adds up values from this many ranks.
    ranks: int = 1
    # It computes this share of the results of a larger product, whose size decided how the device split its sums.
    result_share: float = 1.0
    # The observed run was of compiled code, for which `fn` is the eager graph.
    stands_for_compiled: bool = False

    # Its tensors get guard bands, and a run reports the writes that it should not have made.
    watches_writes: bool = False
    # So do the tensors that a custom Function allocates. That takes a dispatch mode, and so eager code.
    guards_allocations: bool = False
    # These inputs are a module's buffers, which it may update.
    buffers: Collection[str] = ()

    # What it should give. `formula` has the signature of `fn` and shares no code with it.
    formula: Callable[..., Any] | None = None
    # `fn` is known to cast, capture and draw nothing, so it runs in float64 unaided, which is faster.
    follows_input_dtype: bool = False
    # `fn` writes to no tensor that it has captured, so their float64 copies need not be kept.
    only_reads_captured: bool = False
    # Its float64 runs may be made on the device, with each tensor where the real run has it, and not on the host.
    reference_on_device: bool = False
    # The user says that it works in these formats by design, whatever the dtypes of its tensors.
    precision: Precision | None = None
    # False where the gradient is by design not the derivative.
    derivative: bool = True
    # A `detach` or a `no_grad` block inside `fn` is meant.
    allows_cuts: bool = False

    # A call with no backward pass returns gradients as outputs, unless they are named here as forward results.
    forward_outputs: Collection[str] | None = None
    # Those gradients are in fact what an optimizer's or a scaler's step changed.
    is_step: bool = False
    # What a message calls the gradient with this name.
    gradient_name: str = "the gradient of {}"

    @property
    def autocast_region(self) -> tuple[str, torch.dtype] | None:
        return (self.device.type, self.autocast) if self.autocast else None

    def run(self) -> Run:
        """Runs the call on its device. It leaves the generators where the call left them."""
        on_host = backend_of(self.device).is_host
        with self.context(), new_memory_holds(self.new_memory) if on_host else nullcontext():
            return self._run()

    def forward(self, changed: Named) -> Named:
        """Returns the outputs alone, with these tensors in place of some inputs. It may overwrite those tensors."""
        writes = Writes(compares=False)
        leaves = {name: self._leaf(name, writes, changed.get(name)) for name in self.inputs}
        if self.generators:
            self.generators.restore()
        autocast = torch.autocast(*self.autocast_region, cache_enabled=False) if self.autocast_region else nullcontext()
        # Autograd stays on, since a kernel may take another path without it.
        with self.context(), torch.enable_grad(), autocast:
            return {name: output.detach() for name, output in named_tensors(self.fn(**leaves)).items()}

    def _is_guarded(self, tensor: Tensor) -> bool:
        return self.watches_writes and can_guard(tensor) and not backend_of(self.device).is_lazy

    def _untraced(self) -> AbstractContextManager[Any]:
        """Hides the copies that a run makes from the modes of a traced run, in which they would cost most of it."""
        return unobserved() if self.guards_allocations else nullcontext()

    def _leaf(self, name: str, writes: Writes, values: Tensor | None = None) -> Tensor:
        tensor = self.inputs[name]
        source = tensor if values is None else values
        with self._untraced():
            if self._is_guarded(source):
                values = writes.input(name, source, self.placement.get(name, source.device))
            elif values is None:
                values = tensor if name in self.read_only else strided_copy(tensor, device=self.placement.get(name))
        return values.detach().requires_grad_(tensor.requires_grad)

    def _run(self) -> Run:
        if self.earlier is not None:
            with suppress(Exception):  # that shape is another case's business
                self.earlier._run()
        # A call with no backward pass, such as an optimizer's step or a collective, is there to change its inputs.
        is_differentiated = any(tensor.requires_grad for tensor in self.inputs.values())
        writes = Writes(self.watches_writes and is_differentiated and not self.guards_allocations, self.buffers)
        leaves = {name: self._leaf(name, writes) for name in self.inputs}
        grad_outputs: Named = {}

        def copied_grad_output(name: str, output: Tensor) -> Tensor | None:
            with self._untraced():
                given = self.grad_output(name, output)
                if given is None:
                    return None
                grad_outputs[name] = given
                # A custom backward may write into its grad_output.
                if self._is_guarded(given):
                    copy = writes.grad_output(name, given.to(output.dtype), given, output.device)
                else:
                    copy = strided_copy(given.to(output.dtype), given, output.device)
            self._dirty_freed_memory(output, *leaves.values())
            return copy.detach()  # a tracer knows only the memory that it has seen an op return

        fn = self.fn
        if self.compile:
            reset_compiler()
            fn = torch.compile(fn, dynamic=False, backend=backend_of(self.device).compiler)
        if self.generators:
            self.generators.restore()
        self._dirty_freed_memory(*leaves.values())
        allocations = GuardedAllocations(writes) if self.guards_allocations else nullcontext()
        with cpu_fallbacks(self.device) as fell_back, writes.watching(fn) as watched, allocations:
            outputs, gradients = replay(watched, leaves, copied_grad_output, self.autocast_region)
        compute(self.device, (*outputs.values(), *gradients.values()))
        _last_output_sizes[self.device] = sizes_like(outputs.values())
        overwrites, overruns = writes.overwrites(), writes.overruns()
        return Run(outputs, gradients, grad_outputs, tuple(dict.fromkeys(fell_back)), overwrites, overruns)

    def _dirty_freed_memory(self, *tensors: Tensor) -> None:
        """Fills the free blocks that results may get. A device's allocator recycles them with their old values."""
        backend = backend_of(self.device)
        if backend.is_lazy or (backend.is_host and self.earlier is None):
            return
        sizes = sizes_like(tensors) | _last_output_sizes.get(self.device, set())
        with unobserved():
            if not backend.is_host:
                wait_for_autograd_thread(self.device)
            dirty_memory(sorted(sizes), self.device, self.new_memory)
