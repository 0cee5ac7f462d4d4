"""Where torch's gradient is by design not the plain derivative of its forward.

Each convention is a formula that has the op's value at the point under test, and whose derivative there is the gradient
that torch documents. Differences are taken of that formula, so the op is still examined, and so is all around it.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from gradlint.op_rules.branches import SELECTIONS, selected
from gradlint.torch_private import Given, in_function_forward

# Returns the value that a tensor had at the point under test, before the inputs were moved. It acts like `detach`.
Fixed = Callable[[Tensor], Tensor]
# Takes a function that runs the op on named arguments, those arguments, and `fixed`. It returns the op's result.
Convention = Callable[[Callable[[Given], Any], Given, Fixed], Any]

aten = torch.ops.aten


def _symmetric(run: Callable[[Given], Any], given: Given, fixed: Fixed) -> Any:
    """The op reads one triangle of its input, and its gradient is for changes that keep the matrix symmetric."""
    name, matrix = next(iter(given.items()))
    start = fixed(matrix)
    change = matrix - start
    return run(given | {name: start + (change + change.mH) / 2})


def _pinv(run: Callable[[Given], Any], given: Given, fixed: Fixed) -> Any:
    """With `hermitian` the op reads one triangle, and its gradient is still for a change of the whole matrix."""
    if not given.get("hermitian"):
        return run(given)
    start = fixed(given["self"])
    return run(given | {"self": start.tril() + start.tril(-1).mH + (given["self"] - start), "hermitian": False})


@cache
def _has_gradient_for_whole_factor(solves: bool) -> bool:
    """Measures whether this torch gives a gradient to the triangle of a Cholesky factor that the op does not read."""

    def measure() -> bool:
        factor = torch.tensor([[2.0, 0.0], [1.0, 3.0]], dtype=torch.float64, device="cpu", requires_grad=True)
        result = torch.cholesky_solve(torch.ones_like(factor), factor) if solves else torch.cholesky_inverse(factor)
        return bool(torch.autograd.grad(result.sum(), factor)[0][0, 1])

    # Conventions run inside a dispatch mode, where autograd is off. A new thread is free of both.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(measure).result()


def _factor(run: Callable[[Given], Any], given: Given, fixed: Fixed) -> Any:
    """The op reads one triangle of a Cholesky factor, and its gradient may be for the product of the whole matrix."""
    solves = "input2" in given
    if not _has_gradient_for_whole_factor(solves):
        return run(given)
    name = "input2" if solves else "self"
    upper, start = given.get("upper", False), fixed(given[name])
    factor = (start.triu() if upper else start.tril()) + (given[name] - start)
    inverse = torch.linalg.inv(factor.mH @ factor if upper else factor @ factor.mH)
    value = inverse @ given["self"] if solves else inverse
    return fixed(run(given)) + (value - fixed(value))


def _ctc_loss(run: Callable[[Given], Any], given: Given, fixed: Fixed) -> Any:
    """The gradient includes that of the sum of the probabilities, which the log_softmax before it takes out again.

    Where they do not sum to 1, no log_softmax came before it, and that gradient is simply wrong.
    """
    loss, *rest = run(given)
    probabilities = given["log_probs"].exp()
    lengths = torch.as_tensor(given["input_lengths"], device=probabilities.device)
    live = torch.arange(len(probabilities), device=probabilities.device)[:, None] < lengths
    sums = probabilities.sum(-1)
    total = sums.where(live & ((fixed(sums) - 1).abs() < 0.02), 0.0).sum(0)
    return loss + (total - fixed(total)), *rest


def _table_rows(run: Callable[[Given], Any], given: Given, fixed: Fixed) -> Any:
    """The padding row gets no gradient, and `scale_grad_by_freq` divides each row's by how often it is looked up."""
    table, padding = given["weight"], given.get("padding_idx", -1)
    if padding < 0 and not given.get("scale_grad_by_freq"):
        return run(given)
    shares = table.new_ones(len(table), 1)
    if given.get("scale_grad_by_freq"):
        shares /= given["indices"].flatten().bincount(minlength=len(table)).clamp(min=1)[:, None]
    if padding >= 0:
        shares[padding] = 0
    start = fixed(table)
    return run(given | {"weight": start + (table - start) * shares})


def _max_norm(run: Callable[[Given], Any], given: Given, fixed: Fixed) -> Any:
    """`max_norm` rescales rows in place, and the gradient is with respect to the rescaled table."""
    table = given["self"]
    change = table - fixed(table)
    return table.copy_(fixed(run(given)) + change)


def _gamma(run: Callable[[Given], Any], given: Given, fixed: Fixed) -> Any:
    """A sample's gradient comes from its distribution, by implicit reparameterisation."""
    sample, start = run(given), fixed(given["self"])
    return sample + aten._standard_gamma_grad(start, sample) * (given["self"] - start)


def _dirichlet(run: Callable[[Given], Any], given: Given, fixed: Fixed) -> Any:
    """As for a gamma sample, and the parts of a sample keep their sum of 1."""
    sample, start = run(given), fixed(given["self"])
    total = start.sum(-1, keepdim=True).expand_as(start)
    change = aten._dirichlet_grad(sample, start, total) * (given["self"] - start)
    return sample + change - sample * change.sum(-1, keepdim=True)


