"""Confirms each kind of finding in docs/ops.md with neither gradlint nor OpInfo.

Every derivative is held against differences of the float64 forward. A test skips where this torch lacks the fault.
"""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jvp

HALF, BFLOAT, SINGLE, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64
# The faults were confirmed on this release. On it, a test that finds nothing fails.
CONFIRMED_ON = "2.14.1"

pytestmark = [pytest.mark.usefixtures("one_thread"), pytest.mark.filterwarnings("ignore")]


def randn(*shape, seed=0):
    return torch.randn(shape, dtype=DOUBLE, generator=torch.Generator().manual_seed(seed))


def number(value):
    return torch.tensor([value], dtype=DOUBLE)


def error(got, expected):
    assert expected.isfinite().all()
    return float(((got.double() - expected).norm() / expected.norm()).nan_to_num(torch.inf, torch.inf))


@torch.no_grad()
def differences(fn, x, grad_output):
    """Returns the gradient of the float64 forward, element by element."""
    slopes = torch.zeros(x.numel(), dtype=DOUBLE)
    for index, value in enumerate(x.flatten().tolist()):
        step = torch.zeros_like(slopes).index_fill(0, torch.tensor(index), 1e-6 * (abs(value) or 1)).view_as(x)
        slopes[index] = ((fn(x + step) - fn(x - step)) * grad_output).sum() / (2 * step.sum())
    return slopes.view_as(x)


def gradient(fn, x, dtype=DOUBLE, scale=None):
    """Returns the error of a gradient that fits the dtype. With `scale`, grad_output is that number throughout."""
    leaf = x.to(dtype).requires_grad_()
    output = fn(leaf)
    grad_output = (randn(*output.shape, seed=9) if scale is None else torch.full(output.shape, scale)).to(dtype)
    expected = differences(fn, leaf.detach().double(), grad_output.double())
    assert expected.abs().max() < torch.finfo(dtype).max
    return error(torch.autograd.grad(output, leaf, grad_output)[0], expected)


def forward(fn, x, dtype):
    expected = fn(x.to(dtype).double())
    assert expected.abs().max() < torch.finfo(dtype).max
    return error(fn(x.to(dtype)), expected)


def tangent(fn, x, direction=None):
    along = randn(*x.shape, seed=7) if direction is None else direction
    return error(jvp(fn, (x,), (along,))[1], (fn(x + 1e-6 * along) - fn(x - 1e-6 * along)) / 2e-6)


def tangent_of_tangent(fn, x):
    return tangent(lambda point: jvp(fn, (point,), (randn(*x.shape, seed=8),))[1], x)


def tangent_of_gradient(fn, x):
    return tangent(grad(lambda point: fn(point).sin().sum()), x)


def eig_with_a_large_gradient():
    def gradient_at(scale):
        matrix = randn(5, 5).float().requires_grad_()
        (torch.linalg.eig(matrix)[1].abs() * randn(5, 5, seed=1).float() * scale).sum().backward()
        return matrix.grad

    assert gradient_at(1.0).isfinite().all()
    try:
        gradient_at(2.0**24)
    except RuntimeError as raised:
        return float("ill-defined" in str(raised))
    return 0.0


MATRIX = randn(4, 4) + 3 * torch.eye(4)
FACTORS = randn(3, 3, 3).tril() + 3 * torch.eye(3)
INDEX = torch.tensor([0, 0, 0, 1])
SIGNED_WEIGHTS = torch.tensor([5.21875, -3.203125, 0.4453125])
TARGETS = torch.tensor([2, 0, 1, 0, 0, 0, 2, 2, 1, 1, 1, 1, 1, 1, 2]).view(1, 3, 5)


def scatter_prod(source):
    return source.new_ones(2).scatter_reduce(0, INDEX, source, "prod", include_self=False)


def reduced_without_self(op, how, source):
    return op(torch.ones_like(source), 0, INDEX[:1], source, how, include_self=False)


def divided(x, divisor):
    return x.div(torch.full_like(x, divisor), rounding_mode="trunc")


