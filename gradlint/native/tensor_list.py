"""Makes the table by which one launch reaches a list of tensors.

It holds each tensor's address, then where each begins in their concatenation, and then the length of that.
"""

import ctypes
from array import array
from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate

import torch
from torch import Tensor

from gradlint.native import host


def tabulated(tensors: list[Tensor]) -> Tensor | None:
    """Returns the table of contiguous tensors, on the host, or None if one of them is listed twice."""
    addresses = list(map(Tensor.data_ptr, tensors))
    if len(set(addresses) - {0}) + addresses.count(0) < len(addresses):  # empty ones share the address 0
        return None
    starts = accumulate(map(Tensor.numel, tensors), initial=0)
    return torch.frombuffer(array("q", [*addresses, *starts]), dtype=torch.int64)


def tabulated_if_alike(tensors: list[Tensor]) -> Tensor | None:
    """Returns the table of distinct, contiguous CPU tensors of one dtype, with no Python call for each.

    It returns None for any other list, and on a torch that lacks DLPack's C exchange API.
    """
    fill = _filler()
    if fill is None or not tensors:
        return None
    table = torch.empty(2 * len(tensors) + 1, dtype=torch.int64, device="cpu")
    try:
        return table if fill(tensors, len(tensors), table.data_ptr()) else None
    except (RuntimeError, BufferError):  # DLPack cannot describe one of them
        return None


@cache
def _filler() -> Callable[[list[Tensor], int, int], int] | None:
    capsule = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return None
    # A function of these types keeps the GIL, and raises the exception that its callee has set.
    pointer, python = ctypes.c_void_p, ctypes.pythonapi
    opened = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", python))
    signature = ctypes.PYFUNCTYPE(ctypes.c_int, pointer, pointer, ctypes.py_object, ctypes.c_longlong, pointer)
    fill = signature(("gradlint_tabulate", host.library()))
    return partial(fill, opened(capsule, b"dlpack_exchange_api"), ctypes.cast(python.PyList_GetItem, pointer))
