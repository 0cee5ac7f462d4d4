"""What a sound kernel's arithmetic may lose, beyond one rounding of its result. Names are those of aten ops."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from gradlint.device.flags import Tf32Kind
from gradlint.torch_private import Given, op_name

# Autocast and TF32 shorten the operands of these ops. Each has the name of its TF32 flag.
PRODUCTS: dict[str, Tf32Kind] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "addmm", "addbmm", "baddbmm", "addmv"), "matmul"),
    "_grouped_mm": "matmul",
    **dict.fromkeys(("_addmm_activation", "_trilinear", "deform_conv2d", "_deform_conv2d_backward"), "matmul"),
    **dict.fromkeys(("convolution", "convolution_backward"), "conv"),
    **dict.fromkeys(("_cudnn_rnn", "miopen_rnn"), "rnn"),
}
# Each of these is one cuDNN kernel with a TF32 flag of its own, and matrix products on the host.
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
# Autocast narrows attention's mask too, where a finite value can become -inf before it reaches this op.
ATTENTION_SOFTMAX = "_safe_softmax"
# These return memory that nothing has written.
ALLOCATORS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
# These mean something else on a contiguous copy of their input.
READ_STRIDES = {"as_strided", "as_strided_copy", "as_strided_scatter"}


@cache
def is_pointwise(op: Any) -> bool:
    return torch.Tag.pointwise in op.tags


@cache
def saves_statistics(op: Any) -> bool:
    """Returns whether the results after an op's first are statistics, which a sound kernel keeps in float32."""
    return "backward" not in op_name(op).split("_")


def summed_length(op: Any, given: Given, result: Tensor) -> int:
    """Estimates how many terms are added up for one element of `result`.

    They lie along the op's `dim`, or else along those dimensions of an operand that the result does not have.
    """
    operands = [value for value in given.values() if isinstance(value, Tensor)]
    if is_pointwise(op) or not operands:
        return 1
    kept = Counter(result.shape)
    lengths = [prod((Counter(operand.shape) - kept).elements()) for operand in operands]
    if isinstance(dim := given.get("dim"), int):
        lengths += [operand.shape[dim] for operand in operands if -operand.dim() <= dim < operand.dim()]
    return max(lengths)


def _sum_of_exponentials(given: Given, results: Sequence[Tensor]) -> Sequence[Tensor]:
    """The largest term is 1, and adding each of the others to it may lose part of a rounding."""
    scores, dim = given["self"], given["dim"]
    count = scores.shape[dim] if isinstance(dim, int) and scores.dim() else scores.numel() // results[0].numel()
    return [results[0].new_tensor(1 + min(count / 4, 1024))]


def _logits(given: Given, results: Sequence[Tensor]) -> Sequence[Tensor]:
    """(1 - y) x + softplus(-x) cancels where x is negative. The reduction is 0 for none, 1 for mean and 2 for sum."""
    sizes = given["self"].clamp(max=0).abs()
    return [(sizes, sizes.mean(), sizes.sum())[given.get("reduction", 1)]]


def _centring(given: Given, results: Sequence[Tensor]) -> Sequence[Tensor]:
    """The mean is a few roundings off even where all values are equal, and 1 / std magnifies that in the output."""
    _, mean, rstd = results[:3]
    return [8 * (mean * rstd).abs().max(), 8 * mean.abs()] if mean.numel() and mean.shape == rstd.shape else []


def _centred_gradient(given: Given, results: Sequence[Tensor]) -> Sequence[Tensor]:
    """The input's gradient has the mean of grad_output taken out, and the rounding of that moves all of it one way."""
    return [results[0].square().mean().sqrt()] if given["output_mask"][0] else []


def _centred_over_batch(given: Given, results: Sequence[Tensor]) -> Sequence[Tensor]:
    """A batch norm's mean is a long sum, whose roundings add up as the square root of their number."""
    sizes = _centred_gradient(given, results)
    if not (sizes and given["train"]):
        return sizes
    by_channel = given["grad_out"].transpose(0, 1).flatten(1)
    gain = given["save_invstd"] if given["weight"] is None else given["save_invstd"] * given["weight"]
    drift = (by_channel.mean(1) * gain).abs() * by_channel.shape[1] ** 0.5 / 8
    return [sizes[0] + drift.view(-1, *[1] * (results[0].dim() - 2))]


