"""The exact run: what it takes from the real one, and what it leaves alone."""

import numpy
import pytest
import torch
import torch.nn.functional as F

from gradlint.oracle.judge import OUT_OF_RANGE
from gradlint.oracle.reference.runs import reference_for
from tests.oracle.planting import custom, leaf, observed, result


def small(dtype=torch.float32):
    return (leaf(64).detach().abs() * 1e-6 + 1e-7).to(dtype).requires_grad_()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x + float(numpy.finfo(float).eps)).log(),
        lambda x: (x + torch.finfo(torch.float64).eps).log(),
        lambda x: (x + torch.finfo(x.dtype).eps).log(),
        lambda x: (x + torch.finfo(x.dtype).eps ** 0.5 * 1e-3).log(),
        lambda x: (x.float() + torch.finfo(x.float().dtype).eps).log() + (x + torch.finfo(x.dtype).eps).log(),
        lambda x: F.rms_norm(x * 100, (64,)),
    ],
)
def test_an_epsilon_is_the_one_that_the_real_run_used(fn, dtype):
    found = result(fn, small(dtype))
    assert found.status == "pass" and found.outputs[0].error < 4 * torch.finfo(dtype).eps, found.message
    assert isinstance(torch.finfo(dtype), torch.finfo)


def test_reading_a_reference_changes_nothing_in_it():
    call, run = observed(lambda x: (x.bfloat16() @ x.bfloat16()).float(), x=leaf(8, 8))
    reference = reference_for(call, run)
    before = reference.unit, reference.exact.gradients["x"].clone()
    first, again = list(reference.rounded_runs()), list(reference_for(call, run).rounded_runs())
    assert reference.unit == before[0] == 2**-8 and torch.equal(reference.exact.gradients["x"], before[1])
    assert all(one.equals(other) for one, other in zip(first, again, strict=True))


def leaves_a_row_unwritten(g, x):
    gradient = torch.empty_like(x)
    gradient[:-1] = g
    return gradient


@pytest.mark.parametrize("columns", [2, 5000])
def test_memory_that_a_function_never_writes_fails_whatever_it_holds(columns):
    found = result(custom(lambda x: x[:-1].clone(), leaves_a_row_unwritten), leaf(4, columns))
    assert (found.status, found.cause) == ("fail", "garbage values")
    written = custom(torch.clone, lambda g, x: torch.empty_like(x).copy_(g))
    assert result(written, leaf(4, columns)).status == "pass"


def test_a_sum_of_squares_that_overflows_float32_is_no_fault_of_the_kernel():
    x = (leaf(32, 4).detach() * 5e18).requires_grad_()
    assert F.mse_loss(x, torch.zeros(32, 4)).isinf()
    assert result(F.mse_loss, x, torch.zeros(32, 4)).message == OUT_OF_RANGE


def test_a_function_that_reads_outside_its_input_is_not_judged():
    found = result(lambda x: x.as_strided((4,), (1,), 0), leaf(20)[5:15])
    assert found.status == "skip" and "no part of that input" in found.message


def test_a_spatial_transformer_at_its_identity_init_is_no_finding():
    def sampled(images, theta):
        return F.grid_sample(images, F.affine_grid(theta, images.shape, align_corners=False), align_corners=False)

    theta = torch.eye(2, 3).repeat(4, 1, 1).requires_grad_()
    assert not result(sampled, leaf(4, 1, 28, 28), theta).is_finding
    assert result(sampled, leaf(4, 1, 28, 28), theta + leaf(4, 2, 3) / 10).status == "pass"
