"""The tests of one tensor, on errors that are put in by hand."""

import pytest
import torch

from gradlint.oracle.compare.budget import Budget
from gradlint.oracle.compare.grading import grade, status_of
from gradlint.oracle.compare.measure import Measure
from gradlint.oracle.reference.runs import reference_for
from tests.oracle.planting import leaf, observed, result, spoiled


def graded(change, fn=torch.exp, dtype=torch.bfloat16):
    call, run = observed(lambda x: fn(x), x=leaf(64, 64, dtype=dtype))
    reference = reference_for(call, run)
    return grade(Budget(Measure("x", "gradients", change(run.gradients["x"].clone()), reference), reference))


def at(index, factor):
    def change(gradient):
        gradient[index] *= factor
        return gradient

    return change


def with_a_small_row(x):
    return x.sin() * torch.ones(64, 1, dtype=x.dtype).index_fill(0, torch.tensor(5), 2**-8)


@pytest.mark.parametrize(
    ("excess", "error", "status"), [(8, 0.5, "pass"), (9, 0.009, "warn"), (9, 0.01, "fail"), (101, 1e-4, "fail")]
)
def test_statuses(excess, error, status):
    assert status_of(excess, error) == status


@pytest.mark.parametrize(
    ("test", "change", "fn"),
    [
        ("norm", lambda g: g + 0.02 * (-1) ** torch.arange(64), torch.clone),
        ("peak", at((3, 3), 1.2), torch.clone),
        ("row", at(5, 0.2), with_a_small_row),
        ("zero", lambda g: g.masked_fill(g == g[g > 0.02].min(), 0), torch.exp),
        ("slope", lambda g: (g.float() * 1.011).bfloat16(), torch.clone),
    ],
)
def test_each_test_finds_a_fault_that_needs_it(test, change, fn):
    assert graded(torch.clone, fn).status == "pass"
    found = graded(change, fn)
    assert (found.status, found.test) == ("fail", test)


def test_elements_that_do_not_fit_the_dtype_are_left_out():
    call, run = observed(torch.exp, input=torch.tensor([1.0, 12.0, 2.0, 3.0], dtype=torch.float16, requires_grad=True))
    measure = Measure("output", "outputs", run.outputs["output"], reference_for(call, run))
    assert (measure.inf, measure.examined) == (0, 0.75) and measure.relative_error < 1e-3


@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 10), (torch.float16, 5), (torch.bfloat16, 4)])
@pytest.mark.parametrize("factor", [1.0, 0.5, 1.5])
def test_an_error_that_rounding_could_explain_is_no_pass_once_it_is_large(dtype, offset, factor):
    wrong = spoiled(lambda g: g * factor, in_float64=False)
    found = result(lambda x: torch.tanh(wrong(x).abs() + offset), leaf(40, dtype=dtype))
    assert found.status == "skip" and "rounding alone" in found.message


def test_a_sum_that_cancels_to_roundoff_passes():
    given = torch.randn(500, 4, generator=torch.Generator().manual_seed(0))
    found = result(lambda bias: bias.expand(500, 4) + 1, leaf(4), grad_output=given - given.mean(0))
    assert (found.status, found.gradients[0].ratio) == ("pass", None)