def _coordinates(given: Given, results: Sequence[Tensor]) -> Sequence[Tensor]:
    """A coordinate is off by a rounding of the largest one, which moves the result by that share of a pixel's value."""
    longest = max(*given["output_size"], *results[0].shape[2:])
    return [longest * results[0].square().mean().sqrt()]


_RESAMPLERS = (
    "upsample_linear1d",
    "upsample_bilinear2d",
    "upsample_bicubic2d",
    "upsample_trilinear3d",
    "_upsample_bilinear2d_aa",
    "_upsample_bicubic2d_aa",
)
_NORMS = ("native_batch_norm", "_native_batch_norm_legit", "native_layer_norm", "native_group_norm")

# These ops form a value on the way that can be far larger than their result, as in log(1 + tiny), and lose a float32
# rounding of it. Each entry takes the arguments and the results, and returns the size of that value for each result.
LARGER_INTERMEDIATES: dict[str, Callable[[Given, Sequence[Tensor]], Sequence[Tensor]]] = {
    "_log_softmax": _sum_of_exponentials,
    "logsumexp": _sum_of_exponentials,
    "binary_cross_entropy_with_logits": _logits,
    "gelu": lambda given, results: [given["self"].abs()],
    "gelu_backward": lambda given, results: [(given["grad_output"] * given["self"].clamp(max=-1)).abs()],
    **dict.fromkeys(_NORMS, _centring),
    "native_batch_norm_backward": _centred_over_batch,
    **dict.fromkeys(("native_layer_norm_backward", "native_group_norm_backward"), _centred_gradient),
    **dict.fromkeys((*_RESAMPLERS, *(f"{name}_backward" for name in _RESAMPLERS)), _coordinates),
}


def _attention_weights(given: Given) -> Tensor:
    """Fused attention takes the weighted mean of a row's gradients from its own output, as that was rounded."""
    weights, gradients, dim = given["output"], given["grad_output"], given["dim"]
    return weights * (weights.square().sum(dim, keepdim=True) * gradients.square().mean(dim, keepdim=True)).sqrt()


# A sound half-precision kernel may compute part of these from an output that it has stored. Each entry takes the
# arguments, and returns the size of the value that the result loses a rounding of.
FROM_ROUNDED_OUTPUT: dict[str, Callable[[Given], Tensor]] = {"_softmax_backward_data": _attention_weights}


def _glu_backward(given: Given) -> Tensor:
    """torch stores the sigmoid in the input's dtype, where it may round to 1."""
    linear, gate = given["self"].chunk(2, given["dim"])
    sigmoid, grad_output = gate.sigmoid(), given["grad_output"]
    of_gate = torch.ops.aten.sigmoid_backward(grad_output * linear, sigmoid)
    return torch.cat([grad_output * sigmoid, of_gate], given["dim"])


def _convolution(given: Given) -> Tensor | None:
    """torch adds the bias to the result that cuDNN or MIOpen has rounded."""
    if given["bias"] is None:
        return None
    output = torch.ops.aten.convolution(**given | {"bias": None})
    return output.add_(given["bias"].view(-1, *[1] * (output.dim() - 2)))


def _foreach_norm(given: Given) -> list[Tensor]:
    """Each tensor's norm is a long sum of its own."""
    return [torch.linalg.vector_norm(tensor, given.get("ord", 2), dtype=given.get("dtype")) for tensor in given["self"]]


# These ops are several kernels, with a rounding after each. An entry takes the arguments and runs those kernels, or
# returns None where these arguments need only one.
SEVERAL_KERNELS: dict[str, Callable[[Given], Any]] = {
    "glu_backward": _glu_backward,
    "convolution": _convolution,
    "_foreach_norm": _foreach_norm,
}

# These return one of their input's values, with no rounding. Their backward finds it again by comparing the two.
EXTREMES = {"amax", "amin", "aminmax", "max", "min", "median", "nanmedian"}

# With p=inf, these find the largest difference again by its equality with their last argument, the saved distance.
# Rounding that alone would part the two, as no real kernel does, so each entry computes it anew.
SAVED_DISTANCES: dict[str, Callable[[Given], Tensor]] = {
    "_cdist_backward": lambda given: torch.ops.aten._cdist_forward(given["x1"], given["x2"], torch.inf, None),
    "_pdist_backward": lambda given: torch.ops.aten._pdist_forward(given["self"], torch.inf),
}
