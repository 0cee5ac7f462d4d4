import random

import pytest
import torch

from gradlint import ops
from gradlint.native.formats import accumulator
from gradlint.probes.layer_norm import fixed, formula


def test_matches_the_formula(build):
    for seed in range(16):
        pick, dtype = random.Random(seed).choice, build.dtype(seed)
        rows, columns = pick([1, 31, 33, 70, 513]), pick([7, 64, 131, 300])
        input = (torch.randn(columns, rows) + pick([0, 3])).to(dtype).t()
        parameters = torch.randn(2, columns).to(pick([dtype, accumulator(dtype)]))
        build.agree(fixed, formula, [input, *parameters])


def test_many_rows_are_summed_in_float32_and_rounded_once(build):
    with torch.device(build.device):
        bias = torch.zeros(3, dtype=torch.bfloat16, requires_grad=True)
        input = torch.randn(4096, 3).bfloat16()
    ops.layer_norm(input, [3], None, bias).sum().backward()
    assert bias.grad.tolist() == [4096] * 3


def test_a_large_mean_costs_the_output_no_digits(build):
    input = torch.randn(4, 200) + 1e5
    build.close(ops.layer_norm(input.to(build.device), [200]), formula(input.double(), 1, 0))


@pytest.mark.parametrize("shape", [(0, 4), (3, 0), (3, 1)])
def test_degenerate_shapes_give_a_zero_gradient(build, shape):
    with torch.device(build.device):
        input, weight = torch.randn(shape, requires_grad=True), torch.ones(shape[1], requires_grad=True)
    ops.layer_norm(input, shape[1:], weight).sum().backward()
    assert not input.grad.any()
    assert not weight.grad.any()


@pytest.mark.parametrize("given", [(), (0,), (1,), (0, 1)])
@pytest.mark.usefixtures("either_way")
def test_first_and_second_derivatives_match_finite_differences(given):
    torch.manual_seed(0)
    input, *parameters = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in ((2, 2, 3), (2, 3), (2, 3)))
    arguments = (input, (2, 3), *(parameters[i] if i in given else None for i in range(2)))
    assert torch.autograd.gradcheck(ops.layer_norm, arguments)
    assert torch.autograd.gradgradcheck(ops.layer_norm, arguments)
