"""Forward-mode and second derivatives: faults are found, sound functions pass, and a missing mode is a skip."""

from dataclasses import replace
from functools import partial

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from gradlint.call.binding import BoundFunction
from gradlint.call.call import Call
from gradlint.call.tensors import drawn_grad_output
from gradlint.device.generators import generators_preserved
from gradlint.errors import Unsupported
from gradlint.oracle.higher_order import judge_forward_mode, judge_second_order
from gradlint.results import Cause

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")
CPU = torch.device("cpu")


def judged(judge, fn, *inputs, reference=None):
    """Judges the Call that `check` builds."""
    inputs = tuple(t.detach().requires_grad_(t.is_floating_point()) for t in inputs)
    with BoundFunction(fn, inputs) as bound, generators_preserved(CPU) as generators:
        call = Call(partial(bound.call, fn), bound.inputs, drawn_grad_output, generators=generators)
        call = replace(call, formula=reference and partial(bound.call, reference))
        return judge(call, call.run())


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def with_zeros(*shape):
    return normal(*shape) * (normal(*shape, seed=1) > -0.3)


def sine(*, jvp=1.0, second=1.0, native=False):
    """Returns a sine whose tangent and second derivative have these factors. A native one computes in NumPy."""

    def compute(name, x):
        if not native:
            return getattr(torch, name)(x)
        assert x.dtype == torch.float32
        return torch.from_numpy(getattr(numpy, name)(x.detach().numpy()))

    class Cosine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return compute("cos", x)

        @staticmethod
        def backward(ctx, grad):
            return -second * grad * compute("sin", *ctx.saved_tensors)

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.save_for_forward(x)
            return compute("sin", x)

        @staticmethod
        def backward(ctx, grad):
            return grad * Cosine.apply(*ctx.saved_tensors)

        @staticmethod
        def jvp(ctx, tangent):
            return jvp * tangent * compute("cos", *ctx.saved_tensors)

    return Sine.apply


def power(exponent, decorate=lambda backward: backward):
    class Power(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x.detach().numpy()
            return torch.from_numpy(ctx.x**exponent).clone()

        @staticmethod
        @decorate
        def backward(ctx, grad):
            return torch.from_numpy(grad.detach().numpy() * exponent * ctx.x ** (exponent - 1))

    return Power.apply


SPD = normal(4, 4) @ normal(4, 4).T + 4 * torch.eye(4)
SOUND = {
    "relu at zeros": (lambda x: x.relu().square(), with_zeros(6, 8)),
    "sum of abs at zeros": (lambda x: x.abs().sum(), with_zeros(6, 8)),
    "elu at zeros": (F.elu, with_zeros(6, 8)),
    "max with ties": (lambda x: x.max(-1).values.sin() + x.amax(-1), normal(6, 8).round()),
    "median with ties": (lambda x: x.median().exp(), torch.tensor([0.5, 0.5, 0.5, 2.0, -1.0])),
    "dropout": (lambda x: F.dropout(x, 0.5).tanh(), normal(6, 8)),
    "padding": (lambda i, w: F.embedding(i, w, padding_idx=1).sin(), torch.arange(8) % 4, normal(4, 5)),
    "cholesky": (torch.linalg.cholesky, SPD),
    "eigvalsh": (torch.linalg.eigvalsh, SPD),
    "in place": (lambda x: x.mul_(2).sigmoid_(), normal(6, 8)),
    "linear": (lambda x: 3 * x, normal(5)),
    "strided": (lambda x, y: (x * y).tanh(), normal(8, 12)[:, ::2], normal(1, 6).expand(8, 6)),
    "bfloat16": (lambda x: x.softmax(-1), normal(6, 32, dtype=torch.bfloat16)),
    "module": (torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Softmax(0), torch.nn.GELU()), normal(16, 8)),
    "custom": (sine(), normal(6, 8)),
    "native": (sine(native=True), normal(6, 8)),
}


@pytest.mark.parametrize("judge", [judge_forward_mode, judge_second_order])
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_function_passes(judge, name):
    verdict = judged(judge, *SOUND[name])
    assert verdict.status == "pass", verdict.message