def grid_sample(rank, grid):
    return F.grid_sample(randn(1, 1, *[24] * rank).bfloat16().to(grid.dtype), grid, align_corners=False)


def attention_layer(x):
    weight, out = (32 * torch.eye(2, dtype=x.dtype)).repeat(3, 1), torch.eye(2, dtype=x.dtype)
    return F.multi_head_attention_forward(x, x, x, 2, 1, weight, None, None, None, False, 0.0, out, None)[0]


def chunked_loss(x):
    options = torch.nn.LinearCrossEntropyOptions(allow_retain_graph=True, batch_chunk_size=2)
    return F.linear_cross_entropy(x, torch.eye(2, dtype=x.dtype), torch.tensor([0]), options=options)


def chunked_second_derivative():
    @torch.enable_grad()
    def first_gradient(x):
        leaf = x.requires_grad_()
        # The square keeps the gradient in the graph, whatever the loss does.
        return torch.autograd.grad(chunked_loss(leaf) + 1e-3 * leaf.square().sum(), leaf, create_graph=True)[0]

    return gradient(first_gradient, randn(1, 2))


def reflectors(seed):
    tau = 40 * randn(5, seed=seed + 100)
    return gradient(lambda A: torch.linalg.householder_product(A, tau), 40 * randn(6, 5, seed=seed))


def read_many(x):
    return torch.ops.aten._unsafe_masked_index(x, torch.ones(4096, dtype=torch.bool), [INDEX[:1].repeat(4096)], 0)


def put_many(values):
    mask, index = torch.ones(len(values), dtype=torch.bool), torch.zeros(len(values), dtype=torch.long)
    return torch.ops.aten._unsafe_masked_index_put_accumulate(values.new_zeros(1), mask, [index], values)


