import random

import pytest
import torch
import torch.nn.functional as F

from gradlint.native import batch_norm as kernels
from gradlint.native.formats import accumulator

EPS, MOMENTUM = 1e-5, 0.3
# The innermost sizes end in each register of a pack.
CHANNELS_SECOND = [(131,), (2, 1, 1), (3, 70), (5, 2, 3), (1, 8200), (3, 20), (3, 32), (2, 40), (2, 60)]
CHANNELS_LAST = [(70, 2, 2), (2, 2, 3, 2), (20, 3), (32, 3), (40, 3), (60, 3), (3, 300)]


def over_ranks(batches, input, grad, weight, bias, running_mean, running_var):
    """The five steps for every rank in turn, with sums and stacks in place of the collectives."""
    inputs, grads = input.split(batches), grad.split(batches)
    means, invstds = map(torch.stack, zip(*(kernels.batch_norm_stats(x, EPS) for x in inputs), strict=True))
    counts = torch.tensor([x.numel() // x.shape[1] for x in inputs], dtype=torch.int32, device=input.device)
    statistics = kernels.batch_norm_gather_stats_with_counts(
        input, means, invstds, running_mean, running_var, MOMENTUM, EPS, counts
    )
    output = torch.cat([kernels.batch_norm_elemt(x, weight, bias, *statistics, EPS) for x in inputs])
    pairs = list(zip(grads, inputs, strict=True))
    local = [kernels.batch_norm_backward_reduce(*pair, *statistics, weight, True, True, True) for pair in pairs]
    *sums, grad_weight, grad_bias = map(sum, zip(*local, strict=True))
    grad_input = torch.cat(
        [kernels.batch_norm_backward_elemt(*pair, *statistics, weight, *sums, counts) for pair in pairs]
    )
    return output, grad_input, grad_weight, grad_bias, running_mean, running_var


@pytest.mark.parametrize("batches", [(1, 7), (0, 5), (34, 3, 1)])
def test_uneven_ranks_match_the_full_batch(build, batches):
    for seed, shape in enumerate(CHANNELS_SECOND + CHANNELS_LAST):
        dtype = build.dtype(seed + len(batches))
        input, grad = (torch.randn(sum(batches), *shape) + 2).to(dtype), torch.randn(sum(batches), *shape).to(dtype)
        grad[: batches[0]] += 1
        if shape in CHANNELS_LAST:
            input = input.movedim(1, -1).contiguous().movedim(-1, 1)
        if random.Random(seed).random() < 0.5:
            grad = grad.transpose(0, 1).contiguous().transpose(0, 1)
        vectors = torch.rand(4, shape[0], dtype=accumulator(dtype)) + 0.5

        x, weight, bias = (t.double().clone().requires_grad_() for t in (input, *vectors[:2]))
        running = [t.double().clone() for t in vectors[2:]]
        output = F.batch_norm(x, *running, weight, bias, True, MOMENTUM, EPS)
        expected = (output, *torch.autograd.grad(output, (x, weight, bias), grad.double()), *running)
        actual = over_ranks(batches, *(t.to(build.device) for t in (input, grad, *vectors)))
        # The rounding of the mean enters dweight once for every element.
        scales = (0, 0, float(grad.double().transpose(0, 1).flatten(1).sum(1).abs().max()), 0, 0, 0)
        for own, exact, scale in zip(actual, expected, scales, strict=True):
            build.close(own, exact, scale)


def test_statistics_survive_a_large_mean_and_an_unusual_first_sample(build):
    input = torch.randn(16, 3, 50) + 1e4
    input[:2] += 100
    variance, mean = torch.var_mean(input.double(), (0, 2), correction=0)
    for own, exact in zip(
        kernels.batch_norm_stats(input.to(build.device), EPS), (mean, (variance + EPS).rsqrt()), strict=True
    ):
        build.close(own, exact)


@pytest.mark.usefixtures("either_way")
def test_half_precision_running_statistics_are_updated():
    running = torch.zeros(2, 1).half()
    rows = torch.tensor([[2.0]]), torch.tensor([[1.0]])
    kernels.batch_norm_gather_stats_with_counts(torch.ones(2, 1).half(), *rows, *running, 0.5, 0.0, torch.tensor([2]))
    assert running.tolist() == [[1], [1]]


def test_vectors_of_another_length_are_refused():
    with pytest.raises(RuntimeError, match=r"weight of shape \[3\]"):
        kernels.batch_norm_elemt(torch.ones(2, 3), torch.ones(2), None, torch.ones(3), torch.ones(3), EPS)
