"""The float64 runs of one call. Each is made when it is first needed, and shared by all that is judged against it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradlint.environment import tf32_enabled
from gradlint.errors import Unsupported, first_line
from gradlint.oracle import limits
from gradlint.oracle.float64 import Float64, NanFinder
from gradlint.oracle.ideal import AutocastWatcher, Ideal, Noise
from gradlint.oracle.narrowing import Narrowing
from gradlint.oracle.run import Run, Scratch, overlaps, run_once, scattered, stream, widen
from gradlint.torch_private import eagerly
from gradlint.workload.execute import Named, named_tensors


@contextmanager
def _plain_host() -> Iterator[None]:
    """Eager code, and attention as the formula that the fused kernels are meant to equal."""
    try:
        with sdpa_kernel(SDPBackend.MATH), eagerly():
            yield
    finally:
        torch.clear_autocast_cache()  # it would keep the float64 copy of a captured weight for the real run


def _flipped(tensor: Tensor, generator: torch.Generator) -> Tensor:
    return scattered(tensor.shape, generator, lambda u: (u < 0.5).double() * 2 - 1).mul_(tensor)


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
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    tape: list[Tensor] | None = field(default=None, init=False)
    # What is known of this reference alone, kept by the steps of the verdict.
    memo: dict[Any, Any] = field(default_factory=dict, init=False)
    # The real inputs, where their strides must be kept.
    _strides: Named = field(default_factory=dict, init=False)
    _narrowed: float = field(default=0.0, init=False)

    @cached_property
    def dtype(self) -> torch.dtype:
        """The coarsest dtype on the gradients' path. A constant, such as a mask, does not count."""
        inputs = [self.inputs[name] for name in self.differentiated or self.inputs]
        return limits.coarsest(tensor.dtype for tensor in (*inputs, *self.grad_outputs.values()))

    @property
    def is_half(self) -> bool:
        return self.dtype in (torch.float16, torch.bfloat16)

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
    def wide_inputs(self) -> Named:
        return {name: widen(tensor.detach()).contiguous() for name, tensor in self.inputs.items()}

    @cached_property
    def wide_grad_outputs(self) -> Named:
        return {name: widen(tensor.detach()).contiguous() for name, tensor in self.grad_outputs.items()}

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

    def _call(self, **inputs: Tensor) -> Any:
        if self._strides:
            return self.fn(**{name: Scratch.apply(t, self._strides[name]) for name, t in inputs.items()})
        return self.fn(**{name: tensor.clone() for name, tensor in inputs.items()})

    def forward(self, inputs: Named, mode: Float64) -> Named:
        """The outputs alone. Autograd stays on, since some modules take another path without it."""
        leaves = {name: t.detach().requires_grad_(name in self.differentiated) for name, t in inputs.items()}
        with _plain_host(), torch.enable_grad(), mode:
            outputs = named_tensors(self._call(**leaves))
        return {name: output.detach() for name, output in outputs.items()}

    def run(self, inputs: Named, grad_outputs: Named, mode: Float64) -> Run:
        leaves = {name: t.detach().requires_grad_(name in self.differentiated) for name, t in inputs.items()}
        # Copied, because a custom backward may write into its grad_output.
        seeds = {name: tensor.clone() for name, tensor in grad_outputs.items()}
        watcher: Any = nullcontext()
        if isinstance(mode, Ideal):
            watcher = AutocastWatcher(mode, self.device.type, self._narrowing.dtype if self.independent else None)
            for wide, real in ((leaves, self.inputs), (seeds, self.grad_outputs)):
                for name, tensor in wide.items():
                    # A coarser constant, such as a mask, is promoted by the ops that take it.
                    own = min(limits.coarsest([real[name].dtype]), self.dtype, key=limits.roundoff)
                    mode.admit(tensor, torch.float32 if self.fused else own)

        def call(**tensors: Tensor) -> Any:
            with watcher:
                return self._call(**tensors)

        with _plain_host(), mode:
            return run_once(call, leaves, lambda name, _: seeds.get(name))

    @cached_property
    def exact(self) -> Run:
        """Raises Unsupported, with the reason, if `fn` cannot run in float64 on the host."""
        laid_out = any(not tensor.is_contiguous() or tensor.storage_offset() for tensor in self.inputs.values())
        while True:
            mode, may_restride = self.mode(), laid_out and not self._strides
            try:
                run = self.run(self.wide_inputs, self.wide_grad_outputs, mode)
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
                return run

    @cached_property
    def custom_backward_makes_nan(self) -> bool:
        """From a finite forward. In torch's own ops, a NaN that float64 shares comes from the function's maths."""
        if self.independent:
            return False
        mode = NanFinder(self.dtype, self.tape)
        outputs = self.run(self.wide_inputs, self.wide_grad_outputs, mode).outputs
        return bool(mode.custom) and all(output.isfinite().all() for output in outputs.values())

    @cached_property
    def flipped(self) -> Run:
        """With the signs of grad_output flipped at random: the size of the terms, where the exact ones cancel."""
        generator = stream("flips")
        inputs = dict(self.wide_inputs)
        if not self.differentiated:
            if "grad_output" not in inputs:
                return self.exact
            inputs["grad_output"] = _flipped(inputs["grad_output"], generator)
        elif all(tensor.numel() <= 1 for tensor in self.grad_outputs.values()) and len(self.grad_outputs) <= 1:
            return self.exact
        seeds = {name: _flipped(tensor, generator) for name, tensor in self.wide_grad_outputs.items()}
        return self.run(inputs, seeds, self.mode())

    @cached_property
    def unsigned(self) -> Run:
        """With grad_output made positive: for an op that scatters it, all that each element sums."""
        return self.run(self.wide_inputs, {name: t.abs() for name, t in self.wide_grad_outputs.items()}, self.mode())

    def _rounded(self, inputs: Named, grad_outputs: Named, noise: Noise | None) -> Run:
        kinds: tuple[Literal["matmul", "conv", "rnn"], ...] = ("matmul", "conv", "rnn")
        tf32: dict[str, bool] = {kind: not self.fused and tf32_enabled(self.device, kind) for kind in kinds}
        if self.independent and any(tf32[kind] for kind in self._narrowing.kinds):
            tf32 = dict.fromkeys(kinds, True)  # a formula may write a convolution as a matrix product
        if self._narrowing.dtype is not None:
            self._narrowed = limits.roundoff(self._narrowing.dtype)
        mode = Ideal(self.dtype, self.tape, tf32, noise)
        try:
            run = self.run(inputs, grad_outputs, mode)
        except Exception:  # noise can push a value out of a function's domain
            return self.exact
        self._narrowed = max(self._narrowed, mode.narrowed)
        same = all(name in run.outputs and run.outputs[name].shape == t.shape for name, t in self.exact.outputs.items())
        return run if same else self.exact

    @cached_property
    def ideal(self) -> Run:
        return self._rounded(self.wide_inputs, self.wide_grad_outputs, None)

    def _noisy(self, noise: Noise) -> Run:
        def shaken(tensor: Tensor, always: bool) -> Tensor:
            if not tensor.is_floating_point():
                return tensor
            # A label of 1, or a constant that is short in binary such as a box corner, is meant exactly.
            inexact = tensor.abs() != 1 if always else tensor.half() != tensor
            return noise.of(tensor).mul_(inexact).mul_(limits.INPUT_NOISE).add_(1).mul_(tensor).float().double()

        varied = self.differentiated or list(self.inputs)
        inputs = {name: shaken(tensor, name in varied) for name, tensor in self.wide_inputs.items()}
        return self._rounded(inputs, {name: shaken(t, True) for name, t in self.wide_grad_outputs.items()}, noise)

    @cached_property
    def noisy(self) -> tuple[Run, Run]:
        """Two ideal runs under opposite noise. Roundoff moves a value in both, and a kink in only one."""
        return self._noisy(Noise(1.0)), self._noisy(Noise(-1.0))

    @cached_property
    def rough(self) -> tuple[Run, Run]:
        return self._noisy(Noise(1.0, rough=True)), self._noisy(Noise(-1.0, rough=True))