# By the name of the kind: functions that each return a relative error, and the least error that confirms the kind.
KINDS = {
    "shared-rhs": (0.1, [lambda: tangent(lambda L: torch.cholesky_solve(randn(3, 3), L.tril()), FACTORS)]),
    "unread-triangle": (0.1, [lambda: tangent(lambda A: torch.triangular_solve(randn(4, 2), A)[0], MATRIX)]),
    "as-strided-scatter": (
        0.1,
        [lambda: gradient(lambda x: torch.as_strided_scatter(x, x.new_ones(2), (2,), (1,)), randn(6))],
    ),
    "nested-tangent-linalg": (
        0.05,
        [
            partial(tangent_of_tangent, fn, MATRIX)
            for fn in (
                torch.linalg.det,
                lambda A: torch.logdet(A @ A.mT),
                lambda A: torch.linalg.slogdet(A)[1],
                lambda A: torch.linalg.solve(A, randn(4, 2)),
                lambda A: torch.linalg.solve_ex(A, randn(4, 2))[0],
                lambda A: torch.linalg.tensorsolve(A.view(4, 2, 2), randn(4)),
                lambda A: torch.linalg.householder_product(A, randn(4)),
            )
        ],
    ),
    "nested-tangent-norms": (
        0.05,
        [
            partial(tangent_of_tangent, fn, randn(2, 3, 4))
            for fn in (
                lambda x: F.layer_norm(x, (4,)),
                lambda x: F.batch_norm(x, None, None, training=True),
                F.instance_norm,
            )
        ],
    ),
    "scatter-prod-hessian": (0.05, [lambda: tangent_of_gradient(scatter_prod, randn(4))]),
    "eig-large-gradient": (0.5, [eig_with_a_large_gradient]),
    "matrix-exp-half": (1.0, [partial(forward, torch.matrix_exp, randn(4, 4), dtype) for dtype in (HALF, BFLOAT)]),
    "matrix-exp-large-gradient": (0.01, [lambda: gradient(torch.matrix_exp, randn(4, 4), SINGLE, 2.0**40)]),
    "chunked-second-derivative": (0.5, [chunked_second_derivative]),
    "large-reflectors": (1e-3, [lambda: max(map(reflectors, range(8)))]),
    "excluded-self-tie": (
        0.4,
        [
            partial(gradient, partial(reduced_without_self, op, how), number(1.0))
            for op in (torch.scatter_reduce, torch.index_reduce)
            for how in ("amax", "amin")
        ],
    ),
    "nextafter-tie": (0.5, [lambda: gradient(lambda x: torch.nextafter(x, number(1.0)), number(1.0))]),
    "atan2-overflow": (
        1.0,
        [lambda: gradient(lambda x: torch.atan2(x, number(0.002).to(x.dtype)), number(0.002), HALF)],
    ),
    "soft-margin-overflow": (
        1.0,
        [
            partial(gradient, lambda x: F.soft_margin_loss(x, -torch.ones_like(x)), number(at), dtype)
            for at, dtype in ((12.0, HALF), (100.0, SINGLE))
        ],
    ),
    "power-overflow": (
        1.0,
        [
            lambda: gradient(lambda x: x.pow(torch.full_like(x, 7)), number(4.8), HALF, 0.25),
            lambda: gradient(lambda x: torch.full_like(x, 8) ** x, number(5.25), HALF, 0.25),
            lambda: gradient(lambda x: x.pow(torch.full_like(x, 64)), number(3.9), SINGLE, 0.01),
        ],
    ),
    "derivative-overflow": (
        1.0,
        [
            partial(gradient, fn, number(at), HALF, 0.01)
            for fn, at in (
                (torch.reciprocal, 0.002),
                (torch.rsqrt, 0.0002),
                (lambda x: torch.ones_like(x) / x, 0.002),
                (lambda x: 1.0 / x, 0.002),
                (torch.digamma, 0.002),
                (partial(torch.polygamma, 0), 0.002),
                (torch.tan, 1.5703125),
                (lambda x: torch.linalg.vector_norm(x.repeat(2), -2.1), 0.02),
                (lambda x: F.gaussian_nll_loss(torch.ones_like(x), torch.zeros_like(x), x), 0.002),
                (torch.sinh, 12.5),
                (torch.expm1, 12.0),
                (lambda x: torch.ldexp(x, torch.full_like(x, 17)), 0.001),
            )
        ],
    ),
    "product-overflow": (
        1.0,
        [
            lambda: gradient(lambda x: torch.masked.prod(x, 0), randn(3) + 50, HALF, 1.0),
            lambda: gradient(
                lambda x: F.binary_cross_entropy(x, torch.ones_like(x)), 0.004 + 0 * randn(8), HALF, 512.0
            ),
            lambda: gradient(lambda x: x.new_ones(2).index_reduce(0, INDEX, x, "prod"), randn(4) + 50, HALF, 1.0),
            lambda: gradient(lambda x: torch.masked.cumprod(x, 0), randn(3) + 50, HALF, 1.0),
            lambda: gradient(
                lambda x: torch.linalg.multi_dot([x * 0 + 300, x * 0 + 300, x]), number(0.01)[None], HALF, 0.01
            ),
            lambda: gradient(attention_layer, 16 + randn(3, 1, 2) / 8, HALF, 1.0),
        ],
    ),
    "squares-out-of-range": (
        0.9,
        [
            lambda: forward(lambda x: torch.masked.var(x, 0), 40 * randn(100), HALF),
            lambda: gradient(lambda x: torch.masked.std(x, 0), 40 * randn(100), HALF),
            lambda: gradient(torch.corrcoef, randn(2, 4) / 10_000, HALF),
            lambda: gradient(lambda x: F.cosine_embedding_loss(x[0], x[1], torch.ones(1)), randn(2, 1, 4) / 200, HALF),
        ],
    ),
    "rounded-quotient": (
        0.1,
        [
            lambda: forward(lambda x: divided(x, 1.0009765625), number(3.001953125).repeat(2), HALF),
            lambda: gradient(lambda x: torch.full_like(x, 3.015625).fmod(x), number(1.0078125).repeat(2), BFLOAT),
        ],
    ),
}

