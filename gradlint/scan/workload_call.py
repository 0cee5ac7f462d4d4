"""Builds the Call that a probe's workload declares."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy
import torch
from torch import Tensor

from gradlint.call.call import Call
from gradlint.call.layouts import draw_values, lay_out, with_strides
from gradlint.call.precision import Precision
from gradlint.call.replay import then_sum
from gradlint.call.workload import Input, Workload
from gradlint.device.backends import backend_of
from gradlint.device.generators import GeneratorStates
from gradlint.device.runtime import ask
from gradlint.errors import Unsupported


class Values:
    """One set of drawn values, which any number of workloads that declare the same draws can run on."""

    def __init__(self, dtype: torch.dtype, seed: int, device: torch.device) -> None:
        self.dtype, self.seed, self.device = dtype, seed, device
        self._drawn: dict[tuple[str, tuple[int, ...]], Tensor] = {}

    @cached_property
    def _generators(self) -> GeneratorStates:
        random.seed(self.seed)
        numpy.random.seed(self.seed % 2**32)
        torch.default_generator.manual_seed(self.seed)
        if not backend_of(self.device).is_host:
            torch.manual_seed(self.seed)
            # That reaches only the devices whose modules are registered with torch.
            ask(self.device, "manual_seed", self.seed)
        return GeneratorStates.now(self.device)

    def _tensor(self, name: str, declared: Input, as_float32: bool = False) -> Tensor:
        """Returns the declared tensor on the host, in its layout."""
        key = (name, tuple(declared.shape))
        if key not in self._drawn:
            dtype = getattr(torch, declared.dtype) if declared.dtype else self.dtype
            self._drawn[key] = draw_values(name, key[1], declared.draw, dtype, self.seed)
        values = self._drawn[key].float() if as_float32 else self._drawn[key]
        if declared.layout == "dense":
            return with_strides(values, declared.strides, "cpu") if declared.strides else values.contiguous().detach()
        return lay_out(values, declared.layout, "cpu")

    def call(self, workload: Workload) -> Call:
        def bound(fn: Callable[..., Any]) -> Callable[..., Any]:
            return partial(then_sum(fn) if workload.summed else fn, **workload.options)

        def grad_output(name: str, output: Tensor) -> Tensor:
            drawn = self._tensor(f"grad_{name}", replace(workload.grad_output, shape=tuple(output.shape)))
            # cuDNN's recurrent layers give float16 under any autocast.
            if drawn.dtype != output.dtype and drawn.to(output.dtype).isinf().any():
                raise Unsupported(f"its {name} is {output.dtype}, which cannot hold a grad_output this large")
            return drawn

        inputs = {
            name: self._tensor(name, declared, name in workload.float32_inputs).requires_grad_(declared.grad)
            for name, declared in workload.inputs.items()
        }
        earlier = Values(self.dtype, self.seed + 1, self.device).call(workload.earlier) if workload.earlier else None
        formula = workload.fixed or workload.reference
        return Call(
            bound(workload.fn),
            inputs,
            grad_output,
            self.device,
            placement={name: self.device for name, declared in workload.inputs.items() if not declared.on_host},
            autocast=self.dtype if workload.autocast else None,
            compile=workload.compiled,
            generators=self._generators,
            earlier=earlier,
            watches_writes=True,
            formula=bound(formula) if formula else None,
            derivative=workload.derivative,
            precision=Precision.of(workload.precision),
            forward_outputs=workload.outputs,
            is_step=workload.step,
        )
