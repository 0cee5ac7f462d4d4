"""RoIAlign as a drop-in op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradlint.fixes.registry import define, register_autograd
from gradlint.native import roi_align as kernels

_POOLING = "Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width"
_SAMPLING = "int sampling_ratio, bool aligned"

_forward = define(
    f"roi_align(Tensor input, {_POOLING}, {_SAMPLING}) -> Tensor",
    kernels.roi_align,
    lambda input, rois, scale, height, width, *_: input.new_empty((rois.shape[0], input.shape[1], height, width)),
)
_backward = define(
    f"roi_align_backward(Tensor grad, {_POOLING}, SymInt batch_size, SymInt channels, SymInt height, SymInt width, "
    f"{_SAMPLING}) -> Tensor",
    kernels.roi_align_backward,
    lambda grad, *arguments: grad.new_empty(arguments[4:8]),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.pooling, ctx.sampling, ctx.shape = inputs[2:5], inputs[-2:], inputs[0].shape


def _input_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _backward(grad, *ctx.saved_tensors, *ctx.pooling, *ctx.shape, *ctx.sampling), *[None] * 6


def _second_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    # The two ops are linear, and each is the transpose of the other.
    return _forward(grad, *ctx.saved_tensors, *ctx.pooling, *ctx.sampling), *[None] * 10


register_autograd(_forward, _input_gradient, _save)
register_autograd(_backward, _second_gradient, _save)


def roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """Runs `torchvision.ops.roi_align` on the fixed kernels. The boxes may be float32 beside half-precision input."""
    if not isinstance(boxes, Tensor):
        if any(image.dim() != 2 or image.shape[1] != 4 for image in boxes):
            raise AssertionError("each tensor in a list of boxes must have shape [L, 4]")
        # The batch index joins the boxes, so they need at least float32 to hold it exactly.
        wide = [image.to(torch.promote_types(image.dtype, torch.float32)) for image in boxes]
        boxes = torch.cat([torch.nn.functional.pad(image, (1, 0), value=i) for i, image in enumerate(wide)])
    elif boxes.dim() != 2 or boxes.shape[1] != 5:
        raise AssertionError(f"boxes must have shape [K, 5], but got {list(boxes.shape)}")
    height, width = output_size if isinstance(output_size, Sequence) else (output_size, output_size)
    return _forward(input, boxes, spatial_scale, height, width, sampling_ratio, aligned)