# These kinds lose precision. On each input, the half-precision kernel is far worse than the exact result, rounded.
LOSSES = {
    "few-to-normalise": [
        (lambda x: F.layer_norm(x, (2,)), torch.tensor([[-8.4765625, -1.765625]]), HALF, "gradient"),
        (lambda x: F.group_norm(x, 1), randn(1, 8) + 30, BFLOAT, "gradient"),
        (lambda x: F.batch_norm(x, None, None, training=True), randn(8, 1) + 30, BFLOAT, "gradient"),
    ],
    "half-grid": [(partial(grid_sample, rank), randn(1, *[3] * rank, rank) / 3, BFLOAT, "forward") for rank in (2, 3)],
    "half-sums": [
        (read_many, number(1.0), BFLOAT, "gradient"),
        (put_many, randn(512).abs(), BFLOAT, "forward"),
        (lambda x: F.nll_loss(x, TARGETS, SIGNED_WEIGHTS.to(x.dtype)), randn(1, 3, 3, 5), BFLOAT, "forward"),
        (
            lambda x: F.conv3d(x, randn(1, 1, 4, 4, 4).half().to(x.dtype), padding=3, dilation=2),
            randn(1, 1, 9, 9, 9),
            HALF,
            "gradient",
        ),
    ],
    "confident-prediction": [
        (lambda x: F.cross_entropy(x, torch.tensor([0])), torch.tensor([[7.0, 0.0]]), BFLOAT, "gradient"),
        (chunked_loss, torch.tensor([[12.0, 0.0]]), SINGLE, "forward"),
    ],
    "half-steps": [
        (lambda x: F.soft_margin_loss(x, torch.full_like(x, -2.5625)), number(-6.0625), BFLOAT, "gradient"),
        (lambda x: torch.logit(x, 0.6), number(0.9), BFLOAT, "forward"),
        (torch.special.i0e, randn(20) / 200, BFLOAT, "forward"),
        (lambda x: torch.logaddexp(x, torch.zeros_like(x)), number(-12.0), HALF, "gradient"),
        (
            lambda x: F.binary_cross_entropy_with_logits(x, torch.zeros_like(x), reduction="none"),
            number(-6.0),
            HALF,
            "forward",
        ),
    ],
}


def in_half_and_rounded(fn, x, dtype, part):
    """Returns the error of the half-precision kernel, and that of the exact result once it is rounded."""
    x = x.to(dtype).double()
    if part == "forward":
        return forward(fn, x, dtype), error(fn(x).to(dtype), fn(x))
    exact = differences(fn, x, randn(*fn(x).shape, seed=9).to(dtype).double())
    return gradient(fn, x, dtype), error(exact.to(dtype), exact)


def confirm(shows, found):
    if not shows and not torch.__version__.startswith(CONFIRMED_ON):
        pytest.skip(f"this torch does not have the fault: {found}")
    assert shows, found


def measured(measure):
    try:
        return measure()
    except (RuntimeError, AttributeError) as raised:
        return confirm(False, raised)


@pytest.mark.parametrize(("kind", "index"), [(k, i) for k, (_, each) in KINDS.items() for i in range(len(each))])
def test_a_wrong_result(kind, index):
    least, measures = KINDS[kind]
    found = measured(measures[index])
    confirm(found >= least, found)


@pytest.mark.parametrize(("kind", "index"), [(k, i) for k, each in LOSSES.items() for i in range(len(each))])
def test_lost_precision(kind, index):
    found, rounding = measured(partial(in_half_and_rounded, *LOSSES[kind][index]))
    confirm(found > 3 * rounding, (found, rounding))


def test_the_measures_clear_sound_ops():
    def fn(x):
        return (x @ x).tanh()

    assert (
        max(measure(fn, randn(3, 3)) for measure in (gradient, tangent, tangent_of_tangent, tangent_of_gradient)) < 1e-6
    )
    found, rounding = in_half_and_rounded(torch.sin, randn(64), HALF, "gradient")
    assert found < 3 * rounding
