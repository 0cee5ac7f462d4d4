"""What a probe declares, and what the axes rewrite."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

from gradlint.call.draws import normal

# draw(shape, generator) -> a host tensor. Bind further arguments by keyword, with functools.partial.
Draw = Callable[..., Any]


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...] = ()
    # The value axes rewrite only inputs that keep this default, since any other draw may guard a domain.
    draw: Draw = normal
    # None is the case's dtype. Indices and masks name theirs.
    dtype: str | None = None
    # Whether its gradient is compared. Only inputs in the case's dtype, or in float32, can have one.
    grad: bool = True
    # A weight stays float32 under autocast, beside half-precision activations.
    weight: bool = False
    layout: str = "dense"
    # It stays on the host, whatever device is being examined.
    on_host: bool = False
    # The exact strides that it has where `layout` is "dense".
    strides: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if self.dtype is not None and "float" not in self.dtype:
            object.__setattr__(self, "grad", False)


@dataclass(frozen=True)
class Workload:
    """`fn(**inputs, **options)` returns a tensor, a tuple of them, or a dict that names them.

    Where some input has `grad`, the oracle runs the backward pass. Otherwise `fn` does the work itself (an optimizer
    step, a backward pass over several ranks) and returns named tensors; an input called `grad_output` then plays that
    part in the error budget. Inputs are made afresh for each run, so `fn` may change them.
    """

    fn: Callable[..., Any]
    inputs: Mapping[str, Input]
    # Constants for `fn`, `reference` and `fixed`. Their repr must rebuild them.
    options: Mapping[str, Any] = field(default_factory=dict)
    # Its shape and dtype come from each output.
    grad_output: Input = field(default_factory=Input)
    # A plain-torch formula with the signature of `fn`, called on the host in float64. Without one, `fn` itself
    # is called there, and its gradient is checked by central differences.
    reference: Callable[..., Any] | None = None
    # The same through gradlint's fixed kernels: the reference in float64, and a control in the case's dtype.
    fixed: Callable[..., Any] | None = None
    # False where the gradient is by design not the derivative of the forward.
    derivative: bool = True
    # The format that `fn` works in by design, as for `check`: "tf32", a dtype's name, or a pair for the two passes.
    precision: str | tuple[str, str] | None = None
    # Where `fn` returns named tensors: the names that are forward results rather than gradients or updates.
    outputs: tuple[str, ...] = ()
    # The named tensors are what an optimizer or scaler step changed, so a finding is a wrong step.
    step: bool = False
    # Elements in the largest tensor that is not an input, where that is far larger than the inputs.
    scratch: int = 0
    # prepare(device) is a context manager around each run of `fn`. It raises Unsupported where the case cannot run,
    # and yields a note on what the case does not examine, or None.
    prepare: Callable[..., Any] | None = None

    # Set by the axes.
    autocast: bool = False
    compiled: bool = False
    # Each output is summed over its last dimension, which a compiler fuses with the op.
    summed: bool = False
    repeats: int = 1
    earlier: Workload | None = None

    @property
    def elements(self) -> int:
        return self.scratch + sum(prod(declared.shape) for declared in self.inputs.values())

    @property
    def differentiated(self) -> bool:
        return any(declared.grad for declared in self.inputs.values())

    @property
    def float32_inputs(self) -> list[str]:
        """Names the inputs that autocast is given in float32: the weights, or all inputs of an op that has none."""
        if not self.autocast:
            return []
        floats = {name: declared for name, declared in self.inputs.items() if "float" in (declared.dtype or "float")}
        return [name for name, declared in floats.items() if declared.weight] or list(floats)