def _unpool(run: Callable[[Given], Any], given: Given, fixed: Fixed) -> Any:
    """Values with the same index, as overlapping windows give, overwrite each other and yet each gets the gradient."""
    result, dims = fixed(run(given)).contiguous(), len(given["output_size"])
    change = given["self"] - fixed(given["self"])
    return result.flatten(-dims).scatter_add(-1, given["indices"].flatten(-dims), change.flatten(-dims)).view_as(result)


def _selection(name: str, run: Callable[[Given], Any], given: Given, fixed: Fixed) -> Any:
    """The gradient is for the elements that the op names, however many others tie with them or nearly do.

    A custom Function may share its gradient among ties, so there the op is left as it is.
    """
    result = run(given)
    if not isinstance(result, tuple) or in_function_forward() or not result[0].numel():
        return result
    indices = fixed(result[1])
    return result[0].copy_(selected(name, given, indices)), indices


def _fake_quantize(run: Callable[[Given], Any], given: Given, fixed: Fixed) -> Any:
    """The gradient goes straight through the rounding, for the elements that the op's mask says are in range."""
    result, in_range = map(fixed, run(given))
    return result + (given["self"] - fixed(given["self"])) * in_range, in_range


CONVENTIONS: dict[str, Convention] = {
    **dict.fromkeys(("cholesky", "linalg_cholesky_ex", "_linalg_eigh", "linalg_matrix_sqrth"), _symmetric),
    "linalg_pinv": _pinv,
    **dict.fromkeys(("cholesky_solve", "cholesky_inverse"), _factor),
    "_ctc_loss": _ctc_loss,
    **dict.fromkeys(("embedding", "_embedding_bag"), _table_rows),
    "embedding_renorm_": _max_norm,
    "_standard_gamma": _gamma,
    "_sample_dirichlet": _dirichlet,
    **dict.fromkeys(("max_unpool2d", "max_unpool3d"), _unpool),
    **{name: partial(_selection, name) for name in SELECTIONS},
    "fake_quantize_per_tensor_affine_cachemask": _fake_quantize,
    "fake_quantize_per_channel_affine_cachemask": _fake_quantize,
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": _fake_quantize,
    "_fused_moving_avg_obs_fq_helper": _fake_quantize,
}

# Where each of these elementwise ops has its kinks: at a number, or at the argument of this name.
_KINKS: dict[str, tuple[float | str, ...]] = {
    **dict.fromkeys(("relu", "leaky_relu", "_prelu_kernel", "elu", "abs"), (0.0,)),
    **dict.fromkeys(("hardswish", "hardsigmoid"), (-3.0, 3.0)),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), ("min", "max")),
    # An argument that has its default is not given. To name a kink that an op does not have does no harm.
    "hardtanh": ("min_val", "max_val", -1.0, 1.0),
}
KINKS = {name + suffix: kinks for name, kinks in _KINKS.items() for suffix in ("", "_")}


def on_own_side(name: str, run: Callable[[Given], Any], given: Given, fixed: Fixed) -> Tensor:
    """Runs an op of KINKS, and keeps each element on the side of the kink that it started on, as its gradient does.

    Among millions of activations, a few cross a kink at any step. Each gets the opposite of the change that the same
    step backwards gives. An element that starts exactly on a kink has no side, and is left as it is.
    """
    moved, start = given["self"], fixed(given["self"])
    crossed = torch.zeros_like(moved, dtype=torch.bool)
    for kink in (given.get(kink) if isinstance(kink, str) else kink for kink in KINKS[name]):
        if isinstance(kink, int | float):
            crossed |= ((start > kink) & (moved < kink)) | ((start < kink) & (moved > kink))
    if not crossed.any():
        return run(given)
    backwards = run(given | {"self": 2 * start - moved})
    continued = 2 * run(given | {"self": start}) - backwards
    result = run(given)
    return result.copy_(continued.where(crossed, result))


# The tangent of these ops is for a matrix that stays symmetric or triangular.
READ_ONE_TRIANGLE = {name for name, convention in CONVENTIONS.items() if convention in (_symmetric, _pinv, _factor)}

# torch's own Python functions that hide part of their forward from autograd on purpose: a hard Gumbel sample, and the
# power iteration of both forms of spectral norm.
CUTS_BY_DESIGN = {"gumbel_softmax", "compute_weight", "_power_method"}

# These are flat between jumps, so a gradient through one is a surrogate, such as going straight through it.
ROUNDINGS = {name + suffix for name in ("round", "floor", "ceil", "trunc", "sign", "sgn") for suffix in ("", "_")}
_STEPS = ROUNDINGS | {"ge", "gt", "le", "lt", "ge_", "gt_", "le_", "lt_", "heaviside", "bernoulli", "floor_divide"}
_STEPS |= {"argmax", "argmin", "max", "min", "topk", "sort", "bucketize"}


def is_step(name: str, kwargs: Given) -> bool:
    """Returns whether this op on floats has a result that is flat between jumps, as a cast to 8 bits or less has."""
    if name == "_to_copy":
        return "dtype" in kwargs and (not kwargs["dtype"].is_floating_point or kwargs["dtype"].itemsize == 1)
    return name in _STEPS or kwargs.get("rounding_mode") is not None


# A finite mask can absorb a whole row of scores, even in float64. The forward is then flat and the gradient is not.
# Differences follow what it absorbs from one of these additions to the softmax.
ADDITIONS = {"add", "add_"}
SOFTMAXES = {"_softmax", "_safe_softmax"}
