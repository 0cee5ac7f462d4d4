"""Puts one fixed kernel, or the remedies for one op, into torch. Each function returns what undoes that."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from importlib import import_module
from typing import Any

import torch

from gradlint.device.backends import AUTOGRAD_KEYS, DISPATCH_KEYS
from gradlint.device.discovery import import_packages
from gradlint.errors import InputError
from gradlint.fixes.overrides import AUTOGRAD_OVERRIDES, OVERRIDES
from gradlint.fixes.remedies import cured_call
from gradlint.fixes.unfused import cured_step
from gradlint.op_rules.cures import FUSED_OPTIMIZERS, python_name
from gradlint.report.cures import Cure, Remedy
from gradlint.torch_private import (
    autograd_key,
    clear_dispatch_cache,
    differentiable_overloads,
    hidden_from_compiler,
    unregister,
)

OPTIMIZERS = tuple(FUSED_OPTIMIZERS.values())


@contextmanager
def _installing() -> Iterator[ExitStack]:
    """Gives a stack of what undoes each step. It is unwound only if the block raises."""
    with ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        yield undo


def _library_for(overload: Any, undo: ExitStack) -> torch.library.Library:
    """Returns a library for new kernels of the overload. The compiler looks them up afresh, now and after the undo."""
    clear_dispatch_cache(overload)
    undo.callback(clear_dispatch_cache, overload)
    library = torch.library.Library(overload.namespace, "IMPL")
    undo.callback(unregister, library)
    return library


def install_fixed_kernel(name: str) -> ExitStack:
    # A later import would register its kernels over these.
    import_packages()
    if name == "roi_align":
        import_module("torchvision")
    with _installing() as undo:
        for qualified, kernel in OVERRIDES[name].items():
            namespace, op = qualified.split("::")
            library = _library_for(getattr(getattr(torch.ops, namespace), op).default, undo)
            for key in DISPATCH_KEYS:
                library.impl(op, kernel, key)
            if qualified in AUTOGRAD_OVERRIDES:
                for key in AUTOGRAD_KEYS:
                    library.impl(op, AUTOGRAD_OVERRIDES[qualified], key)
        return undo.pop_all()


def overloads_of(op: str) -> list[Any]:
    """Returns the overloads of the op that a cure names. Raises InputError if this torch has no such op."""
    namespace, _, name = op.rpartition(".")
    if namespace == "torchvision":
        try:
            import_module("torchvision")
        except ImportError:
            raise InputError(f"there is a cure for {op}, but torchvision is not installed") from None
    if found := differentiable_overloads(namespace or "aten", name):
        return found
    raise InputError(f"there is a cure for {op!r}, but torch {torch.__version__} has no such op")


def _replace(owner: Any, name: str, replacement: Callable[..., Any], undo: ExitStack) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, replacement)


def _install_unfused(cures: Sequence[Cure], undo: ExitStack) -> None:
    for name in map(str.lower, OPTIMIZERS):
        module = import_module(f"torch.optim.{name}")
        step = getattr(module, name)
        _replace(module, name, wraps(step)(partial(cured_step, step, cures)), undo)


def _install_uncompiled(op: str, undo: ExitStack) -> None:
    """The compiler looks a function up as it traces, so it finds this one, and leaves the call out of its graph."""
    for module in (torch, torch.nn.functional):
        if function := getattr(module, python_name(op), None):
            _replace(module, python_name(op), torch.compiler.disable(function), undo)


def _install_in_dispatcher(op: str, cures: Sequence[Cure], undo: ExitStack) -> None:
    """These kernels come before autograd, which then differentiates the casts and copies that they make."""
    import_packages()
    by_device = {cure.device: [other for other in cures if other.device == cure.device] for cure in cures}
    # The float64 reference of an audit runs on the host, and needs the right formula too.
    by_device.setdefault("cpu", [cure for cure in cures if cure.remedy is Remedy.FORMULA])
    for overload in overloads_of(op):
        library = _library_for(overload, undo)
        for device, own in by_device.items():
            if own:
                library.impl(overload, hidden_from_compiler(partial(cured_call, overload, own)), autograd_key(device))


def install_cures(op: str, cures: Sequence[Cure]) -> ExitStack:
    """Installs all the cures of one op together, since a dispatcher holds one kernel for it."""
    in_dispatcher = [cure for cure in cures if cure.remedy not in (Remedy.UNFUSED, Remedy.UNCOMPILED)]
    with _installing() as undo:
        if unfused := [cure for cure in cures if cure.remedy is Remedy.UNFUSED]:
            _install_unfused(unfused, undo)
        if any(cure.remedy is Remedy.UNCOMPILED for cure in cures):
            _install_uncompiled(op, undo)
        if in_dispatcher:
            _install_in_dispatcher(op, in_dispatcher, undo)
        return undo.pop_all()
