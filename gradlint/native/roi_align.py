"""RoIAlign, in the signatures of torchvision's two ops."""

import torch
from torch import Tensor

from gradlint.native.formats import accumulator
from gradlint.native.launch import Argument, launch, output, require_shape
from gradlint.native.placement import kernel

# The tables count pixels and bins in 32 bits.
_MAX_EXTENT = 1 << 28
_MAX_COORDINATE = 2.0**31
_MAX_SAMPLING_RATIO = 4096


@kernel()
def roi_align(
    input: Tensor, rois: Tensor, scale: float, pooled_height: int, pooled_width: int, sampling_ratio: int, aligned: bool
) -> Tensor:
    if input.dim() != 4:
        raise RuntimeError(f"input must have shape [N, C, H, W], but got {list(input.shape)}")
    tables = _tables(input, rois, (*input.shape, pooled_height, pooled_width), scale, sampling_ratio, aligned)
    pooled = output(input.new_empty((len(rois), input.shape[1], pooled_height, pooled_width)))
    # Moving the channels inward pays only if the RoIs read much of the map.
    if input.numel() <= 16 * pooled.numel():
        input = _channels_last(input)
    launch("RoiForward", input, 8 * pooled.numel(), *tables, input, pooled, *input.stride())
    return pooled


@kernel()
def roi_align_backward(
    grad: Tensor,
    rois: Tensor,
    scale: float,
    pooled_height: int,
    pooled_width: int,
    images: int,
    channels: int,
    height: int,
    width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    sizes = (images, channels, height, width, pooled_height, pooled_width)
    tables = _tables(grad, rois, sizes, scale, sampling_ratio, aligned)
    require_shape("grad", grad, (len(rois), channels, pooled_height, pooled_width))
    grad_input = output(grad.new_empty((images, channels, height, width)))
    launch("RoiBackward", grad, 8 * grad.numel() + grad_input.numel(), *tables, _channels_last(grad), grad_input)
    return grad_input


def _tables(
    like: Tensor, rois: Tensor, sizes: tuple[int, ...], scale: float, sampling_ratio: int, aligned: bool
) -> tuple[Argument, ...]:
    """Checks the RoIs, and gives the fields of RoiTables, filled in."""
    images, _, height, width, pooled_height, pooled_width = sizes
    if rois.dim() != 2 or rois.shape[1] != 5 or not rois.is_floating_point():
        raise RuntimeError(f"rois must be a floating-point Tensor[K, 5], but got {rois.dtype} {list(rois.shape)}")
    if not all(0 < extent <= _MAX_EXTENT for extent in sizes[2:]):
        raise RuntimeError(f"the height and width of the map and of the output must be 1 to 2**28, but got {sizes[2:]}")
    if sampling_ratio > _MAX_SAMPLING_RATIO:
        raise RuntimeError(f"sampling_ratio must be at most {_MAX_SAMPLING_RATIO}, but got {sampling_ratio}")
    boxes, count, bins = rois.double().contiguous(), len(rois), pooled_height + pooled_width
    if count:
        lows, highs = torch.stack(torch.aminmax(boxes, dim=0)).tolist()
        if not 0 <= lows[0] <= highs[0] < images:
            raise RuntimeError(f"RoI batch indices must be in [0, {images}), but span {lows[0]:g} to {highs[0]:g}")
        if not all(abs(value * scale) <= _MAX_COORDINATE for value in lows[1:] + highs[1:]):
            raise RuntimeError("RoI coordinates times spatial_scale must be finite and at most 2**31 in size")
    reaches = like.new_empty((count, 5), dtype=torch.int32)
    bands = like.new_empty((count, bins, 3), dtype=torch.int32)
    weights = like.new_empty((count, height + width + 2 * bins), dtype=accumulator(like.dtype))
    tables: tuple[Argument, ...] = (reaches, bands, weights, count, *sizes)
    launch("RoiWeights", like, 64 * count * bins, *tables, boxes, float(scale), sampling_ratio, aligned)
    return tables


def _channels_last(tensor: Tensor) -> Tensor:
    """The same values, dense in the order N, H, W, C."""
    if not tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last):
        return tensor.contiguous(memory_format=torch.channels_last)
    count, channels, height, width = tensor.shape
    moved = output(torch.empty_like(tensor, memory_format=torch.channels_last))
    launch("Transpose", tensor, tensor.numel(), tensor, moved, count, channels, height * width)
    return moved
