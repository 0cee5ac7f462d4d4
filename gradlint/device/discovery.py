"""Finds the device to examine, and says why when it cannot be used."""

from __future__ import annotations

import os
from contextlib import suppress
from glob import glob
from importlib import import_module
from importlib.util import find_spec

import torch

from gradlint.device.backends import BACKENDS, DEVICE_TYPE_ALIASES, PACKAGES, backend_of
from gradlint.device.runtime import device_module, select
from gradlint.errors import InputError, first_line, unknown
from gradlint.torch_private import private_use_name

_CPU = torch.device("cpu")


def _is_installed(kind: str) -> bool:
    return kind in PACKAGES and find_spec(PACKAGES[kind].partition(".")[0]) is not None


def import_packages() -> None:
    """Imports each installed package that provides a device, which registers its kernels with torch."""
    for kind in filter(_is_installed, PACKAGES):
        import_module(PACKAGES[kind])


def device_count(kind: str) -> int:
    """Returns how many devices of this type torch can use, after importing the package that provides them."""
    if kind in PACKAGES:
        if _is_installed(kind):
            import_module(PACKAGES[kind])
        elif not hasattr(torch, kind):
            return 0
    module = device_module(kind)
    # torch.mps has no is_available before torch 2.5.
    if not hasattr(module, "device_count") or (hasattr(module, "is_available") and not module.is_available()):
        return 0
    return int(module.device_count())


def _cannot_start(name: object, error: BaseException) -> InputError:
    return InputError(f"{name} cannot start ({first_line(error)}); to examine the CPU, pass --device cpu")


def _counted(kind: str) -> int:
    try:
        return device_count(kind)
    except Exception as error:  # A vendor's package fails to load in many ways.
        raise _cannot_start(kind, error) from error


def start(device: torch.device) -> None:
    """Selects the device and runs one op on it. If that fails, raises InputError with torch's reason."""
    try:
        select(device)
        torch.ones(1, device=device).add(1).item()
    except Exception as error:
        raise _cannot_start(device, error) from error


def _built_for() -> str | None:
    """Returns the type of accelerator that torch was built for or extended with, whether or not it works."""
    # torch has no `accelerator` before 2.6, and in 2.6 this raises if there is none.
    with suppress(AttributeError, RuntimeError):
        built = torch.accelerator.current_accelerator()
        return None if built is None or built == _CPU else built.type
    return None


def _is_expected(kind: str) -> bool:
    """Returns whether the machine seems to have an accelerator of this type, although torch can use none."""
    backend = backend_of(kind)
    if backend.visibility_variable and os.environ.get(backend.visibility_variable) in ("", "-1"):
        return False
    if backend.device_files is None or kind == private_use_name():
        return kind == _built_for() or _is_installed(kind)
    return bool(glob(backend.device_files)) or device_module(kind).device_count() > 0


def _accelerator_types() -> list[str]:
    own = [name for name, backend in BACKENDS.items() if not backend.is_host and name not in DEVICE_TYPE_ALIASES]
    return [kind for kind in dict.fromkeys([_built_for(), private_use_name(), *own, *PACKAGES]) if kind]


def _default_device() -> torch.device:
    kinds = _accelerator_types()
    for kind in kinds:
        if _counted(kind):
            return torch.device(kind, 0)
    for kind in filter(_is_expected, kinds):
        # torch gives its reason only when it is asked for a tensor.
        start(torch.device(kind, 0))
        raise InputError(f"torch reports that {kind} is not available; to examine the CPU, pass --device cpu")
    return _CPU


def resolve_device(name: str | None) -> torch.device:
    """Returns the device called `name`. By default that is the accelerator, or the CPU on a machine that has none."""
    if name is None:
        return _default_device()
    kind, colon, index = name.strip().lower().partition(":")
    kind = DEVICE_TYPE_ALIASES.get(kind, kind)
    if kind not in PACKAGES:
        try:
            torch.device(kind)
        except RuntimeError:
            raise InputError(unknown("device", kind, {"cpu", *_accelerator_types()} - {"privateuseone"})) from None
    if colon and not index.isdecimal():
        raise InputError(f"device {name!r}: expected a number after the colon, as in {kind}:0")
    count = _counted(kind)
    if int(index or 0) < count:
        return _CPU if kind == "cpu" else torch.device(kind, int(index or 0))
    if not count and kind in PACKAGES and not _is_installed(kind):
        raise InputError(f"device {name!r} is not available: it needs the package {PACKAGES[kind]}")
    if not count and _is_expected(kind):
        start(torch.device(kind, 0))
    raise InputError(f"device {name!r} is not available: torch {torch.__version__} sees {count or 'no'} {kind} devices")
