import pytest
import torch

import gradlint
from gradlint.errors import InputError
from gradlint.oracle.judge import judge
from gradlint.probes import Input, Workload
from gradlint.scan.workload_call import Values
from tests.oracle.planting import leaf, result, spoiled

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
HYBRID = (E4M3, E5M2)


def scaled(dtype, per_row=False):
    def quantized(x):
        scale = (x.abs().amax(-1, keepdim=True) if per_row else x.abs().max()) / torch.finfo(dtype).max
        return (x / scale).to(dtype).to(x.dtype) * scale

    return quantized


def tf32(x):
    return (x.contiguous().view(torch.int32) & -8192).view(torch.float32)


def bfloat16(x):
    return x.bfloat16().to(x.dtype)


def linear(operand, gradient, closed=False, fault=None):
    def product(a, b):
        return torch.from_numpy(a.detach().numpy() @ b.detach().numpy()) if closed else a @ b

    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return product(operand(x), operand(w).T)

        @staticmethod
        def backward(ctx, grad):
            x, w = ctx.saved_tensors
            rows = len(x) // 32 * 32 if fault == "tail" else len(x)
            grad_x, grad_w = product(gradient(grad), operand(w)), product(gradient(grad.T)[:, :rows], operand(x)[:rows])
            return grad_x * (1.5 if fault == "scale" else 1), grad_w

    return Linear


def plain(x, w):
    return x @ w.T


def operands(rows=70, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in ((rows, 48), (40, 48))]


def result_of(function, precision, reference=plain):
    return gradlint.check(function.apply, *operands(), reference=reference, precision=precision).results[0]


KERNELS = {
    "per tensor": (scaled(E4M3), scaled(E5M2), HYBRID),
    "per row": (scaled(E4M3, True), scaled(E5M2, True), HYBRID),
    "one name": (scaled(E4M3), scaled(E5M2), "float8_e5m2"),
    "e4m3": (scaled(E4M3), scaled(E4M3), E4M3),
    "tf32": (tf32, tf32, "tf32"),
    "bfloat16": (bfloat16, bfloat16, torch.bfloat16),
}


@pytest.mark.parametrize(("closed", "reference"), [(False, None), (False, plain), (True, plain)])
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_sound_kernel_passes_once_declared_and_a_faulty_one_does_not(kernel, closed, reference):
    *rounding, precision = KERNELS[kernel]
    sound = result_of(linear(*rounding, closed), precision, reference)
    assert sound.status == "pass", sound.message
    assert "declared precision" in sound.note and "may not show" in sound.note
    for fault in ("scale", "tail"):
        assert result_of(linear(*rounding, closed, fault), precision, reference).status == "fail", fault
    if reference or kernel != "tf32":  # against its own forward, TF32 is only noise
        undeclared = result_of(linear(*rounding, closed), None, reference)
        assert undeclared.status == "fail" and "pass precision=" in undeclared.message, undeclared.message


@pytest.mark.parametrize(
    ("rounding", "precision"),
    [(scaled(E5M2), E4M3), (scaled(E5M2), HYBRID), (scaled(E4M3), "bf16"), (bfloat16, "tf32")],
)
def test_a_coarser_format_than_declared_fails(rounding, precision):
    assert result_of(linear(rounding, rounding), precision).status == "fail"


def test_a_closed_8_bit_kernel_needs_a_reference():
    result = result_of(linear(scaled(E4M3), scaled(E5M2), closed=True), HYBRID, None)
    assert result.status == "skip" and "reference=" in result.message


@pytest.mark.parametrize("precision", ["fp8", torch.int8, ("tf32",), 3])
def test_an_unknown_precision_is_refused(precision):
    with pytest.raises(InputError, match="precision"):
        gradlint.assert_gradients(plain, *operands(), precision=precision)


@pytest.mark.parametrize(("precision", "status"), [(None, "fail"), (("e4m3", "e5m2"), "pass")])
def test_a_workload_and_a_watched_function_can_declare_it(precision, status):
    function = linear(scaled(E4M3), scaled(E5M2))
    inputs = {"x": Input((70, 48)), "w": Input((40, 48))}
    workload = Workload(lambda x, w: function.apply(x, w), inputs, reference=plain, precision=precision)
    call = Values(torch.float32, 0, torch.device("cpu")).call(workload)
    assert judge(call, call.run()).status == status

    function.gradlint_precision = precision
    x, w = operands()
    with gradlint.watch(save=False) as watcher:
        function.apply(x, w).sin().sum().backward()
        torch.optim.SGD([x, w], 0.1).step()
    assert [result.status for result in watcher.report.results if "Linear" in (result.op or "")] == [status]


# Each activation, and the same written with other ops, whose choices cannot be matched with those of the real run.
SHARP = {
    "relu": (torch.relu, lambda y: y * (y > 0)),
    "abs": (torch.abs, lambda y: y.where(y > 0, -y)),
    "max": (lambda y: y.topk(1).values[:, 0], lambda y: y.amax(1)),
}


@pytest.mark.parametrize("name", SHARP)
@pytest.mark.parametrize("shape", [(4, 64, 256), (8, 8, 8)])
def test_a_kink_that_the_declared_rounding_crosses_is_no_finding_and_hides_no_fault(name, shape):
    (rows, terms, columns), activation = shape, SHARP[name][0]

    def status(formula, seed, before=torch.clone):
        product = linear(scaled(E4M3), scaled(E4M3)).apply
        inputs = leaf(rows, terms, seed=seed), leaf(columns, terms, seed=seed + 100)
        reference = lambda x, w: formula(plain(x, w))  # noqa: E731
        return result(
            lambda x, w: activation(product(before(x), w)), *inputs, reference=reference, precision=E4M3
        ).status

    assert {status(activation, seed) for seed in range(4)} == {"pass"}
    assert "fail" not in {status(SHARP[name][1], seed) for seed in range(4)}
    assert status(activation, 0, spoiled(lambda g: 3 * g)) == "fail"
