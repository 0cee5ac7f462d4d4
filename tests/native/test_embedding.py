import random
from functools import partial

import pytest
import torch

from gradlint import ops
from gradlint.probes.embedding import (
    bag_starts,
    bagged,
    cancelling,
    fixed_bag,
    fixed_embedding,
    looked_up,
    untied,
    zipf,
)


def lookup(seed, dtype):
    pick, generator = random.Random(seed).choice, torch.Generator().manual_seed(seed)
    rows = pick([1, 3, 40])
    indices = zipf((pick([1, 63, 64, 65, 700]),), generator, rows, rows)
    table = untied((rows, pick([1, 17, 32, 40, 64, 131, 250])), generator).to(dtype)
    return table, indices, {"padding_idx": pick([None, 0, -1]), "scale_grad_by_freq": pick([True, False])}


def test_embedding_matches_the_formula(build):
    for seed in range(20):
        table, indices, options = lookup(seed, build.dtype(seed))
        table = table.t().contiguous().t() if seed % 3 else table
        fixed, formula = partial(fixed_embedding, **options), partial(looked_up, **options)
        build.agree(fixed, formula, [table], indices.int() if seed % 2 else indices, scale=4)


@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
def test_embedding_bag_matches_the_formula(build, mode):
    for seed in range(12):
        table, indices, options = lookup(seed, build.dtype(seed))
        offsets = bag_starts((1 + seed * seed // 3,), torch.Generator().manual_seed(seed), len(indices))
        options["mode"] = mode.replace("weighted", "sum")
        options["scale_grad_by_freq"] &= mode != "max"
        if options["padding_idx"] is not None:
            options["padding_idx"] %= len(table)
        inputs = [table, torch.randn(len(indices)).to(table.dtype)][: 1 + (mode == "weighted")]

        def through(function, table, *rest, options=options):
            *factors, indices, offsets = rest
            return function(table, indices, offsets, per_sample_weights=factors[0] if factors else None, **options)

        build.agree(partial(through, fixed_bag), partial(through, bagged), inputs, indices, offsets, scale=4)


def test_a_hot_row_is_summed_in_float32_and_rounded_once(build):
    for grad in (torch.ones(5000, 3).bfloat16(), cancelling((5000, 3), torch.Generator().manual_seed(0)).half()):
        table = torch.zeros(2, 3, dtype=grad.dtype, device=build.device, requires_grad=True)
        ops.embedding(torch.ones(5000, dtype=torch.long, device=build.device), table).backward(grad.to(build.device))
        assert table.grad.tolist() == [[0, 0, 0], grad.double().sum(0).to(grad.dtype).tolist()]


def test_the_first_of_tied_maxima_takes_the_gradient_once(build):
    table = torch.ones(3, 2, device=build.device, requires_grad=True)
    ops.embedding_bag(torch.tensor([[2, 1, 2, 0]], device=build.device), table, mode="max").sum().backward()
    assert table.grad.tolist() == [[0, 0], [0, 0], [1, 1]]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize(("count", "offsets", "columns"), [(0, [0, 0], 3), (4, [], 3), (4, [0, 1], 0), (4, [0, 4], 3)])
def test_empty_and_all_padding_bags_give_zeros(build, mode, count, offsets, columns):
    with torch.device(build.device):
        table = torch.ones(2, columns, requires_grad=True)
        pooled = ops.embedding_bag(
            torch.ones(count).long(), table, torch.tensor(offsets).long(), mode=mode, padding_idx=1
        )
    pooled.sum().backward()
    assert pooled.shape == (len(offsets), columns)
    assert not pooled.any()
    assert not table.grad.any()


@pytest.mark.usefixtures("either_way")
def test_derivatives_match_finite_differences():
    torch.manual_seed(0)
    table, factors = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((5, 3), (2, 4)))
    indices = torch.tensor([[0, 3, 3, 1], [4, 3, 0, 0]])
    assert torch.autograd.gradcheck(partial(ops.embedding, indices), table)
    assert torch.autograd.gradgradcheck(partial(ops.embedding, indices, padding_idx=1, scale_grad_by_freq=True), table)
    for mode in ("sum", "mean", "max"):
        assert torch.autograd.gradcheck(partial(ops.embedding_bag, indices, mode=mode), table)
    assert torch.autograd.gradcheck(
        lambda t, f: ops.embedding_bag(indices, t, mode="sum", per_sample_weights=f), (table, factors)
    )


@pytest.mark.parametrize(
    ("indices", "offsets", "last", "message"),
    [
        ([0, 5], [0], False, "out of range"),
        ([-1, 0], [0], False, "out of range"),
        ([0.0, 1.0], [0], False, "int64 or int32"),
        ([0, 1], [1], False, "start at 0"),
        ([0, 1], [0, 2, 1], False, "never decrease"),
        ([0, 1], [0, 3], False, "offsets"),
        ([0, 1], [0, -(2**63)], False, "offsets"),
        ([0, 1], [0, 2**63 - 1], True, "offsets"),
        ([0, 1], [], True, "at least 1"),
    ],
)
@pytest.mark.usefixtures("either_way")
def test_bad_bags_are_refused(indices, offsets, last, message):
    with pytest.raises(RuntimeError, match=message):
        ops.embedding_bag(
            torch.tensor(indices), torch.ones(5, 2), torch.tensor(offsets).long(), include_last_offset=last
        )


@pytest.mark.parametrize("bad", [-1, 5, 2**32, -(2**63)])
@pytest.mark.parametrize("place", [0, 1500, -1])
def test_a_bad_index_is_refused_before_it_is_used(build, bad, place):
    if build.device != "cpu":
        pytest.skip("a device-side assert would end this process's use of the GPU")
    table, indices = torch.ones(5, 40), torch.zeros(2000, dtype=torch.long)
    indices[place] = bad
    for call in (
        lambda: ops.embedding(indices, table),
        lambda: ops.embedding_bag(indices.view(20, 100), table),
        lambda: ops.embedding_bag(indices.view(2, 1000), table),
        lambda: ops.embedding_bag(indices.view(20, 100), table, padding_idx=1),
        lambda: ops.embedding_bag(indices.view(20, 100), table[:, :0]),
        lambda: torch.ops.gradlint.embedding_backward(torch.ones(2000, 40), indices, 5, -1, False),
    ):
        with pytest.raises((IndexError, RuntimeError), match=r"out of range|CUDA_ERROR_ASSERT"):
            call()


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_an_included_last_offset_ends_the_last_bag(build, mode):
    def pooled(function, end, table, *rest):
        *factors, indices, offsets = rest
        options = {"per_sample_weights": factors[0][:end] if factors else None, "include_last_offset": True}
        return function(indices[:end], table, offsets, mode=mode, **options)

    inputs = [torch.randn(6, 3), torch.randn(200)][: 1 + (mode == "sum")]
    fixed, stock = partial(pooled, ops.embedding_bag, 200), partial(pooled, torch.nn.functional.embedding_bag, 7)
    build.agree(fixed, stock, inputs, torch.randint(6, (200,)).sort().values, torch.tensor([0, 2, 7]))


def test_a_maximum_is_found_past_what_float32_can_count():
    table, indices = torch.tensor([[0.0], [1.0]], requires_grad=True), torch.zeros(2**24 + 3, dtype=torch.long)
    indices[-2] = 1
    assert torch.ops.gradlint.embedding_bag(table, indices, indices[:1], 2, None, False, -1, False)[3].item() == 1
