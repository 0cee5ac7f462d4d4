"""Which ops can make a NaN or an Inf from finite values, and what their autograd nodes save that shows it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Domain(NamedTuple):
    """The inputs on which an op and its gradient are finite."""

    # These are the public functions, and the autograd nodes that they make.
    ops: str
    nodes: str
    # This completes "it was given".
    edge: str
    advice: str
    # `margin` takes the values that the node saved under these names. It returns a number that is 0 or less if an
    # input was at the edge or past it, or None if this use of the op has no edge. Some ops save nothing that shows it.
    saved: tuple[str, ...] = ()
    margin: Callable[..., Tensor | float | None] = lambda: None
    # At the edge the result is still finite, and only the gradient is not.
    spares_result: bool = False
    # Most uses of the op, such as a square or a division by a number, cannot reach the edge.
    is_mostly_safe: bool = False
    # Past the edge the exact result is still finite, and only too large for its dtype.
    overflows: bool = False


def _least(tensor: Tensor) -> Tensor:
    return tensor.amin()


def _divisor_margin(divisor: Tensor) -> Tensor | None:
    is_python_number = divisor.is_cpu and not divisor.dim() and divisor.dtype in (torch.float64, torch.int64)
    return None if is_python_number and divisor.item() else divisor.abs().amin()


def _base_margin(base: Tensor, exponent: Any) -> Tensor | None:
    if exponent % 1:
        return base.amin() + torch.finfo(base.dtype).tiny * (exponent > 1)
    return base.abs().amin() if exponent < 0 else None


DOMAINS = (
    Domain(
        "sqrt",
        "SqrtBackward0",
        "0, where its gradient is infinite, or a negative number",
        "clamp what is under the root to a small positive number, even where torch.where drops the result. For a"
        " distance use torch.linalg.vector_norm, whose gradient at 0 is 0",
        ("result",),
        _least,
        spares_result=True,
    ),
    Domain(
        "log log2 log10",
        "LogBackward0 Log2Backward0 Log10Backward0",
        "0 or a negative number",
        "clamp its input to a small positive number, or after a softmax or sigmoid use log_softmax or logsigmoid",
        ("self",),
        _least,
    ),
    Domain("log1p", "Log1PBackward0", "-1 or less", "clamp its input to above -1", ("self",), lambda x: x.amin() + 1),
    Domain(
        "div true_divide truediv",
        "DivBackward0",
        "a divisor of 0",
        "add a small epsilon to the divisor, or if it is a count, clamp it to at least 1",
        ("other",),
        _divisor_margin,
        is_mostly_safe=True,
    ),
    Domain(
        "reciprocal rdiv",
        "ReciprocalBackward0",
        "a divisor of 0, or too near it",
        "add a small epsilon to the divisor",
        ("result",),
        lambda result: torch.finfo(result.dtype).max - result.abs().amax(),
    ),
    Domain(
        "pow",
        "PowBackward0",
        "a base of 0 or less, with a fractional or negative exponent",
        "clamp its base to a small positive number",
        ("self", "exponent"),
        _base_margin,
        is_mostly_safe=True,
    ),
    Domain(
        "acos asin atanh arccos arcsin arctanh",
        "AcosBackward0 AsinBackward0 AtanhBackward0",
        "a value of size 1 or more",
        "clamp its input to a little inside -1 and 1",
        ("self",),
        lambda x: 1 - x.abs().amax(),
    ),
    Domain(
        "exp expm1",
        "ExpBackward0 Expm1Backward0",
        "a value whose exponential is past the range of its dtype",
        "clamp its input, or stay with logarithms by way of logsumexp or softplus",
        ("result",),
        lambda result: torch.finfo(result.dtype).max - result.amax(),
        overflows=True,
    ),
    Domain(
        "cross_entropy nll_loss",
        "NllLossBackward0 NllLoss2DBackward0",
        "only targets that it ignores, so its mean is 0 / 0",
        "skip a batch that has no label, or sum the loss and divide by a count that is clamped to at least 1",
        ("total_weight", "reduction"),
        lambda total_weight, reduction: total_weight.clone() if reduction == 1 else None,  # 1 is "mean".
        is_mostly_safe=True,
    ),
    Domain(
        "mean",
        "MeanBackward0 MeanBackward1",
        "an empty tensor",
        "sum it, and divide by a count that is clamped to at least 1",
        ("self_sym_numel",),
        float,
        is_mostly_safe=True,
    ),
    Domain(
        "softmax log_softmax",
        "SoftmaxBackward0 LogSoftmaxBackward0",
        "a row that is wholly -inf",
        "leave one position of each row unmasked, or mask with a large finite number",
    ),
    Domain(
        "ctc_loss",
        "CtcLossBackward0 CtcLossBackward1 CudnnCtcLossBackward0 CudnnCtcLossBackward1",
        "a target that is too long for its input",
        "drop that sample, or pass zero_infinity=True",
    ),
    Domain("rsqrt", "RsqrtBackward0", "0 or a negative number", "add a small epsilon to its input"),
    Domain("std var", "StdBackward0 VarBackward0", "a single element", "give it two or more, or pass correction=0"),
)
DOMAIN_OF_NODE = {name: domain for domain in DOMAINS for name in domain.nodes.split()}
DOMAIN_OF_OP = {name: domain for domain in DOMAINS for name in domain.ops.split()}

# A norm saves one number for each row or channel, which is finite only if all of its input is. So a few small tensors
# show how far through a large model a NaN had come. These map a node to the name of its mean.
SAVED_MEANS = dict.fromkeys(
    (
        "NativeLayerNormBackward0",
        "NativeGroupNormBackward0",
        "NativeBatchNormBackward0",
        "CudnnBatchNormBackward0",
        "MiopenBatchNormBackward0",
    ),
    "result1",
)
# These save a reciprocal, which an infinite input makes 0.
SAVED_RECIPROCALS = {"RsqrtBackward0": "result", "FusedRmsNormBackward0": "result1"}
# These turn an Inf into a finite number, so their results do not show that their inputs were finite.
SATURATING = frozenset({"TanhBackward0", "SigmoidBackward0", "HardtanhBackward0", "ClampBackward1"})
# Under these names a node saves a tensor that needs no gradient, and that may be the program's data.
SAVED_DATA = ("target", "input", "self", "other", "mat1")
