"""The float64 runs of one call. Each is made when it is first needed, and shared by all that is judged against it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradlint.call.replay import Named, named_tensors
from gradlint.device.environment import TF32_KINDS, tf32_enabled
from gradlint.errors import Unsupported, first_line
from gradlint.oracle import absorption, kinks, limits
from gradlint.oracle.float64 import Float64, NanFinder
from gradlint.oracle.ideal import AutocastWatcher, Ideal
from gradlint.oracle.narrowing import Narrowing
from gradlint.oracle.noise import Noise
from gradlint.oracle.pieces import joint_norm
from gradlint.oracle.run import (
    Alias,
    Run,
    Scratch,
    at_least_single,
    overlaps,
    run_once,
    scattered,
    stream,
    wide_copies,
)
from gradlint.torch_private import eagerly


@contextmanager
def _plain_host() -> Iterator[None]:
    """Eager code, and attention as the formula that the fused kernels are meant to equal."""
    try:
        with sdpa_kernel(SDPBackend.MATH), eagerly():
            yield
    finally:
        torch.clear_autocast_cache()  # it would keep the float64 copy of a captured weight for the real run


def _flipped(tensor: Tensor, generator: torch.Generator) -> Tensor:
    values = at_least_single(tensor)
    return scattered(tensor.shape, generator, lambda u: (u < 0.5).to(values.dtype) * 2 - 1).mul_(values)


def _dense_on_host(tensors: Named) -> Named:
    return {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}


@dataclass(eq=False)
class Reference:
    """`fn(**inputs)` in float64 on the host. The tensors are those of the real run, and are never changed."""

    fn: Callable[..., Any]
    inputs: Named
    grad_outputs: Named
    # `fn` shares no code with what is judged, so central differences need not vouch for it.
    independent: bool = False
    # False where the gradient is by design not the derivative.
    derivative: bool = True
    # `fn` is one kernel with float32 arithmetic inside, however many ops it takes to call it.
    fused: bool = False
    # Repeats the real run and returns its random draws. Called only if `fn` turns out to draw.
    record: Callable[[], list[Tensor]] | None = None
    # Traces the real forward. Called only after a non-pass.
    narrowing: Callable[[], Narrowing] = Narrowing
    # Repeats the real run and returns what it chose its side of each kink by. Called only after a non-pass.
    record_sides: Callable[[], list[Tensor]] | None = None
    sides: list[Tensor] | None = None
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    tape: list[Tensor] | None = field(default=None, init=False)
    # What is known of this reference alone, kept by the steps of the verdict.
    memo: dict[Any, Any] = field(default_factory=dict, init=False)
    # The real inputs, where their strides must be kept.
    _strides: Named = field(default_factory=dict, init=False)
    _narrowed: float = field(default=0.0, init=False)
    _ops: set[str] = field(default_factory=set, init=False)

    @cached_property
    def dtype(self) -> torch.dtype:
        """The coarsest dtype on the gradients' path. A constant, such as a mask, does not count."""
        inputs = [self.inputs[name] for name in self.differentiated or self.inputs]
        return limits.coarsest(tensor.dtype for tensor in (*inputs, *self.grad_outputs.values()))

    @property
    def is_half(self) -> bool:
        return self.dtype in limits.HALF

    @cached_property
    def _narrowing(self) -> Narrowing:
        with suppress(Exception):  # a function that will not run under a mode narrows nothing that can be seen
            return self.narrowing()
        return Narrowing()

    @property
    def unit(self) -> float:
        """The unit roundoff of the call. Autocast and TF32 count once the ideal run has met them."""
        return max(limits.roundoff(self.dtype), self._narrowed)

    @cached_property
    def values(self) -> Named:
        """The inputs in their own dtypes. Each run widens them anew, since it needs copies that it may change."""
        return _dense_on_host(self.inputs)

    @cached_property
    def seeds(self) -> Named:
        return _dense_on_host(self.grad_outputs)

    @cached_property
    def seed_norm(self) -> float:
        return joint_norm(self.seeds.values())

    @cached_property
    def differentiated(self) -> list[str]:
        return [name for name, tensor in self.inputs.items() if tensor.requires_grad]

    def terms_per_element(self, count: int) -> float:
        """About how many terms go into each element of a result that has `count` of them."""
        return max(tensor.numel() for tensor in (*self.inputs.values(), *self.grad_outputs.values())) / max(count, 1)

    @cached_property
    def longest_dimension(self) -> int:
        return max((length for tensor in self.inputs.values() for length in tensor.shape), default=1)

    @property
    def overlapping(self) -> list[str]:
        """The inputs that keep a stride of 0 here, so that their elements cannot move one by one."""
        return [name for name, tensor in self._strides.items() if overlaps(tensor)]

    def mode(self, *, derivative: bool = False) -> Float64:
        return Float64(self.dtype, self.tape, derivative=derivative)

    def _arguments(self, copies: Named) -> Named:
        """Makes leaves of these float64 inputs, and gives what `fn` takes for them, which it may change in place."""
        leaves = {name: tensor.requires_grad_(name in self.differentiated) for name, tensor in copies.items()}
        with torch.enable_grad():
            if self._strides:
                return {name: Scratch.apply(leaf, self._strides[name]) for name, leaf in leaves.items()}
            return {name: Alias.apply(leaf) if leaf.requires_grad else leaf for name, leaf in leaves.items()}

    def forward(self, copies: Named) -> Named:
        """The outputs at these float64 inputs, which it uses up. Some modules take another path without autograd."""
        arguments = self._arguments(copies)
        with _plain_host(), torch.enable_grad(), self.mode():
            outputs = named_tensors(self.fn(**arguments))
        return {name: output.detach() for name, output in outputs.items()}

    def run(self, inputs: Named, grad_outputs: Named, mode: Float64) -> Run:
        # A custom backward may write into its grad_output.
        leaves, seeds = wide_copies(inputs), wide_copies(grad_outputs)
        arguments = self._arguments(leaves)
        mode.sides = iter(self.sides) if self.sides else None
        watcher: Any = nullcontext()
        if isinstance(mode, Ideal):
            watcher = AutocastWatcher(mode, self.device.type, self._narrowing.dtype if self.independent else None)
            for wide, real in ((arguments, self.inputs), (seeds, self.grad_outputs)):
                for name, tensor in wide.items():
                    # A coarser constant, such as a mask, is promoted by the ops that take it.
                    own = min(limits.coarsest([real[name].dtype]), self.dtype, key=limits.roundoff)
                    mode.admit(tensor, torch.float32 if self.fused else own)

        def call(**_: Tensor) -> Any:
            with watcher:
                return self.fn(**arguments)

        with _plain_host(), mode:
            return run_once(call, leaves, lambda name, _: seeds.get(name))

    @cached_property
    def exact(self) -> Run:
        """Raises Unsupported, with the reason, if `fn` cannot run in float64 on the host."""
        laid_out = any(not tensor.is_contiguous() or tensor.storage_offset() for tensor in self.inputs.values())
        while True:
            mode, may_restride = self.mode(), laid_out and not self._strides
            try:
                run = self.run(self.values, self.seeds, mode)
            except Unsupported:
                raise
            except Exception as error:
                if not may_restride:
                    raise Unsupported(f"there is no float64 reference on the host ({first_line(error)})") from error
                run = None
            if mode.needs_draws:
                if self.record is None:
                    raise Unsupported("it draws random numbers that were not recorded")
                self.tape = self.record()
            elif run is None or (may_restride and mode.reads_strides):
                # A function that views or restrides its input means something else on a dense copy.
                self._strides = {name: tensor.detach() for name, tensor in self.inputs.items()}
            else:
                self._ops = mode.ops
                return run

    @property
    def may_steer(self) -> bool:
        """In half precision the ideal run crosses as many kinks as the real one, so the budget has them."""
        return self.record_sides is not None and not self.is_half and any(map(kinks.chooses, self._ops))

    @cached_property
    def steered(self) -> Reference:
        """With every run on the real run's side of each kink, as far as that can be seen."""
        with suppress(Exception):  # a function that will not run under a mode cannot be followed
            if self.record_sides and (sides := self.record_sides()):
                return replace(self, sides=sides)
        return self

    @cached_property
    def custom_backward_makes_nan(self) -> bool:
        """From a finite forward. In torch's own ops, a NaN that float64 shares comes from the function's maths."""
        if self.independent:
            return False
        mode = NanFinder(self.dtype, self.tape)
        outputs = self.run(self.values, self.seeds, mode).outputs
        return bool(mode.custom) and all(output.isfinite().all() for output in outputs.values())

    @cached_property
    def flipped(self) -> Run:
        """With the signs of grad_output flipped at random: the size of the terms, where the exact ones cancel."""
        generator = stream("flips")
        inputs = dict(self.values)
        if not self.differentiated:
            if "grad_output" not in inputs:
                return self.exact
            inputs["grad_output"] = _flipped(inputs["grad_output"], generator)
        elif all(tensor.numel() <= 1 for tensor in self.grad_outputs.values()) and len(self.grad_outputs) <= 1:
            return self.exact
        seeds = {name: _flipped(tensor, generator) for name, tensor in self.seeds.items()}
        return self.run(inputs, seeds, self.mode())

    @cached_property
    def unsigned(self) -> Run:
        """With grad_output made positive: for an op that scatters it, all that each element sums."""
        return self.run(self.values, {name: at_least_single(t).abs() for name, t in self.seeds.items()}, self.mode())

    def _rounded(self, inputs: Named, grad_outputs: Named, noise: Noise | None, *, absorbs: bool = True) -> Run:
        tf32: dict[str, bool] = {kind: not self.fused and tf32_enabled(self.device, kind) for kind in TF32_KINDS}
        if self.independent and any(tf32[kind] for kind in self._narrowing.kinds):
            tf32 = dict.fromkeys(TF32_KINDS, True)  # a formula may write a convolution as a matrix product
        if self._narrowing.dtype is not None:
            self._narrowed = limits.roundoff(self._narrowing.dtype)
        mode = Ideal(self.dtype, self.tape, tf32, noise)
        mode.absorbs = absorbs
        try:
            run = self.run(inputs, grad_outputs, mode)
        except Exception:  # noise can push a value out of a function's domain
            return self.exact
        self._narrowed = max(self._narrowed, mode.narrowed)
        same = all(name in run.outputs and run.outputs[name].shape == t.shape for name, t in self.exact.outputs.items())
        return run if same else self.exact

    @cached_property
    def ideal(self) -> Run:
        return self._rounded(self.values, self.seeds, None, absorbs=False)

    @cached_property
    def absorbing(self) -> Run | None:
        """The ideal run, where it also loses what a sum with 1 absorbs. None where no op forms such a sum."""
        return None if self._ops.isdisjoint(absorption.TERMS) else self._rounded(self.values, self.seeds, None)

    def _noisy(self, noise: Noise) -> Run:
        varied = self.differentiated or list(self.inputs)
        inputs = {name: noise.shaken(tensor, name in varied) for name, tensor in self.values.items()}
        return self._rounded(inputs, {name: noise.shaken(t, True) for name, t in self.seeds.items()}, noise)

    @cached_property
    def noisy(self) -> tuple[Run, Run]:
        """Two ideal runs under opposite noise. Roundoff moves a value in both, and a kink in only one."""
        return self._noisy(Noise(1.0)), self._noisy(Noise(-1.0))

    @cached_property
    def rough(self) -> tuple[Run, Run]:
        return self._noisy(Noise(1.0, rough=True)), self._noisy(Noise(-1.0, rough=True))
