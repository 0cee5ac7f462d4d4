"""What the kernels' Python halves share: buffers, and the launch of one phase."""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from gradlint.native import gpu, host
from gradlint.native.formats import accumulator

Argument = Tensor | int | float | None

_HUGE_BYTES = 4 << 20
# Rows that one item of the ordered combine sums.
_GROUP = 64


def launch(phase: str, like: Tensor, work: int, *fields: Argument) -> None:
    """Runs a phase for the dtype and on the device of `like`.

    `fields` are those of the phase's struct: a dense tensor or None for a pointer, an int for an Index and a float
    for a double. `work`, about the number of elements touched, only decides how many threads take part.
    """
    device = like.device
    layout, values = "=", list[int | float]()
    for field in fields:
        if isinstance(field, Tensor):
            require_device(field, device)
            field = field.data_ptr()
        layout += "d" if isinstance(field, float) else "q"
        values.append(0 if field is None else field)
    arguments = struct.pack(layout, *values)
    if like.is_cpu:
        host.run(phase, like.dtype, arguments, work)
    else:
        gpu.run(phase, like.dtype, arguments, work, device.index)


def require_device(tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {device} and {tensor.device}")


def require_shape(name: str, tensor: Tensor | None, shape: Sequence[int]) -> None:
    if tensor is not None and tensor.shape != tuple(shape):
        raise RuntimeError(f"Expected {name} of shape {list(shape)}, but got {list(tensor.shape)}")


def output(tensor: Tensor) -> Tensor:
    """Readies a new, empty tensor for a kernel to fill."""
    if tensor.nbytes >= _HUGE_BYTES and tensor.is_cpu:
        host.library().gradlint_prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def dense(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """A contiguous tensor of that dtype, copied only if need be."""
    return tensor if tensor is None else (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()


def combine(partials: Tensor, like: Tensor) -> Tensor:
    """The sum over the first axis, in a fixed order."""
    rows, shape = partials.shape[0], partials.shape[1:]
    while rows != 1:
        groups = -(-rows // _GROUP)
        if groups == 0:
            return partials.new_zeros(shape)
        sums = partials.new_empty((groups, *shape), dtype=accumulator(like.dtype))
        launch("ColumnSums", like, partials.numel(), partials, sums, rows, shape.numel(), _GROUP)
        partials, rows = sums, groups
    return partials[0]