@pytest.mark.parametrize("reference", [None, torch.sin])
@pytest.mark.parametrize("native", [False, True])
def test_a_wrong_tangent_fails(native, reference):
    verdict = judged(judge_forward_mode, sine(jvp=1.4, native=native), normal(6, 8), reference=reference)
    assert (verdict.status, verdict.cause) == ("fail", Cause.SCALED)
    assert verdict.message.startswith("the tangent of output is 40% off")


@pytest.mark.parametrize("reference", [None, torch.sin])
@pytest.mark.parametrize("native", [False, True])
def test_a_wrong_second_backward_fails(native, reference):
    verdict = judged(judge_second_order, sine(second=1.4, native=native), normal(6, 8), reference=reference)
    assert verdict.status == "fail"
    assert verdict.message.startswith("in reverse-over-reverse mode, the second derivative by input is")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_cholesky_solve_fails_where_torch_is_wrong(dtype):
    factors = (normal(3, 3, 3).tril() + 3 * torch.eye(3)).to(dtype)
    for right in (normal(3, 3, seed=1), normal(3, 3, 2, seed=1)):

        def fn(factor, right=right):
            return torch.cholesky_solve(right.to(factor.dtype), factor.tril())

        wide, along = factors.double(), normal(3, 3, 3, seed=2).double()
        slope = (fn(wide + 1e-6 * along) - fn(wide - 1e-6 * along)) / 2e-6
        is_right = torch.allclose(torch.func.jvp(fn, (wide,), (along,))[1], slope, atol=1e-6)
        assert judged(judge_forward_mode, fn, factors).status == ("pass" if is_right else "fail")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("second", [0.0, 0.5])
def test_cumprod_fails_where_torch_is_wrong(dtype, second):
    def fn(x):
        return x.cumprod(0).sum()

    x = torch.tensor([1.5, second, -2.0, 3.0], dtype=dtype)
    plain = torch.func.hessian(lambda x: x[0] * (1 + x[1] * (1 + x[2] * (1 + x[3]))))(x)
    is_right = torch.allclose(torch.func.jacfwd(torch.func.jacfwd(fn))(x), plain, atol=1e-4)
    verdict = judged(judge_second_order, fn, x)
    assert verdict.status == ("pass" if is_right else "fail")
    assert is_right or verdict.message.startswith("in forward-over-forward mode")


def test_an_output_that_is_not_differentiable_is_left_out():
    verdict = judged(judge_forward_mode, lambda x: torch.native_layer_norm(x, [8], None, None, 1e-5), normal(6, 8))
    assert [(each.name, each.status) for each in verdict.gradients] == [("tangent of output[0]", "pass")]


def test_a_slope_that_the_forward_hides_convicts_nothing():
    assert judged(judge_forward_mode, lambda x: 1 + x.erf(), torch.tensor([-6.0, -6.5])).status != "fail"


def test_a_missing_mode_is_unsupported():
    with pytest.raises(Unsupported, match=r"does not support forward mode.*jvp"):
        judged(judge_forward_mode, power(3), normal(6, 8))
    with pytest.raises(Unsupported, match="the backward of Power is once_differentiable"):
        judged(judge_second_order, power(3, once_differentiable), normal(6, 8))


@pytest.mark.parametrize("reference", [None, lambda x: x**3])
def test_a_dropped_second_derivative_is_a_warning(reference):
    verdict = judged(judge_second_order, power(3), normal(6, 8), reference=reference)
    assert verdict.status == "warn"
    assert "once_differentiable" in verdict.message


def test_a_dropped_second_derivative_of_zero_is_unsupported():
    with pytest.raises(Unsupported, match="builds no graph"):
        judged(judge_second_order, power(1), normal(6, 8))


def test_a_saved_result_with_no_graph_is_a_warning():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.exp())
            return x.exp()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    verdict = judged(judge_second_order, Exp.apply, normal(6, 8))
    assert verdict.status == "warn"
    assert "backward of Exp" in verdict.message


@pytest.mark.parametrize("native", [False, True])
def test_a_reference_that_lacks_the_mode_is_done_without(native):
    fn, reference, x = sine(native=native), sine(jvp=2.0), normal(6, 8)
    assert judged(judge_forward_mode, fn, x, reference=reference).status == "pass"
    assert judged(judge_second_order, lambda x: x**3, x, reference=power(3)).status == "pass"
