"""RoIAlign, in the signatures of torchvision's two ops."""

import torch
from torch import Tensor

from gradlint.native import placement
from gradlint.native.formats import accumulator
from gradlint.native.formulas import roi_align as formulas
from gradlint.native.launch import Argument, holds, launch, output, require_device, require_shape
from gradlint.native.placement import kernel

# The tables count pixels and bins in 32 bits.
_MAX_EXTENT = 1 << 28
# Past this, torchvision's count of a bin's samples overflows.
_MAX_SAMPLING_RATIO = 46340


@kernel
def roi_align(
    input: Tensor, rois: Tensor, scale: float, pooled_height: int, pooled_width: int, sampling_ratio: int, aligned: bool
) -> Tensor:
    if input.dim() != 4:
        raise RuntimeError(f"input must have shape [N, C, H, W], but got {list(input.shape)}")
    sizes = (*input.shape, pooled_height, pooled_width)
    _check(rois, sizes, sampling_ratio)
    if not placement.is_compiled(input):
        return formulas.roi_align(input, _sampling(input, rois, sizes, scale, sampling_ratio, aligned))
    tables = _tables(input, rois, sizes, scale, sampling_ratio, aligned)
    pooled = output(input.new_empty(rois.shape[0], input.shape[1], pooled_height, pooled_width))
    # A channels-last copy pays only if the RoIs read much of the map.
    if input.numel() <= 16 * pooled.numel():
        input = _channels_last(input)
    launch("RoiForward", input, 8 * pooled.numel(), *tables, input, pooled, *input.stride())
    return pooled


@kernel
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
    _check(rois, sizes, sampling_ratio)
    require_shape("grad", grad, (rois.shape[0], channels, pooled_height, pooled_width))
    if not placement.is_compiled(grad):
        return formulas.roi_align_backward(grad, _sampling(grad, rois, sizes, scale, sampling_ratio, aligned), images)
    tables = _tables(grad, rois, sizes, scale, sampling_ratio, aligned)
    grad_input = output(grad.new_empty(images, channels, height, width))
    launch("RoiBackward", grad, 8 * grad.numel() + grad_input.numel(), *tables, _channels_last(grad), grad_input)
    return grad_input


def _check(rois: Tensor, sizes: tuple[int, ...], sampling_ratio: int) -> None:
    if rois.dim() != 2 or rois.shape[1] != 5 or not rois.is_floating_point():
        raise RuntimeError(f"rois must be a floating-point Tensor[K, 5], but got {rois.dtype} {list(rois.shape)}")
    if min(sizes[2:]) < 0 or max(sizes[2:]) > _MAX_EXTENT or (len(rois) and not sizes[2] * sizes[3]):
        raise RuntimeError(f"the map's height and width must be 1 to 2**28, and the output's 0 to 2**28: {sizes[2:]}")
    if sampling_ratio > _MAX_SAMPLING_RATIO:
        raise RuntimeError(f"sampling_ratio must be at most {_MAX_SAMPLING_RATIO}, but got {sampling_ratio}")


def _refusal(rois: Tensor, images: int) -> RuntimeError:
    low, high = rois[:, 0].min(), rois[:, 0].max()
    return RuntimeError(f"RoI batch indices must be in [0, {images}), but span {low:g} to {high:g}")


def _sampling(
    like: Tensor, rois: Tensor, sizes: tuple[int, ...], scale: float, sampling_ratio: int, aligned: bool
) -> formulas.Sampling:
    """Checks the RoIs' batch indices, and returns what the formulas take in place of the tables."""
    require_device(rois, like.device)
    boxes = rois.to(torch.promote_types(rois.dtype, accumulator(like.dtype)))
    if not holds((boxes[:, 0] > -1) & (boxes[:, 0].abs() < sizes[0]), "RoI batch indices must be in range"):
        raise _refusal(boxes, sizes[0])
    return formulas.sampling(boxes, sizes, scale, sampling_ratio, aligned)


def _tables(
    like: Tensor, rois: Tensor, sizes: tuple[int, ...], scale: float, sampling_ratio: int, aligned: bool
) -> tuple[Argument, ...]:
    """Checks the RoIs' batch indices, computes their weights, and returns the fields of the C++ struct RoiTables."""
    images, _, height, width, pooled_height, pooled_width = sizes
    count, bins = rois.shape[0], pooled_height + pooled_width
    boxes = rois.double().contiguous()
    reaches = like.new_empty(count, 5, dtype=torch.int32)
    bands = like.new_empty(count, bins, 3, dtype=torch.int32)
    weights = like.new_empty(count, height + width + 2 * bins, dtype=accumulator(like.dtype))
    tables: tuple[Argument, ...] = (reaches, bands, weights, count, *sizes)
    if not launch("RoiWeights", like, 64 * count * bins, *tables, boxes, float(scale), sampling_ratio, aligned):
        raise _refusal(boxes, images)
    return tables


def _channels_last(tensor: Tensor) -> Tensor:
    """Returns the same values, dense in the order N, H, W, C."""
    if not tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last):
        return tensor.contiguous(memory_format=torch.channels_last)
    count, channels, height, width = tensor.shape
    moved = output(torch.empty_like(tensor, memory_format=torch.channels_last))
    launch("Transpose", tensor, tensor.numel(), tensor, moved, count, channels, height * width)
    return moved
