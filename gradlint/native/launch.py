"""Allocates buffers and launches phases, for the Python function of every kernel."""

import struct
from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor

from gradlint.device.backends import backend_of
from gradlint.native import gpu, host
from gradlint.native.formats import accumulator

Argument = Tensor | int | float | None

_HUGE_BYTES = 4 << 20
# Each round of `combine` adds this many rows into one.
_GROUP = 64
# A phase's fields are of the same kinds in every call.
_layouts: dict[tuple[str, int], struct.Struct] = {}


def launch(phase: str, like: Tensor, work: int, *fields: Argument) -> bool:
    """Runs a phase for the dtype and on the device of `like`.

    It returns False if the phase refused an index; on a GPU that is a device-side assert instead.
    `fields` are those of the phase's struct: a dense tensor or None for a pointer, an int for an Index and a float
    for a double. `work`, about the number of elements touched, only decides how many threads take part.
    """
    is_cpu, layout = like.is_cpu, _layouts.get((phase, len(fields)))
    if layout is None:
        codes = "".join("d" if type(field) is float else "q" for field in fields)
        layout = _layouts[phase, len(fields)] = struct.Struct(f"={codes}")
    values: list[Any] = []
    field: Any
    for field in fields:  # every call of every kernel passes here, so the commonest kinds come first
        kind = type(field)
        if kind is int or kind is float or kind is bool:
            values.append(field)
        elif field is None:
            values.append(0)
        else:
            if not (is_cpu and field.is_cpu):
                require_device(field, like.device)
            values.append(field.data_ptr())
    arguments = layout.pack(*values)
    if is_cpu:
        return host.run(phase, like.dtype, arguments, work)
    gpu.run(phase, like.dtype, arguments, work, like.device.index)
    return True


def require_device(tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {device} and {tensor.device}")


def holds(condition: Tensor, message: str) -> bool:
    """Returns whether a condition on a formula's indices is true everywhere, which the host waits for.

    On CUDA and ROCm it does not wait: as in torch's kernels there, a false one is a device-side assert.
    """
    if backend_of(condition.device).name not in ("cuda", "rocm"):
        return bool(condition.all())
    torch.ops.aten._assert_async.msg(condition.all(), message)
    return True


def require_shape(name: str, tensor: Tensor | None, shape: Sequence[int]) -> None:
    if tensor is not None and tensor.shape != tuple(shape):
        raise RuntimeError(f"Expected {name} of shape {list(shape)}, but got {list(tensor.shape)}")


def output(tensor: Tensor) -> Tensor:
    """Returns a new, empty tensor, after asking for huge pages if it is large, since those are faster to fill."""
    if tensor.nbytes >= _HUGE_BYTES and tensor.is_cpu:
        host.library().gradlint_prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


@overload
def dense(tensor: Tensor, dtype: torch.dtype) -> Tensor: ...
@overload
def dense(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None: ...
def dense(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Returns the tensor contiguous and in that dtype, copying it only if need be."""
    return tensor if tensor is None else (tensor if tensor.dtype == dtype else tensor.to(dtype=dtype)).contiguous()


def partial_sums(like: Tensor, parts: int, columns: int) -> tuple[Tensor, Tensor]:
    """Returns two matrices for a phase to fill, with a row for each partial sum. For one part they are vectors."""
    shape = (columns,) if parts == 1 else (parts, columns)
    first = like.new_empty(*shape, dtype=accumulator(like.dtype))
    return first, torch.empty_like(first)


def combine(partials: tuple[Tensor, Tensor], like: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the sum of the rows of each matrix, added in a fixed order."""
    while partials[0].dim() == 2:
        rows, columns = partials[0].shape
        groups = max(-(-rows // _GROUP), 1)
        sums = partial_sums(like, groups, columns)
        launch("PairSums", like, 2 * rows * columns, *partials, *sums, rows, columns, _GROUP)
        partials = sums
    return partials
