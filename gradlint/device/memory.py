"""Controls what new host memory holds, so that a kernel which reads what it never wrote fails on every run."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# A byte with all bits set is part of a NaN in every floating-point dtype.
NAN_BYTE = 0xFF
_M_PERTURB = -6
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@contextmanager
def new_memory_holds(byte: int) -> Iterator[None]:
    """Fills each new allocation with `byte`. Only glibc can do that, so elsewhere this does nothing."""
    if _GLIBC is None:
        yield
        return
    # glibc fills with the complement of the low byte, and takes 0 to mean off.
    _GLIBC.mallopt(_M_PERTURB, 0x1FF ^ byte)
    try:
        yield
    finally:
        _GLIBC.mallopt(_M_PERTURB, 0)
