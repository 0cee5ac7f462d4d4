"""What a device declares of its arithmetic is no finding there, and is one on a device that does not declare it."""

import pytest
import torch

from gradlint.call.call import Call, Run
from gradlint.device.backends import BACKENDS
from gradlint.oracle.judge import judge
from tests.oracle.planting import leaf

HALF = torch.float16


@pytest.fixture
def become(monkeypatch):
    """Makes the CPU take the row of an accelerator with capability 9.0: an H100 for cuda, and an MI250 for rocm."""

    def become(name):
        for module in ("arithmetic", "flags"):
            monkeypatch.setattr(f"gradlint.device.{module}.backend_of", lambda device: BACKENDS[name])
            monkeypatch.setattr(f"gradlint.device.{module}.capability", lambda device: (9, 0))

    return become


def status(left, right, grad_output, forward=torch.mm, backward=torch.mm, scale=1.0):
    """Judges a matrix product whose forward and backward were computed by these functions."""
    call = Call(lambda left, right: left @ right, {"left": left, "right": right})
    left, right, grad_output = left.detach(), right.detach(), grad_output.detach()
    gradients = {"left": backward(grad_output, right.T) * scale, "right": backward(left.T, grad_output)}
    return judge(call, Run({"output": forward(left, right)}, gradients, {"output": grad_output}), explain=False).status


def operands(rows, depth, columns, dtype):
    return (
        leaf(rows, depth, dtype=dtype),
        leaf(depth, columns, dtype=dtype, seed=1),
        leaf(rows, columns, dtype=dtype, seed=2),
    )


def dropping_bits(tensor, count):
    return (tensor.contiguous().view(torch.int32) & -(1 << count)).view(torch.float32)


def split_in(parts):
    def product(left, right):
        total = 0
        for one, other in zip(left.chunk(parts, 1), right.chunk(parts), strict=True):
            total = (total + one.float() @ other.float()).to(left.dtype)
        return total

    return product


def test_a_split_sum_may_round_its_parts_only_under_the_flag(become, request):
    given = operands(16, 32768, 16, HALF)
    become("cuda")
    assert status(*given, forward=split_in(256)) == "pass"
    assert status(*given, forward=split_in(256), scale=1.02) == "fail"
    flags = torch.backends.cuda.matmul
    request.addfinalizer(lambda: setattr(flags, "allow_fp16_reduced_precision_reduction", True))
    flags.allow_fp16_reduced_precision_reduction = False
    assert status(*given, forward=split_in(256)) != "pass"


@pytest.mark.parametrize("cast", [lambda x: x.bfloat16().float(), lambda x: dropping_bits(x, 16)])
def test_an_mi200_may_run_a_float16_backward_in_bfloat16(cast, become, monkeypatch):
    def through_bfloat16(left, right):
        return (cast(left.float()) @ cast(right.float())).half()

    given = operands(64, 48, 40, HALF)
    assert status(*given, backward=through_bfloat16) != "pass"
    become("rocm")
    assert status(*given, backward=through_bfloat16) == "pass"
    assert status(*given, backward=through_bfloat16, scale=1.05) == "fail"
    monkeypatch.setenv("ROCBLAS_INTERNAL_FP16_ALT_IMPL", "0")
    assert status(*given, backward=through_bfloat16) != "pass"


def test_an_mi200_may_flush_float16_subnormals_in_a_forward(become):
    def flushing(left, right):
        return (left.float() * (left.abs() >= 2**-14) @ right.float()).half()

    left, right, grad_output = operands(64, 48, 40, HALF)
    small = (left.detach() * 4e-4).requires_grad_()
    assert status(small, right, grad_output, forward=flushing) != "pass"
    become("rocm")
    assert status(small, right, grad_output, forward=flushing) == "pass"


def test_tf32_may_drop_the_low_bits_and_not_round_them(become, monkeypatch):
    def truncating(left, right):
        return dropping_bits(left, 13) @ dropping_bits(right, 13)

    given = operands(64, 48, 40, torch.float32)
    become("cuda")
    assert status(*given, truncating, truncating) != "pass"
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    assert status(*given, truncating, truncating) == "pass"
    assert status(*given, truncating, truncating, scale=1.01) != "pass"


@pytest.mark.parametrize("dtype", [HALF, torch.bfloat16])
def test_a_ring_may_round_at_each_of_its_ranks(dtype):
    rows = leaf(512, 1031, dtype=dtype).detach()

    def judged(total, ranks):
        call = Call(
            lambda grad_output: {"sum": grad_output.sum(0)}, {"grad_output": rows}, forward_outputs=(), ranks=ranks
        )
        return judge(call, Run({"sum": total}, {}), explain=False).status

    assert judged(sum(rows), 2) != "pass"
    assert judged(sum(rows), 512) == "pass"
    assert judged(sum(rows[:384]), 512) == "fail"
