"""What is put between a program and torch while a step is checked, and taken away again afterwards.

A function mode sees public calls and leaves torch's choice of kernels alone, which a dispatch mode does not.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradlint.audit.capture.invocation import Invocation, public_name
from gradlint.audit.capture.recorder import Observer
from gradlint.audit.hooks.autograd_functions import FunctionTap
from gradlint.torch_private import compiler_classes, function_modes, is_default_device_mode, set_function_modes

_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
# These compute nothing from the values of their inputs, or change something other than values.
_UNWATCHED = frozenset(
    """size dim numel stride item tolist numpy len bool set repr format hash array deepcopy reduce_ex setstate detach
    detach_ requires_grad_ retain_grad share_memory_ pin_memory record_stream set_ resize_ resize_as_ apply_ map_
    as_strided as_strided_ squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_ zero_ fill_ zeros_like ones_like
    full_like new new_zeros new_ones new_full new_tensor rand_like randn_like randint_like uniform_ normal_ bernoulli_
    exponential_ random_ module_load tensor data_ptr element_size untyped_storage storage_offset""".split()  # noqa: SIM905
)
_ABSENT = object()


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if original is _ABSENT else setattr(owner, name, original)


@lru_cache(maxsize=4096)
def _is_watched(fn: Any) -> bool:
    name, home = public_name(fn), str(getattr(fn, "__module__", ""))
    if getattr(fn, "__name__", "") == "__get__":
        return name in ("T", "mT")
    plumbing = home.startswith(("torch.nn.init", "torch.distributed")) or "c10d" in home or "profiler" in home
    return not (plumbing or name in _UNWATCHED or "empty" in name or name.startswith(("is_", "register_", "_amp_")))


class _Mode(TorchFunctionMode):
    def __init__(self, taps: Taps) -> None:
        super().__init__()
        self.taps = taps

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.taps.on and fn in _BACKWARD:
            return self.taps.backward(fn, args, kwargs)
        if not self.taps.on or kwargs.get("out") is not None or not _is_watched(fn):
            return fn(*args, **kwargs)
        describe = partial(Invocation, "torch", public_name(fn), fn, args, kwargs)
        return self.taps.observer.call(describe, partial(fn, *args, **kwargs))


class _CompiledCallHooks:
    """Stands in for the list of hooks that a compiled function runs on entry, and adds one."""

    def __init__(self, hooks: list[Any], extra: Any) -> None:
        self.append, self._hooks = hooks.append, [*hooks, extra]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._hooks)


class Taps:
    """Function modes belong to a thread: only the one that made this is watched."""

    def __init__(self, observer: Observer) -> None:
        self.observer, self._mode = observer, _Mode(self)
        self._thread: int | None = threading.get_ident()
        self._installed: ExitStack | None = None
        self.on = False
        self.in_compiled = self.in_backward = 0

    @property
    def at_home(self) -> bool:
        return threading.get_ident() == self._thread

    @property
    def listening(self) -> bool:
        """Whether a call made now, on this thread, would be seen."""
        return self.on and self._mode in function_modes()

    def switch(self, on: bool) -> None:
        """In a backward pass the mode is out of reach, so until a later switch it only passes calls on."""
        self.on = on
        if not self.at_home or self.in_backward:
            return
        if on and not self.in_compiled:
            self._installed = self._installed or self._install()
        elif self._installed:
            self._installed.close()
            self._installed = None

    def close(self) -> None:
        self.switch(False)
        self._thread = None

    def place_mode(self, present: bool) -> None:
        """Outside the program's own modes, whose blocks may end at any time."""
        modes = [mode for mode in function_modes() if mode is not self._mode]
        if present:
            modes.insert(sum(map(is_default_device_mode, modes[:1])), self._mode)
        set_function_modes(modes)

    @contextmanager
    def aside(self) -> Iterator[None]:
        present = self._mode in function_modes()
        self.place_mode(False)
        try:
            yield
        finally:
            self.place_mode(present)

    def _install(self) -> ExitStack:
        def hooks_of(context: Any) -> _CompiledCallHooks:
            return _CompiledCallHooks(vars(context)["enter_exit_hooks"], self._enter_compiled)

        hooks = property(hooks_of, lambda context, hooks: vars(context).update(enter_exit_hooks=hooks))
        stack = ExitStack()
        stack.enter_context(replaced(compiler_classes()[0], "enter_exit_hooks", hooks))
        stack.enter_context(replaced(type(torch.autograd.Function), "__getattribute__", FunctionTap(self).lookup()))
        stack.enter_context(replaced(torch.amp.GradScaler, "scale", self._noting_scale(torch.amp.GradScaler.scale)))
        for kind in (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder):
            stack.enter_context(replaced(kind, "forward", self._with_fast_path(kind.forward)))
        self.place_mode(True)
        stack.callback(self.place_mode, False)
        return stack

    def _enter_compiled(self) -> Callable[[], None]:
        """The compiler would trace the taps, and compile again once they were gone."""
        if self._mode not in function_modes():
            return lambda: None
        if self.in_backward:  # a checkpoint's second forward, which may be on an accelerator's own thread
            self.place_mode(False)
            return partial(self.place_mode, True)

        def move(depth: int) -> None:
            self.in_compiled += depth
            self.switch(self.on)

        move(1)
        return partial(move, -1)

    def _noting_scale(self, scale: Any) -> Any:
        @wraps(scale)
        def noted(scaler: Any, outputs: Any) -> Any:
            self.observer.trail.scaled |= scaler.is_enabled()
            return scale(scaler, outputs)

        return noted

    def _with_fast_path(self, forward: Any) -> Any:
        """In inference these modules use fused kernels, with other bits, unless they find a function mode."""

        @wraps(forward)
        def unwatched(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if module.training or (torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())):
                return forward(module, *args, **kwargs)
            self.observer.ledger.unchecked(type(module).__name__, "watching it in inference would change its kernels")
            with self.aside():
                return forward(module, *args, **kwargs)

        return unwatched

    def backward(self, fn: Any, args: Any, kwargs: Any) -> Any:
        if self.in_backward:
            return fn(*args, **kwargs)
        observer = self.observer
        self.in_backward += 1
        try:
            result = fn(*args, **kwargs)
            observer.shielded(observer.after_backward)(fn is not torch.autograd.grad and not kwargs.get("inputs"))
            if observer.tired:  # a long accumulation, or a loop with no optimizer
                self.switch(False)
        finally:
            self.in_backward -= 1
        return result
