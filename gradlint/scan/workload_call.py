"""Runs a declared workload on a device, and builds its reference."""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from copy import copy
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from gradlint.call.layouts import collapse, dirty_memory, draw_values, lay_out
from gradlint.call.replay import then_sum
from gradlint.call.workload import Input, Workload
from gradlint.device.environment import TF32_KINDS, tf32_enabled
from gradlint.oracle import Experiments, Reference, Run, run_once
from gradlint.oracle.narrowing import Narrowing, trace
from gradlint.oracle.randomness import record
from gradlint.torch_private import eagerly, reset_compiler

_M_PERTURB = -6
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@contextmanager
def _new_memory_holds(byte: int) -> Iterator[None]:
    """A host kernel that reads memory which it never wrote then does the same each time. All bits set is NaN."""
    if _GLIBC is None:
        yield
        return
    # glibc fills with the complement of the low byte, and takes 0 for off.
    _GLIBC.mallopt(_M_PERTURB, 0x1FF ^ byte)
    try:
        yield
    finally:
        _GLIBC.mallopt(_M_PERTURB, 0)


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Trial:
    """One set of values, which any number of workloads that declare the same draws can run on."""

    def __init__(self, dtype: torch.dtype, seed: int, device: torch.device) -> None:
        self.dtype, self.seed, self.device = dtype, seed, device
        self.note: str | None = None
        self.threads = torch.get_num_threads()
        self._drawn: dict[tuple[str, tuple[int, ...]], Tensor] = {}

    def values(self, name: str, declared: Input) -> Tensor:
        key = (name, tuple(declared.shape))
        if key not in self._drawn:
            dtype = getattr(torch, declared.dtype) if declared.dtype else self.dtype
            self._drawn[key] = draw_values(name, key[1], declared.draw, dtype, self.seed)
        return collapse(self._drawn[key], declared.layout)

    def _seed_values(self, workload: Workload, name: str, output: Tensor) -> Tensor:
        return self.values(f"grad_{name}", replace(workload.grad_output, shape=tuple(output.shape)))

    def _inputs(self, workload: Workload, widened: bool) -> dict[str, Tensor]:
        mixed = any(declared.weight for declared in workload.inputs.values())
        inputs = {}
        for name, declared in workload.inputs.items():
            values = self.values(name, declared)
            # Under autocast, weights are float32 beside half activations. An op with no weight gets float32 input.
            if values.is_floating_point() and (widened or (workload.autocast and (declared.weight or not mixed))):
                values = values.float()
            inputs[name] = lay_out(values, declared.layout, self.device).requires_grad_(declared.grad)
        return inputs

    def run(self, workload: Workload, *, widened: bool = False, clean: bool = False) -> Run:
        """The real run. `widened` gives it the same values in float32, and `clean` zeros in new memory for NaN."""
        prepared = workload.prepare(self.device) if workload.prepare else nullcontext()
        with threads(self.threads), prepared as note, _new_memory_holds(0 if clean else 0xFF):
            self.note = note
            return self._run(workload, widened)

    def _run(self, workload: Workload, widened: bool) -> Run:
        if workload.earlier is not None:
            with suppress(Exception):  # that shape is another case's business
                Trial(self.dtype, self.seed + 1, self.device)._run(workload.earlier, False)
        inputs = self._inputs(workload, widened)
        fn = then_sum(workload.fn) if workload.summed else workload.fn
        if workload.compiled:
            reset_compiler()
            fn = torch.compile(fn, dynamic=False)
        autocast = workload.autocast and not widened

        def forward(**tensors: Tensor) -> Any:
            with torch.autocast(self.device.type, self.dtype) if autocast else nullcontext():
                return fn(**tensors, **workload.options)

        def dirty(*tensors: Tensor) -> None:
            if workload.earlier is not None:
                sizes = {prod(t.shape) * width for t in tensors for width in (t.element_size(), 4)}
                dirty_memory(sorted(sizes), self.device)

        def grad_output(name: str, output: Tensor) -> Tensor:
            values = self._seed_values(workload, name, output).to(output.dtype)
            tensor = lay_out(values, workload.grad_output.layout, output.device)
            dirty(output, *inputs.values())
            return tensor

        torch.default_generator.manual_seed(self.seed)
        if self.device.type != "cpu":
            torch.manual_seed(self.seed)
        dirty(*inputs.values())
        return run_once(forward, inputs, grad_output)

    def _products(self, run: Callable[[], Run]) -> Narrowing:
        """The kinds of op in a real run that TF32 applies to. One rank cannot run again by itself."""
        ranked = torch.distributed.is_available() and torch.distributed.is_initialized()
        if ranked or not any(tf32_enabled(self.device, kind) for kind in TF32_KINDS):
            return Narrowing()
        with eagerly():
            return Narrowing(kinds=trace(run, self.device.type).kinds)

    def reference(self, plain: Workload, workload: Workload, run: Run) -> Reference:
        """For `workload`, and for every other that differs from it only in how it runs.

        `plain` is the workload before the axes, which says every gradient that any of them may ask for.
        """
        fn: Callable[..., Any] = plain.fixed or plain.reference or plain.fn
        inputs = {
            name: self.values(name, declared).detach().requires_grad_(plain.inputs[name].grad)
            for name, declared in workload.inputs.items()
        }
        eager = partial(self.run, replace(workload, compiled=False, earlier=None))
        seeded = run.outputs if plain.differentiated else {}
        return Reference(
            partial(then_sum(fn) if workload.summed else fn, **plain.options),
            inputs,
            {name: self._seed_values(workload, name, output) for name, output in seeded.items()},
            independent=fn is not plain.fn,
            derivative=plain.derivative,
            fused=fn is plain.fixed and not workload.summed,
            record=partial(record, eager, run),
            narrowing=partial(self._products, eager),
            device=self.device,
        )

    def experiments(self, workload: Workload) -> Experiments:
        def dense(declared: Input) -> Input:
            return replace(declared, layout="dense")

        def run_dense() -> Run:
            # A stride of 0 changes the values too, so this trial's are drawn as they were collapsed.
            twin = copy(self)
            twin._drawn = {}
            layouts = {name: declared.layout for name, declared in workload.inputs.items()}
            for key, values in self._drawn.items():
                twin._drawn[key] = collapse(values, layouts.get(key[0], workload.grad_output.layout))
            inputs = {name: dense(declared) for name, declared in workload.inputs.items()}
            return twin.run(replace(workload, inputs=inputs, grad_output=dense(workload.grad_output)))

        found: dict[str, Callable[[], Run]] = {"again": partial(self.run, workload)}
        if _GLIBC is not None and self.device.type == "cpu":
            found["clean"] = partial(self.run, workload, clean=True)
        if workload.compiled:
            found["eager"] = partial(self.run, replace(workload, compiled=False))
        if any(declared.layout != "dense" for declared in (*workload.inputs.values(), workload.grad_output)):
            found["dense"] = run_dense
        if workload.earlier is not None:
            found["fresh"] = partial(self.run, replace(workload, earlier=None))
        if self.dtype != torch.float32:
            found["float32"] = partial(self.run, workload, widened=True)
        return found
